"""A four-bit scheme as the recipe sees it."""

from abc import ABC, abstractmethod

from torch import Tensor

from onepass.quantization.linear import Packed

Scales = tuple[Tensor, ...]  # FP32 [..., 1] each: what places the sixteen values of each group


class Grid(ABC):
    """The values that the weights of projections with one input may take. All tensors given to it are FP32."""

    group_size: int

    @abstractmethod
    def fit(self, groups: Tensor) -> Scales:
        """For weights [..., group_size]."""

    @abstractmethod
    def snap(self, values: Tensor, scales: Scales) -> Tensor:
        """The nearest values on the grid."""

    @abstractmethod
    def pack(self, groups: Tensor, scales: Scales) -> Packed:
        """One projection's weights [rows, groups, group_size], rounded to the nearest."""

    def snap_inputs(self, x: Tensor) -> Tensor:
        """The tokens as the quantized layer sees them."""
        return x

    def grouped(self, weight: Tensor) -> Tensor:
        return weight.unflatten(1, (-1, self.group_size))

    def round(self, weight: Tensor) -> Packed:
        groups = self.grouped(weight.float())
        return self.pack(groups, self.fit(groups))
