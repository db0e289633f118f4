"""FP8 on tensor cores. A kernel that holds whole rows rounds its own output; any other's takes a pass."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from onepass.kernels.fused import tiles
from onepass.kernels.fused.activations import silu
from onepass.kernels.fused.quantized.numbers import fp8_codes, fp8_scale
from onepass.kernels.fused.tiles import nvidia_capability
from onepass.kernels.operand import Rounded
from onepass.quantization.fp8 import Fp8Linear
from onepass.quantization.linear import runs_of

BLOCK = tl.constexpr(2048)
# cuBLAS applies scales by row only in tiles of one size. With few tokens, it is quicker to apply them afterwards.
SCALED_TILE = 128
FEW_TOKENS = 512  # with more, it pays to leave whole sums in the tensor cores, which hold fewer bits than FP32


def has_cores(device: torch.device) -> bool:
    """Products with a scale per row need Ada or later."""
    return nvidia_capability(device) >= (8, 9)


def takes(linear: nn.Module) -> bool:
    return (
        isinstance(linear, Fp8Linear)
        and has_cores(linear.codes.device)
        and linear.in_features % 16 == linear.out_features % 16 == 0
    )


def wanted_forms(reader: nn.Module | None) -> tuple[bool, bool]:
    """Whether it needs its tokens rounded, and whether it needs them as they are."""
    rounded = [False] if reader is None else [takes(run) for run in runs_of(reader)]
    return any(rounded), not all(rounded)


def blank(x: Tensor, width: int, exact: Tensor | None = None) -> Rounded:
    return Rounded(
        x.new_empty(len(x), width, dtype=torch.float8_e4m3fn), x.new_empty(len(x), 1, dtype=torch.float32), exact
    )


def product(x: Rounded, linear: Fp8Linear, out: Tensor) -> Tensor:
    """Only on Hopper is PyTorch relied on to write rows that lie apart."""
    tile_count = triton.cdiv(len(x), SCALED_TILE) * triton.cdiv(linear.out_features, SCALED_TILE)
    if 3 * tile_count <= 2 * tiles.multiprocessors(out.device):
        _apply_scales[(len(x), triton.cdiv(linear.out_features, BLOCK.value))](
            _unscaled(x, linear, torch.float32), x.scales, linear.scales, out, out.stride(0), linear.out_features
        )
        return out
    if out.is_contiguous() or nvidia_capability(out.device) == (9, 0):
        return _multiply(x, linear, x.scales, linear.scales, out_dtype=out.dtype, out=out)
    return out.copy_(_multiply(x, linear, x.scales, linear.scales, out_dtype=out.dtype))


def rounded_swiglu(x: Rounded, linear: Fp8Linear) -> Rounded:
    """The rounded SwiGLU of a product, with the scales applied in the same pass."""
    return round_rows(_unscaled(x, linear, torch.bfloat16), gated=True, factors=(x.scales, linear.scales))


def _unscaled(x: Rounded, linear: Fp8Linear, dtype: torch.dtype) -> Tensor:
    one = _one(x.codes.device)
    return _multiply(x, linear, one, one, out_dtype=dtype)


def _multiply(x: Rounded, linear: Fp8Linear, token_scales: Tensor, scales: Tensor, **output: Any) -> Tensor:
    weight = linear.codes.view(x.codes.dtype).T
    return torch._scaled_mm(x.codes, weight, token_scales, scales, use_fast_accum=len(x) > FEW_TOKENS, **output)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


@triton.jit
def _load_scaled(
    row: tl.tensor, columns: tl.tensor, inside: tl.tensor, token_factors: tl.tensor, factors: tl.tensor
) -> tl.tensor:
    """This program's row in FP32, times the factors if there are any."""
    values = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
    if factors is not None:
        values *= tl.load(token_factors + tl.program_id(0)) * tl.load(factors + columns, mask=inside, other=0.0)
    return values


@triton.jit
def _apply_scales(
    sums: tl.tensor, token_factors: tl.tensor, factors: tl.tensor, out: tl.tensor, stride: tl.tensor, width: tl.tensor
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = _load_scaled(sums + row * width, columns, columns < width, token_factors, factors)
    tl.store(out + row * stride + columns, values, mask=columns < width)


def round_rows(x: Tensor, gated: bool = False, factors: tuple[Tensor | None, ...] = (None, None)) -> Rounded:
    """x times any `factors` by token and by column; or if it is `gated`, the SwiGLU of that one's two halves."""
    rounded = blank(x, width := x.shape[1] // (1 + gated))
    _round_rows[(len(x),)](x.contiguous(), *factors, rounded.codes, rounded.scales, width, gated, num_warps=8)
    return rounded


@triton.jit
def _round_rows(
    x: tl.tensor, token_factors: tl.tensor, factors: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """The row waits in registers for its scale, in blocks, since a power of two could nearly double its width."""
    row = tl.program_id(0).to(tl.int64)
    x += row * (2 * WIDTH if GATED else WIDTH)
    blocks: tl.tuple = ()
    largest = tl.zeros([BLOCK], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = _load_scaled(x, columns, columns < WIDTH, token_factors, factors)
        if GATED:
            block = silu(block) * _load_scaled(x, WIDTH + columns, columns < WIDTH, token_factors, factors)
        block = block.to(x.dtype.element_ty)
        blocks += (block,)
        largest = tl.maximum(largest, tl.abs(block.to(tl.float32)))
    scale = fp8_scale(tl.max(largest))
    tl.store(scales + row, scale)
    for index in tl.static_range(len(blocks)):
        columns = index * BLOCK + tl.arange(0, BLOCK)
        tl.store(codes + row * WIDTH + columns, fp8_codes(blocks[index], scale), mask=columns < WIDTH)
