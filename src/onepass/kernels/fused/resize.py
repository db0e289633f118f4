"""PyTorch's uint8 bicubic resize on the GPU, bit for bit: the same fixed-point weights, one axis at a time."""

import math
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(512)


def resize(pixels: Tensor, height: int, width: int) -> Tensor:
    rows, columns, depth = pixels.shape
    narrowed, out = pixels.new_empty(rows, width, 3), pixels.new_empty(height, width, 3)
    for source, target, lengths, inner, step, outer in (
        (pixels, narrowed, (columns, width), 3, depth, columns * depth),
        (narrowed, out, (rows, height), 3 * width, 3 * width, 0),
    ):
        table, bits = _filter(*lengths, pixels.device)
        _resample[(triton.cdiv(target.numel(), BLOCK.value),)](
            source, target, table, target.numel(), *lengths, inner, step, outer, len(table) - 1, bits
        )
    return out


@lru_cache(maxsize=256)
def _filter(source: int, target: int, device: torch.device) -> tuple[Tensor, int]:
    """int32 [1 + taps, target]: each output's first input, then its weights; and their fractional bits."""
    scale = source / target
    stretch = max(scale, 1.0)
    centres = scale * (np.arange(target) + 0.5)
    first = np.maximum((centres - 2 * stretch + 0.5).astype(np.int64), 0)
    inputs = first + np.arange(2 * math.ceil(2 * stretch) + 1)[:, None]
    x = np.abs((inputs - centres + 0.5) * (1 / stretch))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)  # Keys' cubic, a = -0.5
    weights[(x >= 2) | (inputs >= np.minimum((centres + 2 * stretch + 0.5).astype(np.int64), source))] = 0
    weights /= weights.sum(axis=0)
    peak = float(weights.max())
    bits = next((bits for bits in range(22) if int(0.5 + peak * (2 << bits)) >= 1 << 15), 22)
    table = torch.from_numpy(np.vstack([first, weights * (1 << bits) + np.copysign(0.5, weights)]).astype(np.int32))
    return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True), bits


@triton.jit(do_not_specialize=list(range(3, 11)), do_not_specialize_on_alignment=["source"])
def _resample(
    source: tl.tensor, target: tl.tensor, table: tl.tensor, count: tl.tensor, source_length: tl.tensor,
    length: tl.tensor, inner: tl.tensor, step: tl.tensor, outer: tl.tensor, taps: tl.tensor, bits: tl.tensor,
) -> None:  # fmt: skip
    """The target is [any, length, inner]. The source is [any, source_length, inner], with strides outer, step, 1."""
    cells = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, place = cells < count, cells // inner % length
    first = tl.load(table + place)
    sources = source + (cells // (inner * length) * outer + cells % inner)
    total = tl.zeros([BLOCK], tl.int32) + (1 << (bits - 1))
    for tap in range(taps):
        values = tl.load(sources + tl.minimum(first + tap, source_length - 1) * step, mask=inside, other=0)
        total += values.to(tl.int32) * tl.load(table + (tap + 1) * length + place)
    tl.store(target + cells, tl.minimum(tl.maximum(total >> bits, 0), 255).to(tl.uint8), mask=inside)
