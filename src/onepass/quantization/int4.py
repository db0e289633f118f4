"""INT4: weights (q - z) s with a scale s and a zero point z per group of columns. Activations are left alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onepass.quantization.grid import Grid, Scales
from onepass.quantization.linear import Packed, QuantizedLinear, outline
from onepass.quantization.numbers import pack_nibbles, unpack_nibbles

WORD = 8  # nibbles in an int32
TOP = 15
SYMMETRIC_ZEROS = 0x88888888 - 2**32  # an int32 of eights


def tensors(rows: int, columns: int, group_size: int, symmetric: bool) -> Packed:
    groups = columns // group_size
    return {
        "weight_packed": outline(torch.int32, rows, columns // WORD),
        "weight_scale": outline(torch.bfloat16, rows, groups),
        "weight_shape": outline(torch.int64, 2),
    } | ({} if symmetric else {"weight_zero_point": outline(torch.int32, -(-rows // WORD), groups)})


def _words(nibbles: Tensor) -> Tensor:
    return pack_nibbles(nibbles.flatten()).view(torch.int32).view(len(nibbles), -1)


@dataclass(frozen=True)
class Int4Grid(Grid):
    group_size: int

    def fit(self, groups: Tensor) -> Scales:
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / TOP).clamp(min=1e-12).bfloat16().float()
        return scale, (-low / scale).round().clamp(0, TOP)

    def snap(self, values: Tensor, scales: Scales) -> Tensor:
        scale, zero = scales
        return (self._nibbles(values, scale, zero) - zero) * scale

    def pack(self, groups: Tensor, scales: Scales) -> Packed:
        scale, zero = scales
        nibbles = self._nibbles(groups, scale, zero).flatten(1).to(torch.uint8)
        zeros = F.pad(zero[..., 0].T, (0, -len(zero) % WORD)).to(torch.uint8)  # these are packed along the rows
        return {
            "weight_packed": _words(nibbles),
            "weight_scale": scale[..., 0].bfloat16(),
            "weight_shape": torch.tensor(nibbles.shape),
            "weight_zero_point": _words(zeros).T.contiguous(),
        }

    def _nibbles(self, values: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return ((values / scale).round() + zero).clamp(0, TOP)


class Int4Linear(QuantizedLinear):
    def __init__(self, parts: Sequence[Packed]) -> None:
        words = torch.cat([part["weight_packed"] for part in parts])
        super().__init__(words.shape[1] * WORD, len(words))
        self.words = nn.Buffer(words)
        self.scales = nn.Buffer(torch.cat([part["weight_scale"] for part in parts]))
        self.group_size = self.in_features // self.scales.shape[1]
        zeros = [part["weight_zero_point"] for part in parts if "weight_zero_point" in part]
        if not zeros:  # stored all the same: given a constant, Triton decodes into an order that it must then shuffle
            zeros = [words.new_full((-(-len(words) // WORD), self.scales.shape[1]), SYMMETRIC_ZEROS)]
        self.zeros = nn.Buffer(torch.cat(zeros))

    @staticmethod
    def can_join(first: Packed, second: Packed) -> bool:
        return len(first["weight_packed"]) % WORD == 0  # or its last word of zero points is not full

    def unpack(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """These rows of the weight, rounded once. The first is a multiple of 8."""
        scales = self.scales[rows].flatten(1)[:, :, None]
        levels = unpack_nibbles(self.words[rows].flatten(1)).view(torch.int8).unflatten(1, (scales.shape[1], -1))
        words = self.zeros[rows.start // WORD : -(-rows.stop // WORD)].flatten(1)[:, :, None]
        levels -= unpack_nibbles(words).view(torch.int8).transpose(1, 2).flatten(0, 1)[: len(levels), :, None]
        return (levels * scales.to(torch.promote_types(scales.dtype, dtype))).to(dtype).flatten(1)

    def multiply(self, operand: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        return F.linear(operand, self.unpack(rows, dtype))
