"""Building blocks that the backbone and the tower share."""

import torch
from torch import Tensor, nn

from onepass.kernels import Kernels
from onepass.kernels.operand import Operand


class MergedLinear(nn.Linear):
    """Projections that share an input, as one product. `parts` gives their names in a checkpoint and their widths."""

    def __init__(self, in_features: int, **parts: int) -> None:
        super().__init__(in_features, sum(parts.values()), bias=False)
        self.parts = parts

    def split_weight(self) -> dict[str, Tensor]:
        return dict(zip(self.parts, self.weight.detach().split(list(self.parts.values())), strict=True))


class Norm(nn.Module):
    """A norm's parameters. Calling it adds the pending update to the residual stream and normalises the sum."""

    def __init__(self, width: int, eps: float, bias: bool = False) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if bias else None

    def forward(
        self, x: Tensor, update: Tensor | None, kernels: Kernels, reader: nn.Module | None = None
    ) -> tuple[Tensor, Operand]:
        return kernels.add_norm(x, update, self.weight, self.bias, self.eps, reader)


class Rotary(nn.Module):
    """RoPE angles for positions with several axes: pair j turns by position[axes[j]] * theta ** -exponents[j]."""

    def __init__(self, theta: float, exponents: list[float], axes: list[int]) -> None:
        super().__init__()
        # Plain attributes, not buffers: these stay FP32 whatever the network's type.
        self.frequencies = 1.0 / theta ** torch.tensor(exponents, dtype=torch.float32, device="cpu")
        self.axes = torch.tensor(axes, device="cpu")

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        if self.axes.device != positions.device:
            self.frequencies, self.axes = self.frequencies.to(positions.device), self.axes.to(positions.device)
        angles = positions.index_select(1, self.axes) * self.frequencies
        return angles.cos(), angles.sin()
