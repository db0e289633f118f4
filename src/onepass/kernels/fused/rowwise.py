"""The kernels that treat each row alone: one read and one write of every value."""

from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from onepass.kernels.fused.quantized import fp8
from onepass.kernels.fused.quantized.numbers import fp8_codes, fp8_scale
from onepass.kernels.operand import Operand


def look_up(table: Tensor, ids: Tensor, room: Tensor) -> Tensor:
    """The GPU reads a pinned table where it lies. Gathering on the host takes milliseconds when it wakes threads."""
    if not table.is_cpu:
        return torch.index_select(table, 0, ids, out=room)
    width, block = table.shape[1], 1024
    _look_up[(len(ids), triton.cdiv(width, block))](table, ids, room, width, block)
    return room


@triton.jit
def _look_up(table: tl.tensor, ids: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(table + tl.load(ids + row).to(tl.int64) * WIDTH + columns, mask=columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, mask=columns < WIDTH)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, reader: nn.Module | None = None
) -> tuple[Tensor, Operand]:
    """The sum takes x's place, and the norm the update's."""
    (rows, width), (rounds, keeps) = x.shape, fp8.wanted_forms(reader)
    normed = None if not keeps else torch.empty_like(x) if update is None else update
    rounded = fp8.blank(x, width, normed) if rounds else None
    codes, scales = (None, None) if rounded is None else (rounded.codes, rounded.scales)
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        x, update, weight, bias, normed, codes, scales, eps, width, block, num_warps=8 if block > 2048 else 4
    )
    return x, cast(Operand, normed if rounded is None else rounded)


@triton.jit
def _add_norm(
    x: tl.tensor, update: tl.tensor, weight: tl.tensor, bias: tl.tensor, normed: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cells = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32)
    row = tl.load(x + cells, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + cells, mask=inside, other=0.0).to(tl.float32)
        tl.store(x + cells, row, mask=inside)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + EPS)
    if bias is not None:
        row = row * scale + tl.load(bias + columns, mask=inside).to(tl.float32)
    else:
        row *= 1.0 + scale
    row = row.to(x.dtype.element_ty)
    if normed is not None:
        tl.store(normed + cells, row, mask=inside)
    if codes is not None:
        row_scale = fp8_scale(tl.max(tl.abs(row.to(tl.float32))))
        tl.store(scales + tl.program_id(0), row_scale)
        tl.store(codes + cells, fp8_codes(row, row_scale), mask=inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, eps: float = 0.0) -> Tensor:
    rows, heads, size = x.shape
    out = x.new_empty(x.shape)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    warps = min(8, max(1, blocks[0] * blocks[1] // 512))
    _rotate[(rows,)](x, cos, sin, norm, out, *x.stride()[:2], eps, heads, size, cos.shape[1], *blocks, num_warps=warps)
    return out


@triton.jit
def _rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm: tl.tensor, out: tl.tensor, ROW_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr, EPS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads, dims = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    dims = tl.broadcast_to(dims, (HEAD_BLOCK, SIZE_BLOCK))  # loads of one shape share a register layout
    inside, turns, is_first = (heads < HEADS) & (dims < SIZE), dims < 2 * PAIRS, dims < PAIRS
    partners = dims + tl.where(is_first, PAIRS, -PAIRS)
    source = x + row * ROW_STRIDE + heads * HEAD_STRIDE
    own = tl.load(source + dims, mask=inside, other=0.0).to(tl.float32)
    partner = tl.load(source + partners, mask=inside & turns, other=0.0).to(tl.float32)
    angles = row * PAIRS + dims - tl.where(is_first, 0, PAIRS)
    own_share = tl.load(cos + angles, mask=turns, other=1.0)
    partner_share = tl.load(sin + angles, mask=turns, other=0.0) * tl.where(is_first, -1.0, 1.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / SIZE + EPS)
        own *= scale * (1.0 + tl.load(norm + dims, mask=dims < SIZE, other=0.0).to(tl.float32))
        partner *= scale * (1.0 + tl.load(norm + partners, mask=turns, other=0.0).to(tl.float32))
    tl.store(out + (row * HEADS + heads) * SIZE + dims, own * own_share + partner * partner_share, mask=inside)
