"""AWQ: scale up the weights of channels that carry large inputs, and scale those inputs down where they are made."""

from collections.abc import Callable

import torch
from torch import Tensor

from onepass.quantization.grid import Grid
from onepass.quantization.recipe.statistics import Magnitudes

STEPS = 20
LEAST_MEAN = 1e-4  # of the channels' average; keeps a dead channel from setting the range of the scales

GridFor = Callable[[Tensor, Tensor], Grid]  # from weights and the inputs' largest magnitudes


def search(weight: Tensor, inputs: Magnitudes, grid_for: GridFor) -> Tensor:
    """The scales [channels] with the least output error once both sides are quantized. No scaling is a candidate."""
    groups = grid_for(weight, inputs.largest).grouped(weight.abs())
    relative = groups / groups.amax(-1, keepdim=True).clamp(min=1e-12)
    x, w = (_floored(mean) for mean in (inputs.total / inputs.tokens, relative.flatten(1).mean(0)))
    candidates = [x ** (step / STEPS) / w ** (1 - step / STEPS) for step in range(STEPS)]
    exact = inputs.sample @ weight.T

    def error(scales: Tensor) -> float:
        grid = grid_for(scaled := weight * scales, inputs.largest / scales)
        rounded = grid.snap(grid.grouped(scaled), grid.fit(grid.grouped(scaled))).flatten(1)
        return float((grid.snap_inputs(inputs.sample / scales) @ rounded.T - exact).norm())

    return min([torch.ones_like(x), *(s / (s.max() * s.min()).sqrt() for s in candidates)], key=error)


def fold_into_norm(weight: Tensor, scales: Tensor) -> Tensor:
    """Divide the output of a norm that scales by 1 + weight. Returns the scales as BF16 lets them come out."""
    gain = 1 + weight.float()
    folded = (gain / scales - 1).bfloat16().float()
    lost = folded == -1  # the gain would round to zero
    weight.copy_(torch.where(lost, weight, folded))
    return torch.where(lost | (gain == 0), 1, gain / (1 + folded))


def fold_into_rows(weight: Tensor, scales: Tensor) -> Tensor:
    """Divide the output of a projection."""
    weight.div_(scales[:, None])
    return scales


def _floored(means: Tensor) -> Tensor:
    return means.clamp(min=max(LEAST_MEAN * float(means.mean()), 1e-12))
