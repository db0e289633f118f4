"""Flash attention over packed segments and their parents, with the output gate applied on the way out."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from onepass.kernels.fused import tiles
from onepass.kernels.fused.activations import sigmoid
from onepass.kernels.fused.tiles import CONTEXT_END, CONTEXT_START, END, READOUT_START, START, find_tile
from onepass.kernels.layout import Layout

FEW_QUERIES = 3072  # tokens times heads; up to here, small tiles spread the work over more of the card


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def choose_tiling(head_block: int, few_queries: bool, roomy: bool) -> Tiling:
    if not roomy:
        return Tiling(32, 32, 4, 1) if head_block > 128 else Tiling(64, 64, 4, 1)
    if head_block > 128:
        return Tiling(16, 64, 4, 2) if few_queries else Tiling(128, 64, 8, 2)
    return Tiling(128, 64, 8, 3)


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, layout: Layout, at_readouts: bool = False) -> Tensor:
    rows, heads, size = q.shape
    key_heads, segments = k.shape[1], len(layout.table)
    group, head_block = heads // key_heads, triton.next_power_of_2(size)
    out = q.new_empty(rows, heads * size)
    tiling = choose_tiling(head_block, at_readouts or rows * heads <= FEW_QUERIES, tiles.is_roomy(q.device))
    _attend[(tiles.tile_count(rows * group, segments, tiling.queries), key_heads)](
        q, k, v, gate, out, layout.table, layout.readouts, segments,
        q.stride(0), k.stride(0), v.stride(0), *((0, 0) if gate is None else gate.stride()[:2]),
        size**-0.5 * math.log2(math.e), heads, group, size, head_block, at_readouts, layout.causal,
        tiling.queries, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["segments"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, gate: tl.tensor, out: tl.tensor,
    table: tl.tensor, readouts: tl.tensor, segments: tl.tensor,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr, SCALE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, HEAD_BLOCK: tl.constexpr, AT_READOUTS: tl.constexpr, CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # A tile's rows are (token, query head) pairs of one key head, so short segments still fill their tiles.
    column: tl.constexpr = READOUT_START if AT_READOUTS else START
    bounds, offset = find_tile(table, segments, tl.program_id(0), column, GROUP, QUERIES)
    first_query = tl.load(bounds + column)
    pair_count = (tl.load(bounds + column + 1) - first_query) * GROUP
    if offset >= pair_count:
        return
    key_head = tl.program_id(1)
    # Addresses are a 64-bit scalar for the tile plus 32-bit offsets within it, which spares registers.
    row, pairs = (first_query + offset // GROUP).to(tl.int64), offset % GROUP + tl.arange(0, QUERIES)
    rows, heads = (pairs // GROUP)[:, None], (key_head * GROUP + pairs % GROUP)[:, None]
    dims = tl.arange(0, HEAD_BLOCK)[None, :]
    real = (tl.arange(0, QUERIES) < pair_count - offset)[:, None]
    wanted = real & (dims < SIZE)
    queries = tl.load(q + row * Q_STRIDE + (rows * Q_STRIDE + heads * SIZE + dims), mask=wanted, other=0.0)

    start, end = tl.load(bounds + START), tl.load(bounds + END)
    context_start, context_end = tl.load(bounds + CONTEXT_START), tl.load(bounds + CONTEXT_END)
    if CAUSAL:
        tokens = tl.load(readouts + row + rows, mask=real, other=start) if AT_READOUTS else row.to(tl.int32) + rows
        end = tl.minimum(end, tl.max(tokens) + 1)
    context_blocks = tl.cdiv(context_end - context_start, KEYS)
    steps = tl.arange(0, KEYS)
    k_cells = steps[:, None] * K_STRIDE + key_head * SIZE + dims
    v_cells = steps[:, None] * V_STRIDE + key_head * SIZE + dims

    peak = tl.full([QUERIES], float("-inf"), tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    total = tl.zeros([QUERIES, HEAD_BLOCK], tl.float32)
    blocks = context_blocks + tl.cdiv(end - start, KEYS)
    tl.assume(blocks > 0)  # a path around the loop would make NVIDIA's assembler serialise the products
    for block in range(blocks):
        in_context = block < context_blocks
        first_key = tl.where(in_context, context_start + block * KEYS, start + (block - context_blocks) * KEYS)
        left = tl.where(in_context, context_end, end) - first_key
        present = (steps < left)[:, None] & (dims < SIZE)
        keys = tl.load(k + first_key.to(tl.int64) * K_STRIDE + k_cells, mask=present, other=0.0)
        values = tl.load(v + first_key.to(tl.int64) * V_STRIDE + v_cells, mask=present, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if CAUSAL:
            scores = tl.where(in_context | (first_key + steps[None, :] <= tokens), scores, float("-inf"))
        if left < KEYS:
            scores = tl.where(steps[None, :] < left, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        mass = mass * shrink + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(values.dtype), values, total * shrink[:, None], input_precision="ieee")
        peak = new_peak

    result = (total * (1.0 / mass)[:, None]).to(queries.dtype)  # rounding first frees the registers that the gate needs
    if gate is not None:
        gate_cells = rows * GATE_STRIDE + heads * GATE_HEAD_STRIDE + dims
        gates = tl.load(gate + row * GATE_STRIDE + gate_cells, mask=wanted, other=0.0)
        result *= sigmoid(gates.to(tl.float32)).to(result.dtype)
    tl.store(out + row * HEADS * SIZE + ((rows * HEADS + heads) * SIZE + dims), result, mask=wanted)
