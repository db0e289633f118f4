"""Gated DeltaNet in two kernels. `plain._scan` has the same algebra.

`_prepare` does all that a chunk can do without the state, for all chunks at once: convolution, SiLU, L2 norm, gates,
and two CHUNK x CHUNK matrices per head. `_scan` walks each segment's chunks with the state in registers, and ends
with the gated norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from onepass.kernels import plain
from onepass.kernels.fused import tiles
from onepass.kernels.fused.activations import exp, sigmoid, silu
from onepass.kernels.fused.tiles import END, SLOT, START, WIDTH, find_tile
from onepass.kernels.layout import Layout

CHUNK = tl.constexpr(plain.CHUNK)
CHUNK_BITS = tl.constexpr(plain.CHUNK.bit_length() - 1)
L2_EPS = tl.constexpr(plain.L2_EPS)
PREPARE_OPTIONS = {"num_warps": 4, "num_stages": 1}
SCAN_OPTIONS = {"num_warps": 8, "num_stages": 2}


def delta_rule(
    projected: Tensor, weights: plain.DeltaWeights, layout: Layout, tails: Tensor | None, recalled: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, segments = len(projected), len(layout.table)
    channels, _, taps = weights.conv.shape
    heads, size = len(weights.a_log), len(weights.norm)
    shape = projected.stride(0), channels, weights.key_heads, weights.key_size, heads, size

    mixed = projected.new_empty(tokens, channels)
    matrices = projected.new_empty(tokens, heads, 2, plain.CHUNK)  # a row of the solver, then a row of the scores
    decays = projected.new_empty(tokens, heads, dtype=torch.float32)  # logarithms, summed from the chunk's start
    _prepare[(tiles.tile_count(tokens, segments, plain.CHUNK), weights.key_heads + heads)](
        projected, tails, weights.conv, weights.a_log, weights.dt_bias, mixed, matrices, decays,
        layout.table, segments, taps, weights.key_size**-0.5, *shape, **PREPARE_OPTIONS,
    )  # fmt: skip

    out = projected.new_empty(tokens, heads * size)
    states = decays.new_empty(layout.roots if layout.branching else 0, heads, size, weights.key_size)
    options = SCAN_OPTIONS if tiles.is_roomy(projected.device) else SCAN_OPTIONS | {"num_stages": 1}
    inputs = projected, mixed, matrices, decays, weights.norm, out, layout.table
    if layout.roots:
        _scan[(layout.roots * heads,)](
            *inputs, None, states if layout.branching else None, weights.eps, *shape, **options
        )
    if recalled is not None:
        states = torch.cat([states, recalled]) if layout.roots else recalled
    if layout.branching:
        _scan[(segments * heads,)](*inputs, states, None, weights.eps, *shape, **options)
    return out, states


@triton.jit
def _convolve(
    projected: tl.tensor, tails: tl.tensor, conv: tl.tensor, bounds: tl.tensor, offset: tl.tensor, columns: tl.tensor,
    TAPS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """SiLU of the causal convolution, for one chunk and some columns. Rows past the segment's end are zero."""
    start, slot = tl.load(bounds + START), tl.load(bounds + SLOT)
    steps = tl.arange(0, CHUNK)
    inside = steps < tl.load(bounds + END) - start - offset
    total = tl.zeros([CHUNK, columns.shape[0]], tl.float32)
    own = projected + (start + offset).to(tl.int64) * STRIDE
    for tap in tl.static_range(TAPS):
        earlier = offset + steps - (TAPS - 1 - tap)  # from the segment's start
        cells = steps[:, None] * STRIDE + columns[None, :] - (TAPS - 1 - tap) * STRIDE
        rows = tl.load(own + cells, mask=(inside & (earlier >= 0))[:, None], other=0.0)
        if tails is not None and tap < TAPS - 1:
            tail_cells = ((slot + 1) * (TAPS - 1) + earlier)[:, None] * CHANNELS + columns[None, :]
            rows += tl.load(tails + tail_cells, mask=(inside & (earlier < 0) & (slot >= 0))[:, None], other=0.0)
        total += rows.to(tl.float32) * tl.load(conv + columns + tap * CHANNELS).to(tl.float32)[None, :]
    return silu(total)


