"""Gated DeltaNet in three kernels, with the algebra of the plain version.

`_convolve` does the convolution, SiLU and L2 norm. `_solve` does all that a chunk can do without the state, for all
chunks at once: the gates, and two CHUNK x CHUNK matrices per head. `_scan` walks each segment's chunks with the state
in registers, and ends with the gated norm. Fusing the first two is slower: the code outgrows the instruction cache.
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

CHUNK = tl.constexpr(64)
CHUNK_BITS = tl.constexpr(CHUNK.value.bit_length() - 1)
L2_EPS = tl.constexpr(plain.L2_EPS)
CONV_TOKENS, CONV_HEADS = 8, 8
CONV_OPTIONS = {"num_warps": 4}
SOLVE_OPTIONS = {"num_warps": 4}
SCAN_OPTIONS = {"num_warps": 8, "num_stages": 2}


def delta_rule(
    projected: Tensor, weights: plain.DeltaWeights, layout: Layout, tails: Tensor | None, recalled: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, segments = len(projected), len(layout.table)
    channels, _, taps = weights.conv.shape
    heads, size = len(weights.a_log), len(weights.norm)
    shape = projected.stride(0), channels, weights.key_heads, weights.key_size, heads, size

    mixed = projected.new_empty(tokens, channels)
    matrices = projected.new_empty(tokens, heads, 2, CHUNK.value)  # a row of the solver, then a row of the scores
    decays = projected.new_empty(tokens, heads, dtype=torch.float32)  # logarithms, summed from the chunk's start
    blocks = triton.cdiv(channels, CONV_HEADS * weights.key_size)
    _convolve[(tiles.tile_count(tokens, segments, CONV_TOKENS) * blocks,)](
        projected, tails, weights.conv, mixed, layout.table, segments, taps, weights.conv.stride(2),
        weights.conv.stride(0), weights.key_size**-0.5, CONV_TOKENS, CONV_HEADS, *shape[:4], **CONV_OPTIONS,
    )  # fmt: skip
    _solve[(tiles.tile_count(tokens, segments, CHUNK.value) * heads,)](
        projected, mixed, weights.a_log, weights.dt_bias, matrices, decays, layout.table, segments, *shape,
        **SOLVE_OPTIONS,
    )  # fmt: skip

    # A program has read a chunk's matrices before it writes that chunk's output, so one may replace the other.
    out = matrices.flatten(1) if size == 2 * CHUNK.value else projected.new_empty(tokens, heads * size)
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


@triton.jit(do_not_specialize=["segments"])
def _convolve(
    projected: tl.tensor, tails: tl.tensor, conv: tl.tensor, mixed: tl.tensor, table: tl.tensor, segments: tl.tensor,
    TAPS: tl.constexpr, TAP_STRIDE: tl.constexpr, CHANNEL_STRIDE: tl.constexpr, QUERY_SCALE: tl.constexpr,
    TOKENS: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """A thread keeps its channels for TOKENS tokens, so each row is loaded once and the window slides in registers."""
    blocks: tl.constexpr = (CHANNELS + HEAD_BLOCK * KEY_SIZE - 1) // (HEAD_BLOCK * KEY_SIZE)
    bounds, offset = find_tile(table, segments, tl.program_id(0) // blocks, START, 1, TOKENS)
    first, end, slot = tl.load(bounds + START) + offset, tl.load(bounds + END), tl.load(bounds + SLOT)
    if first >= end:
        return
    heads = tl.program_id(0) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]  # of q, then k, then v
    columns = heads * KEY_SIZE + tl.arange(0, KEY_SIZE)[None, :]
    inside, row = columns < CHANNELS, first.to(tl.int64)

    window: tl.tuple = ()
    weights: tl.tuple = ()
    for step in tl.static_range(1 - TAPS, TOKENS):
        present = inside & (offset + step >= 0) & (first + step < end)
        x = tl.load(projected + (row + step) * STRIDE + columns, mask=present, other=0.0)
        if tails is not None and step < 0:
            inherited = inside & (offset == 0) & (slot >= 0)
            x += tl.load(tails + ((slot + 1) * (TAPS - 1) + step) * CHANNELS + columns, mask=inherited, other=0.0)
        window += (x,)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv + tap * TAP_STRIDE + columns * CHANNEL_STRIDE, mask=inside, other=0.0).to(tl.float32),)

    length = tl.where(heads < KEY_HEADS, QUERY_SCALE, 1.0)
    for step in tl.static_range(TOKENS):
        total = window[step].to(tl.float32) * weights[0]
        for tap in tl.static_range(1, TAPS):
            total += window[step + tap].to(tl.float32) * weights[tap]
        y = silu(total)
        y *= tl.where(heads < 2 * KEY_HEADS, length * tl.rsqrt(tl.sum(y * y, axis=1, keep_dims=True) + L2_EPS), 1.0)
        tl.store(mixed + (row + step) * CHANNELS + columns, y, mask=inside & (first + step < end))


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1 for a strictly lower triangle, by doubling the size of the inverted diagonal blocks.

    Every intermediate is a block of the true inverse, whose entries the delta rule keeps within [-1, 1], so FP16
    holds them with TF32's precision. The shorter product of (I + lower^2^n) overflows on repeated tokens.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = (-lower).to(dtype)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(dtype)
    for level in tl.static_range(1, CHUNK_BITS):
        corners = tl.where((i ^ j) >> level == 1, negated, 0.0)  # what lies between two inverted blocks
        corners = tl.dot(inverse, corners, input_precision="ieee").to(dtype)
        inverse += tl.dot(corners, inverse, input_precision="ieee").to(dtype)
    return inverse


@triton.jit(do_not_specialize=["segments"])
def _solve(
    projected: tl.tensor, mixed: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    matrices: tl.tensor, decays: tl.tensor, table: tl.tensor, segments: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """One value head of one chunk."""
    bounds, offset = find_tile(table, segments, tl.program_id(0) // HEADS, START, 1, CHUNK)
    first, end, head = tl.load(bounds + START) + offset, tl.load(bounds + END), tl.program_id(0) % HEADS
    if first >= end:
        return
    steps = tl.arange(0, CHUNK)
    i, j = steps[:, None], steps[None, :]
    row, inside = first.to(tl.int64), steps < end - first
    chunk = mixed + (row * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_SIZE)
    q_cells = i * CHANNELS + tl.arange(0, KEY_SIZE)[None, :]
    q = tl.load(chunk + q_cells, mask=inside[:, None], other=0.0)
    k = tl.load(chunk + KEY_HEADS * KEY_SIZE + q_cells, mask=inside[:, None], other=0.0)

    gates = projected + (row * STRIDE + CHANNELS + HEADS * SIZE + head) + steps * STRIDE
    a = tl.load(gates, mask=inside, other=0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    beta = sigmoid(tl.load(gates + HEADS, mask=inside, other=0.0).to(tl.float32))
    small = exp(-tl.abs(a))  # log(1 + small) loses its digits as small nears zero
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-2, small * (1.0 - 0.5 * small), tl.log(1.0 + small))
    total = tl.cumsum(tl.where(inside, -exp(tl.load(a_log + head).to(tl.float32)) * softplus, 0.0))
    tl.store(decays + (row * HEADS + head) + steps * HEADS, total, mask=inside)

    between = exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))
    cells = matrices + (row * HEADS + head) * 2 * CHUNK + (i * HEADS * 2 * CHUNK + j)
    tl.store(cells + CHUNK, tl.dot(q, tl.trans(k), input_precision="ieee") * between, mask=inside[:, None])
    lower = tl.where(i > j, beta[:, None] * tl.dot(k, tl.trans(k), input_precision="ieee") * between, 0.0)
    inverse = _invert(lower, tl.float32 if k.dtype == tl.float32 else tl.float16)
    tl.store(cells, inverse * beta[None, :], mask=inside[:, None])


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
