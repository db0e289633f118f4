"""What is kept of the inputs of a projection. None of it grows with the number of tokens."""

import torch
from torch import Tensor

from onepass.quantization.grid import Grid

SAMPLE_TOKENS = 2048


class Magnitudes:
    """For AWQ and the inputs' global scale: each channel's mean and largest magnitude, and a uniform sample."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.total, self.largest = torch.zeros(2, width, device=device)
        self.sample, self.tokens = torch.empty(0, width, device=device), 0
        self._lots, self._random = torch.empty(0), torch.Generator().manual_seed(0)

    def add(self, x: Tensor) -> None:
        self.tokens += len(x)
        self.total += x.abs().sum(0)
        self.largest = torch.maximum(self.largest, x.abs().amax(0))
        lots = torch.cat([self._lots, torch.rand(len(x), generator=self._random)])
        self._lots, drawn = lots.topk(min(SAMPLE_TOKENS, len(lots)))
        self.sample = torch.cat([self.sample, x])[drawn.to(x.device)]


class Moments:
    """For GPTQ: `hessian` is Xq^T Xq and `drift` is (X - Xq)^T Xq.

    X holds the inputs in the source model, and Xq what the quantized model multiplies in their place.
    """

    def __init__(self, width: int, device: torch.device, grid: Grid) -> None:
        self._grid, self.tokens = grid, 0
        self.hessian, self.drift = torch.zeros(2, width, width, device=device)

    def add(self, x: Tensor, exact: Tensor) -> None:
        """The same tokens as they arrive in the quantized model, and in the source."""
        self.tokens += len(x)
        rounded = self._grid.snap_inputs(x)
        self.hessian.addmm_(rounded.T, rounded)
        self.drift.addmm_((exact - rounded).T, rounded)
