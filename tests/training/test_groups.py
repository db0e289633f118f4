"""The plain mixers run many segments at once. Here they meet the formulas, a segment and a token at a time."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from onepass.kernels import PLAIN
from onepass.kernels.layout import Bounds, Layout
from onepass.kernels.plain import DeltaWeights, delta, groups
from onepass.training.kernels import check_scan, flash_scan

# Lengths and parents: like and unlike lengths, so that there are padded groups and lone segments.
FOREST = [(70, None), (5, None), (9, None), (150, None), (1, 0), (66, 1), (20, 0), (31, 2), (2, 1), (90, 3)]
HEADS, SIZE, CHANNELS = 2, 8, 4 * 8


@pytest.fixture(autouse=True, params=[1 << 19, 6000, 1], ids=["roomy", "tight", "alone"])
def room(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(groups, "CPU_VALUES", request.param)
    monkeypatch.setattr(delta, "SCAN_TOKENS", 64)


def lay_out(causal=False):
    segments, start = [], 0
    for index, (length, parent) in enumerate(FOREST):
        context = (0, 0, -1) if parent is None else (*segments[parent][:2], parent)
        segments.append(Bounds(start, start + length, *context, 2 * index, 2 * index + 2))
        start += length
    readouts = torch.tensor([row for segment in segments for row in (segment.start, segment.end - 1)])
    return Layout(segments, torch.tensor(segments), readouts, 4, True, causal), start


def whole_prompt(segment):
    return [*range(segment.context_start, segment.context_end), *range(segment.start, segment.end)]


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    probe = torch.randn_like(expected)
    for ours, theirs in zip(*(torch.autograd.grad(out, inputs, probe) for out in (actual, expected)), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def recur(q, k, v, log_decay, beta, state):
    """Inputs are [tokens, heads, size], and the state [heads, value size, key size]."""
    outputs = []
    for query, key, value, decay, share in zip(q, k, v, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + (share[:, None] * (value - (state @ key[..., None])[..., 0]))[..., None] * key[:, None]
        outputs.append((state @ query[..., None])[..., 0])
    return torch.stack(outputs), state


def delta_inputs(tokens):
    shapes = (tokens, CHANNELS + HEADS * SIZE + 2 * HEADS), (CHANNELS, 1, 4), (HEADS,), (HEADS,), (SIZE,)
    projected, *weights = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return projected, DeltaWeights(*weights, 1, SIZE, 1e-6)


def run_delta_rule(projected, weights, layout):
    tails = torch.stack([projected[root.end - 3 : root.end, :CHANNELS] for root in layout.segments[: layout.roots]])
    return PLAIN.delta_rule(projected, weights, layout, tails, None)[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("at_readouts", [False, True])
def test_attention(causal, at_readouts):
    layout, tokens = lay_out(causal)
    rows = layout.readouts if at_readouts else torch.arange(tokens)
    q, k, v = (torch.randn(n, h, SIZE, requires_grad=True) for n, h in [(len(rows), 4), (tokens, 2), (tokens, 2)])
    allowed = torch.zeros(tokens, tokens, dtype=torch.bool)
    for segment in layout.segments:
        allowed[segment.start : segment.end, whole_prompt(segment)] = True
    allowed = (allowed.tril() if causal else allowed)[rows]
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)).masked_fill(~allowed, -torch.inf) / SIZE**0.5
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(2), v.repeat_interleave(2, 1)).flatten(1)
    assert_same_with_gradients(PLAIN.attend(q, k, v, None, layout, at_readouts), expected, [q, k, v])


def test_delta_rule():
    layout, tokens = lay_out()
    projected, weights = delta_inputs(tokens)
    expected = []
    for segment in layout.segments:
        x, z, a, b = projected[whole_prompt(segment)].split([CHANNELS, HEADS * SIZE, HEADS, HEADS], dim=1)
        mixed = F.silu(F.conv1d(F.pad(x.T, (3, 0)), weights.conv, groups=CHANNELS)).T.unflatten(1, (-1, SIZE))
        q, k = (mixed[:, :2] / (mixed[:, :2].square().sum(2, keepdim=True) + 1e-6).sqrt()).split(1, dim=1)
        log_decay = -weights.a_log.exp() * F.softplus(a + weights.dt_bias)
        out, _ = recur(q / SIZE**0.5, k, mixed[:, 2:], log_decay, b.sigmoid(), torch.zeros(HEADS, SIZE, SIZE))
        out = F.rms_norm(out, [SIZE], weights.norm, 1e-6).flatten(1) * F.silu(z)
        expected.append(out[segment.start - segment.end :])
    assert_same_with_gradients(
        run_delta_rule(projected, weights, layout), torch.cat(expected), [projected, *weights[:4]]
    )


@pytest.mark.parametrize("spoiled", [0, 1, 3, 4, 6, 9])
def test_a_nan_reaches_only_its_segment_and_its_children(spoiled):
    layout, tokens = lay_out()
    projected, weights = delta_inputs(tokens)
    projected = projected.detach()
    projected[slice(*layout.segments[spoiled][:2])] = torch.nan
    q, k, v = projected[:, : 3 * SIZE].unflatten(1, (3, 1, SIZE)).unbind(1)
    expected = [spoiled in (index, segment.slot) for index, segment in enumerate(layout.segments)]
    for out in (PLAIN.attend(q, k, v, None, layout), run_delta_rule(projected, weights, layout)):
        assert [bool(out[segment.start : segment.end].isnan().any()) for segment in layout.segments] == expected


@pytest.mark.parametrize("room", [None], indirect=True)
def test_the_flash_scan_orders_its_chunks_and_a_wrong_one_is_refused(monkeypatch):
    """The library needs a GPU, so the recurrence stands in for it, with its arguments."""

    def library(*inputs, scale, initial_state, output_final_state, state_v_first, cu_seqlens, cu_seqlens_cpu):
        pieces = (x[0].float().split(cu_seqlens.diff().tolist()) for x in inputs)
        outputs, states = zip(*map(recur, *pieces, initial_state), strict=True)
        return torch.cat(outputs)[None] * scale * error, torch.stack(states)

    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=library))
    config = SimpleNamespace(linear_num_value_heads=2, linear_key_head_dim=8, linear_value_head_dim=4)
    error = 1.0
    check_scan(flash_scan, config, torch.device("cpu"))
    error = 1.2
    with pytest.raises(RuntimeError, match="differ from the plain scan's by 20%"):
        check_scan(flash_scan, config, torch.device("cpu"))