@triton.jit
def _unit_rows(x: tl.tensor, length: tl.constexpr) -> tl.tensor:
    return x * (length * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + L2_EPS))


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangle, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a block of the true inverse, whose entries the delta rule keeps within [-1, 1], so FP16
    holds them with TF32's precision. The shorter product of (I + lower^2^n) overflows on repeated tokens.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = (-lower).to(dtype)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, CHUNK_BITS):
        joining = tl.where((i ^ j) >> level == 1, negated, 0.0)
        blocks = inverse.to(dtype)
        inverse = tl.dot(
            tl.dot(blocks, joining, input_precision="ieee").to(dtype), blocks, inverse, input_precision="ieee"
        )
    return inverse


@triton.jit(do_not_specialize=["segments"])
def _prepare(
    projected: tl.tensor, tails: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    mixed: tl.tensor, matrices: tl.tensor, decays: tl.tensor, table: tl.tensor, segments: tl.tensor,
    TAPS: tl.constexpr, QUERY_SCALE: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    bounds, offset = find_tile(table, segments, tl.program_id(0), START, 1, CHUNK)
    first, end = tl.load(bounds + START) + offset, tl.load(bounds + END)
    if first >= end:
        return
    steps = tl.arange(0, CHUNK)
    row, inside = first.to(tl.int64), steps < end - first
    mixed_rows = mixed + row * CHANNELS + steps[:, None] * CHANNELS
    key_head = tl.program_id(1)
    if key_head >= KEY_HEADS:  # these programs convolve one value head each
        v_columns = 2 * KEY_HEADS * KEY_SIZE + (key_head - KEY_HEADS) * SIZE + tl.arange(0, SIZE)
        v = _convolve(projected, tails, conv, bounds, offset, v_columns, TAPS, STRIDE, CHANNELS)
        tl.store(mixed_rows + v_columns[None, :], v, mask=inside[:, None])
        return

    dtype: tl.constexpr = mixed.dtype.element_ty
    q_columns = key_head * KEY_SIZE + tl.arange(0, KEY_SIZE)
    k_columns = KEY_HEADS * KEY_SIZE + q_columns
    q = _convolve(projected, tails, conv, bounds, offset, q_columns, TAPS, STRIDE, CHANNELS)
    q = _unit_rows(q, QUERY_SCALE).to(dtype)
    tl.store(mixed_rows + q_columns[None, :], q, mask=inside[:, None])
    k = _convolve(projected, tails, conv, bounds, offset, k_columns, TAPS, STRIDE, CHANNELS)
    k = _unit_rows(k, 1.0).to(dtype)
    tl.store(mixed_rows + k_columns[None, :], k, mask=inside[:, None])
    qk = tl.dot(q, tl.trans(k), input_precision="ieee")
    kk = tl.dot(k, tl.trans(k), input_precision="ieee")

    i, j = steps[:, None], steps[None, :]
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        gates = projected + (row * STRIDE + CHANNELS + HEADS * SIZE + head) + steps * STRIDE
        a = tl.load(gates, mask=inside, other=0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
        beta = sigmoid(tl.load(gates + HEADS, mask=inside, other=0.0).to(tl.float32))
        small = exp(-tl.abs(a))  # log(1 + small) loses its digits as small nears zero
        softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-2, small * (1.0 - 0.5 * small), tl.log(1.0 + small))
        total = tl.cumsum(tl.where(inside, -exp(tl.load(a_log + head).to(tl.float32)) * softplus, 0.0))
        tl.store(decays + (row * HEADS + head) + steps * HEADS, total, mask=inside)
        between = exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))
        cells = matrices + (row * HEADS + head) * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
        tl.store(cells + CHUNK, qk * between, mask=inside[:, None])
        lower = tl.where(i > j, beta[:, None] * kk * between, 0.0)
        solver = _invert(lower, tl.float32 if dtype == tl.float32 else tl.float16) * beta[None, :]
        tl.store(cells, solver, mask=inside[:, None])


