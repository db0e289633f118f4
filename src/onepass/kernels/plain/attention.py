"""Attention within segments. Short ones of like length run as one padded batch, and long ones alone."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from onepass.kernels.layout import Bounds, Layout
from onepass.kernels.plain.groups import gather, group_rows, host_table, upload

FEWEST_ROWS = 32  # segments up to this length are alike; longer ones, within a factor of two
MOST_KEYS = 1024  # a longer segment fills a GPU by itself, and is faster without a mask
SLICE_SCORES = 1 << 23  # queries times keys between two pauses, as the time of a layer grows with its length squared
# Without cuDNN, which builds a plan for every new length.
CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Attention = Callable[..., Tensor]


class Group(NamedTuple):
    queries: Tensor  # [segments, most queries]: rows of q
    outputs: Tensor  # the same, flat, with the spare row for padding
    keys: Tensor  # [segments, most keys]: rows of k and v, the parent's first
    mask: Tensor | None  # [segments, 1, 1 or most queries, most keys]


def attend(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, layout: Layout, at_readouts: bool = False,
    *, attention: Attention | None = None,
) -> Tensor:  # fmt: skip
    """Each segment attends to its parent and itself. Returns [queries, heads * size], times sigmoid(gate).

    q, gate: [queries, heads, size], a query per token, or with `at_readouts` per readout row.
    k, v: [tokens + recalled tokens, key heads, size].  `attention` may stand in for `_attention`.
    """
    room, attention = group_rows(q), attention or _attention
    if (name := ("attend", at_readouts, room)) not in layout.plans:
        layout.plans[name] = list(_plan(layout, at_readouts, room, spare=len(q)))
    out = q.new_zeros(len(q) + 1, *q.shape[1:])
    with sdpa_kernel(CUDA_BACKENDS) if q.is_cuda else nullcontext():
        for job in layout.plans[name]:
            if isinstance(job, Group):
                mixed = attention(gather(q, job.queries), gather(k, job.keys), gather(v, job.keys), job.mask)
                out.index_copy_(0, job.outputs, mixed.flatten(0, 1))
            else:
                queries = slice(job.readout_start, job.readout_end) if at_readouts else slice(job.start, job.end)
                rows = layout.readouts[queries] if at_readouts else None
                out[queries] = _attend_alone(q[queries], k, v, job, rows, layout, attention)
    return (out[:-1] if gate is None else out[:-1] * gate.sigmoid()).flatten(1)


def _attend_alone(
    q: Tensor, k: Tensor, v: Tensor, segment: Bounds, rows: Tensor | None, layout: Layout, attention: Attention
) -> Tensor:
    """`rows` are the queries' rows in the pass, unless they are all of the segment's."""
    own, context = slice(segment.start, segment.end), slice(segment.context_start, segment.context_end)
    k, v = (x[own] if segment.slot < 0 else torch.cat([x[context], x[own]]) for x in (k, v))
    mask, causal = None, layout.causal
    if layout.pause and not causal and len(q) * len(k) > SLICE_SCORES:
        slices = []
        for queries in q.split(max(1, SLICE_SCORES // len(k))):
            slices.append(attention(queries[None], k[None], v[None], None)[0])
            layout.pause()
        return torch.cat(slices)
    if causal and (rows is not None or segment.slot >= 0):
        key_rows = torch.arange(own.stop - len(k), own.stop, device=q.device)
        mask = key_rows <= (key_rows[-len(q) :] if rows is None else rows)[:, None]
    return attention(q[None], k[None], v[None], mask, causal and mask is None)[0]


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """All are [segments, rows, heads, size]."""
    repeats = q.shape[2] // k.shape[2]
    if repeats > 1 and not q.is_cpu:  # the GPU kernels that take FP32 or a mask do not take grouped heads
        k, v = (x.repeat_interleave(repeats, dim=2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.is_cpu).transpose(1, 2)


def _plan(layout: Layout, at_readouts: bool, room: int, spare: int) -> Iterator[Group | Bounds]:
    table = host_table(layout)
    start, end, context_start, context_end, _, readout_start, readout_end = table
    queries = readout_end - readout_start if at_readouts else end - start
    keys = end - start + context_end - context_start
    sizes = 2 ** np.ceil(np.log2(np.maximum([queries, keys], FEWEST_ROWS))).astype(np.int64)
    kinds = sizes[0] << 32 | sizes[1]
    for kind in np.unique(kinds[queries > 0]):
        alike = np.flatnonzero((kinds == kind) & (queries > 0))
        longest = int(keys[alike].max())
        count = max(1, room // longest) if longest <= MOST_KEYS else 1
        for members in np.split(alike, range(count, len(alike), count)):
            yield (
                _group(table[:, members], layout, at_readouts, spare)
                if members[1:].size
                else layout.segments[members[0]]
            )


def _group(table: np.ndarray, layout: Layout, at_readouts: bool, spare: int) -> Group:
    start, end, context_start, context_end, _, readout_start, readout_end = table[..., None]  # each [segments, 1]
    first, stop = (readout_start, readout_end) if at_readouts else (start, end)
    wanted = first + np.arange((stop - first).max())
    inherited = context_end - context_start
    key_rows = start - inherited + np.arange((end - start + inherited).max())  # as if the parent lay just before
    keys = np.where(key_rows < start, key_rows - start + context_end, np.minimum(key_rows, end - 1))

    device, mask = layout.table.device, None
    queries = upload(np.minimum(wanted, stop - 1), device)
    if layout.causal:
        rows = gather(layout.readouts, queries) if at_readouts else queries
        mask = upload(key_rows, device)[:, None, None] <= rows[:, None, :, None]
    elif not (live := key_rows < end).all():
        mask = upload(live, device)[:, None, None]
    return Group(queries, upload(np.where(wanted < stop, wanted, spare).ravel(), device), upload(keys, device), mask)
