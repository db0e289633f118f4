"""Gated DeltaNet. Segments are cut into chunks, and a group's chunks run at once in all but the recurrence."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from onepass.kernels.layout import Layout
from onepass.kernels.plain.groups import gather, group_rows, host_table, upload

CHUNK = 64  # the most tokens whose delta-rule updates are solved together
CHUNK_STEP = 16  # short segments take smaller chunks, in steps of this
SCAN_TOKENS = 4 * CHUNK  # a long segment runs in spans of a group's rows, but of no fewer than this
L2_EPS = 1e-6
LEAST_LOG = -30.0  # a smaller decay is as good as zero, and would lead to subnormals, on which CPUs are slow

Scan = Callable[..., tuple[Tensor, Tensor | None]]


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels, 1, taps], the channels being q | k | v
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    key_heads: int
    key_size: int
    eps: float


class Group(NamedTuple):
    """Roots or children, longest first, or one span of a long segment. All first chunks come first, and so on."""

    counts: list[int]  # the number of first chunks, of second chunks, ...
    rows: Tensor  # [chunks, taps - 1 + chunk size]: each chunk's tokens, after those that its convolution reaches
    outputs: Tensor  # [chunks, chunk size]: the tokens again, with the spare row for padding
    parents: Tensor | None  # [segments]: the slots that children start from
    slots: Tensor | None  # [segments]: the slots that roots write
    resumes: bool  # it goes on from the state of the group before it
    hands_on: bool  # its last states are needed


def delta_rule(
    projected: Tensor,
    weights: DeltaWeights,
    layout: Layout,
    tails: Tensor | None,
    recalled: Tensor | None,
    *,
    convolve: Callable[[Tensor, Tensor], Tensor] | None = None,
    scan: Scan | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet from its input projection to its gated norm.

    `scan` may stand in for `chunked_scan`, and `convolve` for `_convolve`, whose type the products' operands then take.
    projected: [tokens, q | k | v | z | a | b].  tails: [slots, taps - 1, channels], each parent's last q | k | v rows.
    Returns the output [tokens, value heads * value size], and the FP32 states [slots, value heads, value size,
    key size] that children start from: the roots', then `recalled`. There are none unless the layout branches.
    """
    channels, _, taps = weights.conv.shape
    room, spare = group_rows(projected), len(projected)
    if (name := ("delta_rule", room)) not in layout.plans:
        layout.plans[name] = list(_plan(layout, taps - 1, room, spare))

    shape = layout.roots if layout.branching else 0, len(weights.a_log), len(weights.norm), weights.key_size
    state, states = None, projected.new_zeros(shape, dtype=torch.float32)
    if recalled is not None:
        states = torch.cat([states, recalled])
    out = projected.new_zeros(spare + 1, len(weights.a_log) * len(weights.norm))
    mixer_inputs, gates = projected.split([channels, projected.shape[1] - channels], dim=1)
    for group in layout.plans[name]:
        window, segments = gather(mixer_inputs, group.rows), group.counts[0]
        if group.parents is not None and tails is not None:
            window[:segments, : taps - 1], state = gather(tails, group.parents), gather(states, group.parents)
        elif not group.resumes:
            window[:segments, : taps - 1], state = 0, None
        own_gates, live = gather(gates, group.rows[:, taps - 1 :]), group.outputs < spare
        mixed = (convolve or _convolve)(window, weights.conv)
        mixed, state = _mix(mixed, own_gates, live, weights, state, group, scan or chunked_scan)
        out.index_copy_(0, group.outputs.flatten(), mixed.flatten(0, 1).to(out.dtype))
        if group.slots is not None and state is not None:
            states.index_copy_(0, group.slots, state)
    return out[:-1], states


def _convolve(window: Tensor, conv: Tensor) -> Tensor:
    """[chunks, taps - 1 + size, channels] to [chunks, size, channels], with the SiLU."""
    history, taps = window.float(), conv[:, 0].T.float().contiguous().unbind()
    size = window.shape[1] - len(taps) + 1
    mixed = history[:, :size] * taps[0]
    for shift in range(1, len(taps)):
        mixed.addcmul_(history[:, shift : shift + size], taps[shift])
    return F.silu(mixed)


