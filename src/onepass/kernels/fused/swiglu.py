"""SwiGLU: as the epilogue of our own product where that beats cuBLAS, else as a pass over cuBLAS's output."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from onepass.kernels.fused import tiles
from onepass.kernels.fused.activations import silu

MIN_PRODUCT_ROWS = 1024  # with fewer, the large tiles leave much of the card idle
ROWS, COLUMNS, DEPTH = map(tl.constexpr, (128, 128, 64))  # a tile; its columns are taken from both gate and up
BAND = tl.constexpr(16)  # row tiles that sweep the weights together, so that both operands stay in the L2 cache


def swiglu(y: Tensor, gate_up_proj: nn.Module) -> Tensor:
    # A subclass of Linear with its own forward, such as an adapted one, does more than multiply by its weight.
    ordinary = isinstance(gate_up_proj, nn.Linear) and type(gate_up_proj).forward is nn.Linear.forward
    if ordinary and len(y) >= MIN_PRODUCT_ROWS and tiles.is_roomy(y.device):
        weight = gate_up_proj.get_parameter("weight")
        if len(weight) % 16 == weight.shape[1] % 8 == 0:  # descriptors take rows that start on 16 bytes
            return gated_product(y, weight, torch.cuda.get_device_properties(y.device).multi_processor_count)
    gate_up = gate_up_proj(y)
    width, block = gate_up.shape[1] // 2, 2048
    out = y.new_empty(len(y), width)
    _swiglu[(len(y) * triton.cdiv(width, block),)](gate_up, out, width, block, num_warps=4)
    return out


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, silu(gate) * up, mask=inside)


def gated_product(y: Tensor, weight: Tensor, programs: int) -> Tensor:
    """silu(y gate^T) * (y up^T) for weight [gate | up, depth], on programs that each take many tiles."""
    (rows, depth), width = y.shape, len(weight) // 2
    out = y.new_empty(rows, width)
    _gated_product[(programs,)](
        TensorDescriptor.from_tensor(y, [ROWS.value, DEPTH.value]),
        TensorDescriptor.from_tensor(weight.view(2, width, depth), [2, COLUMNS.value, DEPTH.value]),
        TensorDescriptor.from_tensor(out, [ROWS.value, COLUMNS.value]),
        rows, triton.cdiv(width, COLUMNS.value), triton.cdiv(depth, DEPTH.value), programs, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_product(
    y: tl.tensor_descriptor, weight: tl.tensor_descriptor, out: tl.tensor_descriptor, rows: tl.tensor,
    COLUMN_TILES: tl.constexpr, STEPS: tl.constexpr, PROGRAMS: tl.constexpr,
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
        gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out.store([row, column], (silu(gate) * up).to(out.dtype))
