"""Layouts and inputs that reach the kernels' edge cases."""

from functools import partial

import torch

from onepass.kernels.layout import Bounds, Layout
from onepass.kernels.plain import DeltaWeights

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
RECALLED_TOKENS = 45

# Lengths and parents. Parent "past" is recalled from an earlier pass; a length of 0 is padding.
FORESTS = {
    "one token": [(1, None)],
    "odd roots": [(67, None), (2, None), (128, None), (31, None), (0, None), (0, None)],
    "children": [(70, None), (5, None), (1, 0), (66, 1), (2, 0), (0, None)],
    "recalled": [(9, None), (33, "past"), (3, 0)],
    "recalled only": [(65, "past"), (2, "past")],
}


def random(*shape, spread=1.0, device=DEVICE, dtype=DTYPE):
    return (torch.randn(shape) * spread).to(device, dtype)


def exact(value):
    if isinstance(value, DeltaWeights):
        return DeltaWeights(*map(exact, value))
    return value.float() if isinstance(value, torch.Tensor) else value


def lay_out(forest, causal=False, padding=7, device=DEVICE):
    """The layout, its used tokens and its padded tokens. Each segment's first and last token are read."""
    used = sum(length for length, _ in forest)
    branching = any(parent is not None for _, parent in forest)
    roots = sum(parent is None and (length > 0 or not branching) for length, parent in forest)
    segments, readouts, start = [], [], 0
    for length, parent in forest:
        if parent == "past":
            context = used + padding, used + padding + RECALLED_TOKENS, roots
        else:
            context = (0, 0, -1) if parent is None else (*segments[parent][:2], parent)
        read = sorted({start, start + length - 1}) if length else []
        segments.append(Bounds(start, start + length, *context, len(readouts), len(readouts) + len(read)))
        readouts += read
        start += length
    table, readouts = (torch.tensor(x, dtype=torch.int32, device=device) for x in (segments, readouts))
    return Layout(segments, table, readouts, roots, branching, causal), used, used + padding


def delta_inputs(tokens, key_heads, heads, size=128, device=DEVICE, dtype=DTYPE):
    draw = partial(random, device=device, dtype=dtype)
    channels = (2 * key_heads + heads) * size
    a_log = torch.linspace(-6, 2, heads).to(device, dtype)
    weights = DeltaWeights(draw(channels, 1, 4, spread=0.5), a_log, draw(heads), draw(size), key_heads, size, 1e-6)
    return draw(tokens, channels + heads * size + 2 * heads), weights
