"""FP8 on tensor cores. The norm and SwiGLU round their own outputs; a mixer's, which is made by head, takes a pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from onepass.kernels.fused.activations import silu
from onepass.kernels.fused.quantized.numbers import fp8_codes, fp8_scale
from onepass.kernels.fused.tiles import nvidia_capability
from onepass.kernels.operand import Rounded
from onepass.quantization.fp8 import Fp8Linear
from onepass.quantization.linear import runs_of

BLOCK = tl.constexpr(2048)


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
    operands = x.codes, linear.codes.view(x.codes.dtype).T, x.scales, linear.scales
    if out.is_contiguous() or nvidia_capability(out.device) == (9, 0):
        return torch._scaled_mm(*operands, out_dtype=out.dtype, out=out)
    return out.copy_(torch._scaled_mm(*operands, out_dtype=out.dtype))


def round_rows(x: Tensor, gated: bool = False) -> Rounded:
    """x, or if it is `gated`, the SwiGLU of its two halves."""
    rounded = blank(x, width := x.shape[1] // (1 + gated))
    _round_rows[(len(x),)](x.contiguous(), rounded.codes, rounded.scales, width, gated, num_warps=8)
    return rounded


@triton.jit
def _round_rows(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, GATED: tl.constexpr) -> None:
    """The row waits in registers for its scale, in blocks, since a power of two could nearly double its width."""
    row = tl.program_id(0).to(tl.int64)
    x += row * (2 * WIDTH if GATED else WIDTH)
    blocks: tl.tuple = ()
    largest = tl.zeros([BLOCK], tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(x + columns, mask=columns < WIDTH, other=0.0)
        if GATED:
            up = tl.load(x + WIDTH + columns, mask=columns < WIDTH, other=0.0)
            block = (silu(block.to(tl.float32)) * up.to(tl.float32)).to(up.dtype)
        blocks += (block,)
        largest = tl.maximum(largest, tl.abs(block.to(tl.float32)))
    scale = fp8_scale(tl.max(largest))
    tl.store(scales + row, scale)
    for index in tl.static_range(len(blocks)):
        columns = index * BLOCK + tl.arange(0, BLOCK)
        tl.store(codes + row * WIDTH + columns, fp8_codes(blocks[index], scale), mask=columns < WIDTH)
