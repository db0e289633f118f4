"""INT4 and emulated NVFP4: four-bit weights become BF16 in registers for few tokens, and in scratch for many.

An int32 word holds eight columns, and one mask takes out columns j and j + 4 as a pair of BF16 numbers. The order of a
product's sum is free, so the weights stay in the thread and order in which they come out, and x is shuffled to match.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from onepass.kernels.fused import tiles
from onepass.kernels.fused.quantized.numbers import nvfp4_levels
from onepass.kernels.fused.quantized.slabs import SLAB, FourBits, stored
from onepass.quantization import int4
from onepass.quantization.config import NVFP4_BLOCK
from onepass.quantization.nvfp4 import Nvfp4Linear

FEW_TOKENS = 768  # past this, decoding once for each tile of tokens costs more than a trip through scratch
WORD, DEPTH, BLOCK = map(tl.constexpr, (int4.WORD, SLAB, NVFP4_BLOCK))
BF16_128 = tl.constexpr(0x4300)  # with a nibble in its last bits, it is 128 plus that nibble
NVFP4_SHRINK = tl.constexpr(256.0)  # decoded NVFP4 weights are this much too small, which saves a multiplication
PREPARED = tl.constexpr(2048)  # values of x for each program
SUMMED_TOKENS = tl.constexpr(16)
UNPACK_ROWS = 64


class Tiling(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident: int  # programs on a multiprocessor: with two, one decodes while the other multiplies


ROOMY_TILING, TIGHT_TILING = Tiling(128, 4, 4, 2), Tiling(128, 4, 2, 2)


def _factor(linear: FourBits) -> float:
    return NVFP4_SHRINK.value / linear.divisor if isinstance(linear, Nvfp4Linear) else 1.0


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _decode(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, GROUP: tl.constexpr, height: tl.tensor, rows: tl.tensor,
    step: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Columns step * DEPTH on of rows [n, 1]: BF16 [n, DEPTH], each word's in the order 0 4 1 5 2 6 3 7."""
    count: tl.constexpr = rows.shape[0]
    share: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    groups: tl.constexpr = max(2, share)  # a wide one is read twice, as Triton prefetches no less than this
    inside, slab, group = rows < height, step // ((GROUP + DEPTH - 1) // DEPTH), tl.arange(0, groups)[None, :] % share
    cells = (step * height + rows) * (DEPTH // WORD) + tl.arange(0, DEPTH // WORD)[None, :]
    word = tl.load(words + cells, mask=inside)
    shifted = tl.join(tl.join(word, word >> 8), tl.join(word >> 4, word >> 12))
    scale = tl.load(scales + (slab * height + rows) * share + group, mask=inside)
    if scale.dtype == tl.int8:
        # In BF16's places E2M1 reads as its value over 2^126, and in FP16's places E4M3 as its value over 2^8.
        levels = (_halves((shifted & 0x000F000F) * 0x1040) & (0x81C0 - 0x10000)).to(tl.bfloat16, bitcast=True)
        scale = (scale.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        scale = (scale.to(tl.float32) * 2.0**126).to(tl.bfloat16)
        levels = levels.reshape(count, groups, DEPTH // groups)
    else:
        zero = tl.load(zeros + (slab * tl.cdiv(height, WORD) + rows // WORD) * share + group, mask=inside)
        zero = zero >> (rows % WORD * 4) & 15
        levels = (_halves(shifted) & 15 | BF16_128).to(tl.bfloat16, bitcast=True)
        levels = levels.reshape(count, groups, DEPTH // groups)
        levels -= (zero | BF16_128).to(tl.int16).to(tl.bfloat16, bitcast=True)[:, :, None]
    return (levels * scale[:, :, None]).reshape(count, DEPTH)


def as_dense(x: Tensor, linear: FourBits) -> tuple[Tensor, Tensor, float]:
    """The operands of an ordinary product, and the factor that its result needs."""
    rows, columns = linear.out_features, linear.in_features
    weight = x.new_empty(rows, columns)
    _unpack[(columns // DEPTH.value, triton.cdiv(rows, UNPACK_ROWS))](*stored(linear), weight, rows, UNPACK_ROWS)
    return _prepared(x, linear, False) if isinstance(linear, Nvfp4Linear) else x, weight, _factor(linear)


@triton.jit
def _unpack(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, GROUP: tl.constexpr, weight: tl.tensor,
    height: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    step, rows = tl.program_id(0), (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    values = _decode(words, scales, zeros, GROUP, height, rows, step)
    values = values.reshape(ROWS, DEPTH // WORD, 4, 2).permute(0, 1, 3, 2).reshape(ROWS, DEPTH)
    tl.store(weight + (rows * tl.num_programs(0) + step) * DEPTH + tl.arange(0, DEPTH)[None, :], values, rows < height)


def _prepared(x: Tensor, linear: FourBits, shuffled: bool) -> Tensor:
    """x rounded for an NVFP4 layer, and if `shuffled`, in the order of decoded weights."""
    out, global_scale = x.new_empty(x.shape), linear.input_scale if isinstance(linear, Nvfp4Linear) else None
    _prepare[(len(x), triton.cdiv(x.shape[1], PREPARED.value))](x.contiguous(), global_scale, out, x.shape[1], shuffled)
    return out


@triton.jit
def _prepare(x: tl.tensor, global_scale: tl.tensor, out: tl.tensor, width: tl.tensor, SHUFFLED: tl.constexpr) -> None:
    columns = tl.program_id(1) * PREPARED + tl.arange(0, PREPARED)
    cells = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(x + cells, mask=columns < width, other=0.0)
    if global_scale is not None:
        levels, scales = nvfp4_levels(values.reshape(PREPARED // BLOCK, BLOCK), tl.load(global_scale))
        values = (levels * scales).to(values.dtype)
    if SHUFFLED:  # from thread, word, half, pair to word, pair, thread, half
        values = values.reshape(PREPARED // DEPTH, 4, DEPTH // 32, 2, 4).permute(0, 2, 4, 1, 3)
    tl.store(out + cells, values.reshape(PREPARED), mask=columns < width)


def product(x: Tensor, linear: FourBits, out: Tensor, tiling: Tiling | None = None) -> Tensor:
    """Whole waves of programs take a tile each. The tiles that are left share the last wave, split along the sum."""
    tiling = tiling or (ROOMY_TILING if tiles.is_roomy(x.device) else TIGHT_TILING)
    tokens, steps = 64 if len(x) <= 64 else 128, linear.in_features // DEPTH.value
    wave = tiles.multiprocessors(x.device) * tiling.resident
    count = triton.cdiv(len(x), tokens) * triton.cdiv(linear.out_features, tiling.rows)
    splits = max(1, min(wave // max(count % wave, 1), steps // 4))
    left = count % wave if splits > 1 else 0
    partials = x.new_empty(max(1, left * splits), tiling.rows, tokens, dtype=torch.float32)
    result = partials, out, out.stride(0), *out.shape, _factor(linear), count - left, splits, tiling.rows, tokens
    _product[(count - left + left * splits,)](
        TensorDescriptor.from_tensor(_prepared(x, linear, True), [tokens, DEPTH.value]), *stored(linear), steps,
        *result, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if left:
        _sum_splits[(left, tokens // SUMMED_TOKENS.value)](*result)
    return out


@triton.jit
def _place(tile: tl.tensor, length: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows [ROWS, 1] and its first token. Neighbours share their weights."""
    token_tiles = tl.cdiv(length, TOKENS)
    return (tile // token_tiles * ROWS + tl.arange(0, ROWS))[:, None], tile % token_tiles * TOKENS


@triton.jit(do_not_specialize=["steps", "length", "whole", "splits"])
def _product(
    x: tl.tensor_descriptor, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, GROUP: tl.constexpr,
    steps: tl.tensor, partials: tl.tensor, out: tl.tensor, stride: tl.tensor, length: tl.tensor, height: tl.tensor,
    factor: tl.tensor, whole: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """It computes the transpose, since only a left operand can reach Hopper's tensor cores from registers."""
    tile, first, last = tl.program_id(0), 0, steps
    part = tile - whole
    if part >= 0:
        tile, first, last = (
            whole + part // splits,
            part % splits * steps // splits,
            (part % splits + 1) * steps // splits,
        )
    rows, token = _place(tile, length, ROWS, TOKENS)
    tokens = token + tl.arange(0, TOKENS)
    total = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(first, last):
        weights = _decode(words, scales, zeros, GROUP, height, rows, step)
        # Four threads share a row, and the tensor cores take a pair from each in turn.
        weights = weights.reshape(ROWS, 4, DEPTH // 8, 2).permute(0, 2, 1, 3).reshape(ROWS, DEPTH)
        total = tl.dot(weights, x.load([token, step * DEPTH]).T, total)
        # Using the sum makes Triton wait for it. Otherwise it decodes the next weights into registers still being read.
        total = tl.join(total, total).split()[0]
    if part >= 0:
        tl.store(partials + (part * ROWS + tl.arange(0, ROWS)[:, None]) * TOKENS + tl.arange(0, TOKENS)[None, :], total)
    else:
        tl.store(out + tokens[None, :] * stride + rows, total * factor, (tokens[None, :] < length) & (rows < height))


@triton.jit(do_not_specialize=["length", "whole", "splits"])
def _sum_splits(
    partials: tl.tensor, out: tl.tensor, stride: tl.tensor, length: tl.tensor, height: tl.tensor,
    factor: tl.tensor, whole: tl.tensor, splits: tl.tensor, ROWS: tl.constexpr, TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """In a fixed order, so that the same pass always gives the same answer."""
    rows, token = _place(whole + tl.program_id(0), length, ROWS, TOKENS)
    tokens = tl.program_id(1) * SUMMED_TOKENS + tl.arange(0, SUMMED_TOKENS)[None, :]
    partials += (tl.program_id(0) * splits * ROWS + tl.arange(0, ROWS)[:, None]) * TOKENS + tokens
    total = tl.zeros([ROWS, SUMMED_TOKENS], tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(partials + split * ROWS * TOKENS)
    tl.store(out + (token + tokens) * stride + rows, total * factor, (token + tokens < length) & (rows < height))
