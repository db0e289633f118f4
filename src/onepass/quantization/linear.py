"""What all quantized linear layers share, and how the parts of a merged projection become one layer."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

Packed = Mapping[str, Tensor]  # one projection's tensors as a package holds them, by suffix

TILE_VALUES = 1 << 25  # in any one temporary tensor
TILE_SIDE = 4096


class QuantizedLinear(nn.Module):
    """Weights stay packed. The plain product goes a tile of tokens and weight rows at a time, which bounds scratch.

    `forward` never waits for the device, its shapes follow from its input's, and each token is quantized and
    multiplied alone: it can be captured in a CUDA graph, whose padding rows may hold NaN. The fused products
    in `onepass.kernels.fused.quantized` are checked against it, and may split a buffer's columns into slabs.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.tile_tokens = self.tile_rows = min(TILE_SIDE, TILE_VALUES // in_features // 16 * 16)

    @staticmethod
    def can_join(first: Packed, second: Packed) -> bool:
        """Whether one product can serve both projections."""
        return True

    def prepare(self, x: Tensor) -> Any:
        """The operand of `multiply` for tokens x [tokens, in_features]."""
        return x

    def multiply(self, operand: Any, rows: slice, dtype: torch.dtype) -> Tensor:
        """[tokens, rows], in `dtype` or wider."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if 0 < len(x) <= self.tile_tokens and self.out_features <= self.tile_rows:
            return self.multiply(self.prepare(x), slice(0, self.out_features), x.dtype).to(x.dtype)
        out = x.new_empty(len(x), self.out_features)
        for tokens in _slices(len(x), self.tile_tokens):
            operand = self.prepare(x[tokens])
            for rows in _slices(self.out_features, self.tile_rows):
                out[tokens, rows] = self.multiply(operand, rows, x.dtype)
        return out


class SplitLinear(nn.ModuleList):
    """A merged projection that takes more than one product."""

    @property
    def out_features(self) -> int:
        return sum([cast(int, linear.out_features) for linear in self])

    def forward(self, x: Tensor) -> Tensor:
        out, start = x.new_empty(len(x), self.out_features), 0
        for result in (linear(x) for linear in self):  # on a CPU, `torch.cat` would copy on one thread
            out[:, start : (start := start + result.shape[1])] = result
        return out


def runs_of(linear: nn.Module) -> list[nn.Module]:
    """The layers that each take one product."""
    return list(linear) if isinstance(linear, SplitLinear) else [linear]


def join(parts: Sequence[Packed | Tensor], kind: type[Any]) -> nn.Module:
    """One layer, with as few products as the scales allow. A part that is a bare weight is not quantized."""
    runs: list[list[Any]] = []
    for part in parts:
        last = runs[-1][-1] if runs else None
        if isinstance(part, Tensor):
            follows = isinstance(last, Tensor)
        else:
            follows = isinstance(last, Mapping) and kind.can_join(last, part)
        if follows:
            runs[-1].append(part)
        else:
            runs.append([part])
    linears = [_ordinary(torch.cat(run)) if isinstance(run[0], Tensor) else kind(run) for run in runs]
    return linears[0] if len(linears) == 1 else SplitLinear(linears)


def exact_product(x: Tensor, weight: Tensor) -> Tensor:
    """x weight^T, summed and returned in FP32. Both hold values that are exact in BF16."""
    if x.is_cuda and weight.dtype == torch.bfloat16:
        return torch.mm(x.to(weight.dtype), weight.T, out_dtype=torch.float32)
    return x.float() @ weight.float().T


def outline(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _ordinary(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def _slices(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
