"""Every operation in plain, differentiable PyTorch. Arithmetic is FP32; results take the input's type."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from onepass.kernels.layout import Layout

CHUNK = 64  # tokens whose delta-rule updates are solved together
SCAN_TOKENS = 16 * CHUNK  # bounds the FP32 working set of a long segment
L2_EPS = 1e-6
# Without cuDNN, which builds a plan for every new length.
CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels, 1, taps], the channels being q | k | v
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    key_heads: int
    key_size: int
    eps: float


def _rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The residual stream [rows, width] with `update` added, and its norm.

    With a bias that is the tower's LayerNorm; without, the backbone's RMS norm, which scales by 1 + weight.
    """
    if update is not None:
        x = x + update
    if bias is not None:
        return x, F.layer_norm(x, weight.shape, weight, bias, eps)
    return x, (_rms(x, eps) * (1 + weight.float())).to(x.dtype)


def swiglu(y: Tensor, gate_up_proj: nn.Module) -> Tensor:
    gate, up = gate_up_proj(y).chunk(2, dim=-1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """RoPE on the first 2n dimensions of x [rows, heads, size] by cos, sin [rows, n], after an optional RMS norm."""
    y = x.float() if norm is None else _rms(x, eps) * (1 + norm.float())
    pairs = cos.shape[-1]
    first, second, rest = y.split([pairs, pairs, y.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, layout: Layout, at_readouts: bool = False) -> Tensor:
    """Each segment attends to its parent and itself. Returns [queries, heads * size], times sigmoid(gate).

    q, gate: [queries, heads, size], a query per token, or with `at_readouts` per readout row.
    k, v: [tokens + recalled tokens, key heads, size].
    """
    outputs = []
    for segment in layout.segments:
        own, context = slice(segment.start, segment.end), slice(segment.context_start, segment.context_end)
        queries = slice(segment.readout_start, segment.readout_end) if at_readouts else own
        if queries.start == queries.stop:
            continue
        keys, values = (x[own] if segment.slot < 0 else torch.cat([x[context], x[own]]) for x in (k, v))
        mask = None
        if layout.causal and (at_readouts or segment.slot >= 0):
            rows = layout.readouts[queries] if at_readouts else torch.arange(own.start, own.stop, device=q.device)
            mask = torch.arange(own.stop - len(keys), own.stop, device=q.device) <= rows[:, None]
        outputs.append(_attention(q[queries], keys, values, mask, layout.causal and mask is None))
    out = _join_rows(outputs, len(q))
    return (out if gate is None else out * gate.sigmoid()).flatten(1)


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if not q.is_cpu:  # the GPU kernels that take FP32 or a mask do not take grouped heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    with sdpa_kernel(CUDA_BACKENDS) if q.is_cuda else nullcontext():
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.is_cpu)
    return out[0].transpose(0, 1)


def delta_rule(
    projected: Tensor, weights: DeltaWeights, layout: Layout, tails: Tensor | None, recalled: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet from its input projection to its gated norm.

    projected: [tokens, q | k | v | z | a | b].  tails: [slots, taps - 1, channels], each parent's last q | k | v rows.
    Returns the output [tokens, value heads * value size], and the FP32 states [slots, value heads, value size,
    key size] that children start from: the roots', then `recalled`. There are none unless the layout branches.
    """
    channels, _, taps = weights.conv.shape
    blank = projected.new_zeros(len(weights.a_log), len(weights.norm), weights.key_size, dtype=torch.float32)
    states = [blank] * layout.roots + ([] if recalled is None else list(recalled))
    outputs = []
    for index, segment in enumerate(layout.segments):
        if tails is not None and segment.slot >= 0:
            tail, state = tails[segment.slot], states[segment.slot]
        else:
            tail, state = projected.new_zeros(taps - 1, channels), blank
        for start in range(segment.start, segment.end, SCAN_TOKENS):
            rows = projected[start : min(start + SCAN_TOKENS, segment.end)]
            window = torch.cat([tail, rows[:, :channels]])
            out, state = _delta_span(window, rows[:, channels:], weights, state)
            tail = window[len(rows) :]
            outputs.append(out)
        if layout.branching and segment.slot < 0 and index < layout.roots:
            states[index] = state
    return _join_rows(outputs, len(projected)), torch.stack(states) if layout.branching else blank[None][:0]


def _delta_span(window: Tensor, gates: Tensor, weights: DeltaWeights, state: Tensor) -> tuple[Tensor, Tensor]:
    """window: [taps - 1 + tokens, q | k | v] before the convolution.  gates: [tokens, z | a | b]."""
    tokens, heads, key_width = len(gates), len(weights.a_log), weights.key_heads * weights.key_size
    history, taps = window.float(), weights.conv[:, 0].T.float().contiguous()
    mixed = history[:tokens] * taps[0]
    for shift in range(1, len(taps)):
        mixed.addcmul_(history[shift : shift + tokens], taps[shift])
    mixed = F.silu(mixed)
    qk = mixed[:, : 2 * key_width].unflatten(1, (-1, weights.key_size))
    q, k = (qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)).chunk(2, dim=1)
    q, k = (x.repeat_interleave(heads // weights.key_heads, dim=1) for x in (q * weights.key_size**-0.5, k))
    v = mixed[:, 2 * key_width :].unflatten(1, (heads, -1))

    z, a, b = gates.float().split([gates.shape[1] - 2 * heads, heads, heads], dim=1)
    log_decay = -weights.a_log.float().exp() * F.softplus(a + weights.dt_bias.float())
    out, state = _scan(q, k, v, log_decay[..., None], b.sigmoid()[..., None], state)
    out = (_rms(out, weights.eps) * weights.norm.float()).flatten(1) * F.silu(z)
    return out.to(window.dtype), state


def _scan(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """S <- decay S;  S <- S + beta (v - S k) k^T;  out = S q, a chunk at a time. Inputs are [tokens, heads, size].

    Within a chunk, the values written to S depend on each other through one unit lower triangular system.
    """
    tokens = len(q)
    q, k, v, log_decay, beta = (  # to [chunks, heads, CHUNK, size]; a padding token neither decays nor writes
        F.pad(x, (0, 0, 0, 0, 0, -tokens % CHUNK)).unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()
        for x in (q, k, v, log_decay, beta)
    )
    total = log_decay.cumsum(2)
    between = (total - total.mT).tril().exp().tril()  # the decay from token j to token i
    identity = torch.eye(CHUNK, device=q.device).expand_as(between)
    solver = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, identity, upper=False, unitriangular=True)
    solver, scores = solver * beta.mT, (q @ k.mT) * between
    from_start, to_end = total.exp(), (total[:, :, -1:] - total).exp()
    outputs = []
    for i in range(len(q)):
        written = solver[i] @ (v[i] - from_start[i] * (k[i] @ state.mT))
        outputs.append(from_start[i] * (q[i] @ state.mT) + scores[i] @ written)
        state = state * from_start[i, :, -1:] + (written * to_end[i]).mT @ k[i]
    return torch.cat(outputs, dim=1)[:, :tokens].transpose(0, 1), state


def _join_rows(parts: list[Tensor], rows: int) -> Tensor:
    """Concatenate, with zeros for the padding rows."""
    padding = rows - sum(map(len, parts))
    return torch.cat([*parts, parts[0].new_zeros(padding, *parts[0].shape[1:])])