def _mix(
    mixed: Tensor, gates: Tensor, live: Tensor, weights: DeltaWeights, state: Tensor | None, group: Group, scan: Scan
) -> tuple[Tensor, Tensor | None]:
    """mixed: [chunks, size, q | k | v].  gates: [chunks, size, z | a | b].  live: [chunks, size]."""
    heads, key_size = len(weights.a_log), weights.key_size
    qk, v = mixed.tensor_split([2 * weights.key_heads * key_size], dim=2)
    qk = qk.unflatten(2, (-1, key_size))
    qk = qk * torch.rsqrt(_squares(qk) + L2_EPS).to(qk.dtype)
    q, k = (qk if heads == weights.key_heads else qk.repeat_interleave(heads // weights.key_heads, 2)).chunk(2, dim=2)

    z, (a, b) = gates[..., : -2 * heads].to(mixed.dtype), gates[..., -2 * heads :].float().chunk(2, dim=2)
    log_decay = -weights.a_log.float().exp() * F.softplus(a + weights.dt_bias.float())
    log_decay, beta = log_decay * live[..., None], b.sigmoid() * live[..., None]  # padding neither decays nor writes
    out, state = scan(q, k, v.unflatten(2, (heads, -1)), log_decay, beta, state, group.counts, group.hands_on)
    # The queries' scale of key_size ** -0.5 matters only to the norm's epsilon.
    out = out * torch.rsqrt(_squares(out) / out.shape[-1] + weights.eps * key_size).to(mixed.dtype)
    return (F.silu(z).unflatten(2, (heads, -1)) * weights.norm.to(z.dtype) * out).flatten(2), state


def _squares(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square()


def chunked_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None, counts: list[int],
    hands_on: bool = True,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """S <- decay S;  S <- S + beta (v - S k) k^T;  out = S q. With `hands_on`, each segment's last state is returned.

    q, k, v: [chunks, size, heads, head size], in a `Group`'s order and in the type of the products' operands.
    log_decay, beta: FP32 [chunks, size, heads]. A state of None is zero, which saves the first chunks half their work.
    Within a chunk, the values written to S depend on each other through one unit lower triangular system.
    """
    (size, heads), dtype = q.shape[1:3], q.dtype
    q, k, v, log_decay, beta = (  # to [chunks * heads, size, head size]
        x.transpose(1, 2).contiguous().flatten(0, 1) for x in (q, k, v, log_decay[..., None], beta[..., None])
    )
    total = log_decay[..., 0].cumsum(1)[..., None]
    between = (total - total.mT).clamp(LEAST_LOG, 0).exp().tril()  # the decay from token j to token i
    identity = torch.eye(size, device=q.device).expand_as(between)
    solver = torch.linalg.solve_triangular((k @ k.mT) * between * beta, identity, upper=False, unitriangular=True)
    from_start, to_end = (x.clamp(min=LEAST_LOG).exp() for x in (total, total[:, -1:] - total))
    terms = solver * beta.mT, (q @ k.mT) * between, q, k, v, from_start, to_end
    sizes = [count * heads for count in counts]
    chunks = from_start[:, -1:].split(sizes), *(term.to(dtype).split(sizes) for term in terms)  # decays stay FP32

    state, outputs, finished = None if state is None else state.flatten(0, 1), [], []
    for decay, solver, scores, q, k, v, reach, rest in zip(*chunks, strict=True):
        if state is None:
            written = solver.bmm(v)
            outputs.append(scores.bmm(written))
        else:
            if len(q) < len(state):
                state, done = state.split([len(q), len(state) - len(q)])
                finished.append(done)
            memory = state.to(dtype).mT
            written = solver.bmm(v.addcmul(k.bmm(memory), reach, value=-1))
            outputs.append(scores.bmm(written).addcmul(q.bmm(memory), reach))
        if hands_on or len(outputs) < len(counts):
            gained = written.mT.bmm(k * rest).float()
            state = gained if state is None else gained.addcmul(state, decay)
    out = torch.cat(outputs).unflatten(0, (-1, heads)).transpose(1, 2)
    if state is None or not hands_on:
        return out, None
    return out, (torch.cat([state, *reversed(finished)]) if finished else state).unflatten(0, (-1, heads))


def _plan(layout: Layout, reach: int, room: int, spare: int) -> Iterator[Group]:
    start, end, _, _, slot, _, _ = host_table(layout)
    length, span, device = end - start, max(room, SCAN_TOKENS), layout.table.device
    by_length = np.argsort(-length, kind="stable")[: np.count_nonzero(length)]
    for are_roots in (True, False):
        chosen = by_length[(slot[by_length] < 0) == are_roots]
        if not chosen.size:
            continue
        cost = np.maximum(length[chosen], CHUNK // 2)  # a state takes about as much memory as that many rows
        # Longest first, so a segment that needs several spans has its group to itself.
        for members in np.split(chosen, np.flatnonzero(np.diff((cost.cumsum() - cost) // room)) + 1):
            slots = upload(members, device) if are_roots and layout.branching else None
            for offset in range(0, length[members[0]], span):
                first = start[members] + offset
                counts, rows, outputs = _chunks(first, np.minimum(end[members], first + span), reach, spare)
                parents = None if are_roots or offset else upload(slot[members], device)
                hands_on = slots is not None or bool(offset + span < length[members[0]])
                yield Group(counts, upload(rows, device), upload(outputs, device), parents, slots, offset > 0, hands_on)


def _chunks(start: np.ndarray, end: np.ndarray, reach: int, spare: int) -> tuple[list[int], np.ndarray, np.ndarray]:
    mean = (end - start).mean()
    size = int(np.ceil(mean / np.ceil(mean / CHUNK) / CHUNK_STEP)) * CHUNK_STEP
    offsets = np.arange(0, end[0] - start[0], size)
    step, segment = np.nonzero(offsets[:, None] < end - start)
    rows, stop = (start[segment] + offsets[step])[:, None] + np.arange(-reach, size), end[segment, None]
    return np.bincount(step).tolist(), rows.clip(0, stop - 1), np.where(rows < stop, rows, spare)[:, reach:].copy()
