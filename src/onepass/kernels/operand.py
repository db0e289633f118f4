"""What one operation hands to a linear layer."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rounded:
    """Tokens that the kernel which made them has already rounded for the FP8 layer that reads them."""

    codes: Tensor  # E4M3 [tokens, width]
    scales: Tensor  # FP32 [tokens, 1]
    exact: Tensor | None = None  # kept only if a part of that layer is not quantized

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Rounded":
        return Rounded(self.codes[rows], self.scales[rows], None if self.exact is None else self.exact[rows])

    def restored(self, dtype: torch.dtype) -> Tensor:
        return (self.codes.float() * self.scales).to(dtype)


Operand = Tensor | Rounded
