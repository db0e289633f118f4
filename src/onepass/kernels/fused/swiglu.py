"""SwiGLU: as the epilogue of our own product where that beats cuBLAS, else as a pass over cuBLAS's output."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from onepass.kernels.fused import tiles
from onepass.kernels.fused.activations import silu
from onepass.kernels.fused.linear import as_dense, project
from onepass.kernels.fused.quantized import fp8
from onepass.kernels.operand import Operand, Rounded
from onepass.quantization.fp8 import Fp8Linear

MIN_PRODUCT_ROWS = 1024  # with fewer, the large tiles leave much of the card idle
ROWS, COLUMNS = map(tl.constexpr, (128, 128))  # a tile; its columns are taken from both gate and up
DEPTH_BYTES = 128
BAND = tl.constexpr(16)  # row tiles that sweep the weights together, so that both operands stay in the L2 cache


def swiglu(y: Operand, gate_up_proj: nn.Module, reader: nn.Module | None = None) -> Operand:
    if isinstance(y, Tensor) and _suits_epilogue(y, gate_up_proj) and (dense := as_dense(y, gate_up_proj)):
        return gated_product(*dense)
    rounds = reader is not None and fp8.takes(reader)
    if rounds and isinstance(y, Rounded) and fp8.takes(gate_up_proj):
        linear = cast(Fp8Linear, gate_up_proj)
        if not _suits_epilogue(y.codes, linear):
            return fp8.rounded_swiglu(y, linear)
        return fp8.round_rows(gated_product(y.codes, linear.codes.view(y.codes.dtype), 1.0, (y.scales, linear.scales)))
    gate_up = project(y, gate_up_proj)
    if rounds:
        return fp8.round_rows(gate_up, gated=True)
    width, block = gate_up.shape[1] // 2, 2048
    out = gate_up.new_empty(len(y), width)
    _swiglu[(len(y) * triton.cdiv(width, block),)](gate_up, out, width, block, num_warps=4)
    return out


def _suits_epilogue(y: Tensor, gate_up_proj: nn.Module) -> bool:
    aligned = cast(int, gate_up_proj.out_features) % 16 == y.shape[1] % 8 == 0  # a descriptor's rows start on 16 bytes
    return aligned and len(y) >= MIN_PRODUCT_ROWS and tiles.is_roomy(y.device)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, silu(gate) * up, mask=inside)


def gated_product(y: Tensor, weight: Tensor, factor: float, scales: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """silu(y gate^T) * (y up^T) for `factor` times weight [gate | up, depth], on programs that take many tiles.

    FP8 operands come with `scales`, by token and by row of the weight.
    """
    (rows, depth), width, programs = y.shape, len(weight) // 2, tiles.multiprocessors(y.device)
    out = y.new_empty(rows, width, dtype=torch.bfloat16 if scales else y.dtype)
    step = DEPTH_BYTES // y.itemsize
    _gated_product[(programs,)](
        TensorDescriptor.from_tensor(y, [ROWS.value, step]),
        TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, COLUMNS.value, step]),
        TensorDescriptor.from_tensor(out, [ROWS.value, COLUMNS.value]),
        rows, None if factor == 1 else factor, *(scales or (None, None)), width, triton.cdiv(width, COLUMNS.value),
        step, triton.cdiv(depth, step), programs, num_warps=8, num_stages=4 if scales else 3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_product(
    y: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, rows: tl.tensor,
    factor: tl.tensor, token_scales: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, COLUMN_TILES: tl.constexpr,
    DEPTH: tl.constexpr, STEPS: tl.constexpr, PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    row_tiles = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, PROGRAMS, flatten=True):
        band_start = tile // (BAND * COLUMN_TILES) * BAND
        place = tile - band_start * COLUMN_TILES
        band = tl.minimum(row_tiles - band_start, BAND)
        row, column = (band_start + place % band) * ROWS, place // band * COLUMNS
        total = tl.zeros([ROWS, 2 * COLUMNS], tl.float32)
        for step in range(STEPS):
            weights = weight.load([0, column, step * DEPTH]).reshape(2 * COLUMNS, DEPTH)
            total = tl.dot(y.load([row, step * DEPTH]), weights.T, total, input_precision="ieee")
        if factor is not None:
            total *= factor
        gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        if scales is not None:
            tokens, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
            by_token = tl.load(token_scales + tokens, tokens < rows)
            gate *= by_token * tl.load(scales + columns, columns < WIDTH)
            up *= by_token * tl.load(scales + WIDTH + columns, columns < WIDTH)
        out.store([row, column], (silu(gate) * up).to(out.dtype))