@triton.jit
def _scan(
    projected: tl.tensor, mixed: tl.tensor, matrices: tl.tensor, decays: tl.tensor, norm: tl.tensor, out: tl.tensor,
    table: tl.tensor, parent_states: tl.tensor, final_states: tl.tensor,
    EPS: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One value head of one segment: of a child if there are `parent_states`, else of a root."""
    segment, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    bounds = table + segment * WIDTH
    start, end, slot = tl.load(bounds + START), tl.load(bounds + END), tl.load(bounds + SLOT)
    if (start == end) | ((slot >= 0) != (parent_states is not None)):
        return
    dtype: tl.constexpr = mixed.dtype.element_ty
    steps, key_dims, dims = tl.arange(0, CHUNK), tl.arange(0, KEY_SIZE), tl.arange(0, SIZE)
    state_cells = (head * SIZE + dims[:, None]) * KEY_SIZE + key_dims[None, :]
    if parent_states is not None:
        state = tl.load(parent_states + slot.to(tl.int64) * HEADS * SIZE * KEY_SIZE + state_cells)
    else:
        state = tl.zeros([SIZE, KEY_SIZE], tl.float32)
    scale = tl.load(norm + dims).to(tl.float32)[:, None]
    q_cells = steps[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE + key_dims[None, :]
    matrix_cells = (steps[:, None] * HEADS + head) * 2 * CHUNK + steps[None, :]
    value_columns = head * SIZE + dims[:, None]

    # Values are held as [SIZE, CHUNK], so that whatever depends on the state is a left operand and stays in registers.
    for first in range(start, end, CHUNK):
        row = tl.cast(first, tl.int64)
        inside = steps < end - first
        chunk = mixed + row * CHANNELS
        q = tl.load(chunk + q_cells, mask=inside[:, None], other=0.0)
        k = tl.load(chunk + KEY_HEADS * KEY_SIZE + q_cells, mask=inside[:, None], other=0.0)
        v_cells = 2 * KEY_HEADS * KEY_SIZE + value_columns + steps[None, :] * CHANNELS
        v = tl.load(chunk + v_cells, mask=inside[None, :], other=0.0)
        z_cells = CHANNELS + value_columns + steps[None, :] * STRIDE
        z = tl.load(projected + row * STRIDE + z_cells, mask=inside[None, :], other=0.0)
        solver = tl.load(matrices + row * HEADS * 2 * CHUNK + matrix_cells, mask=inside[:, None], other=0.0)
        scores = tl.load(matrices + row * HEADS * 2 * CHUNK + CHUNK + matrix_cells, mask=inside[:, None], other=0.0)
        last = tl.minimum(CHUNK, end - first) - 1
        total = tl.load(decays + (row + tl.minimum(steps, last)) * HEADS + head)[None, :]
        whole = tl.load(decays + (row + last) * HEADS + head)

        rounded, from_start = state.to(dtype), exp(total)
        surprise = v.to(tl.float32) - from_start * tl.dot(rounded, tl.trans(k), input_precision="ieee")
        o = from_start * tl.dot(rounded, tl.trans(q), input_precision="ieee")
        written = tl.dot(surprise.to(dtype), tl.trans(solver), input_precision="ieee")
        o = tl.dot(written.to(dtype), tl.trans(scores), o, input_precision="ieee")
        state = tl.dot((written * exp(whole - total)).to(dtype), k, state * exp(whole), input_precision="ieee")

        o *= tl.rsqrt(tl.sum(o * o, axis=0, keep_dims=True) / SIZE + EPS) * scale * silu(z.to(tl.float32))
        tl.store(out + row * HEADS * SIZE + value_columns + steps[None, :] * HEADS * SIZE, o, mask=inside[None, :])
    if final_states is not None:
        tl.store(final_states + segment.to(tl.int64) * HEADS * SIZE * KEY_SIZE + state_cells, state)
