"""NVFP4: E2M1 weights and activations, with an E4M3 scale per 16 columns and a global divisor for each side."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from onepass.quantization import numbers
from onepass.quantization.config import NVFP4_BLOCK
from onepass.quantization.grid import Grid, Scales
from onepass.quantization.linear import Packed, QuantizedLinear, exact_product, outline
from onepass.quantization.numbers import E2M1_MAGNITUDES, E2M1_MAX, E4M3_MAX

GLOBAL_SCALES = ("weight_global_scale", "input_global_scale")


def tensors(rows: int, columns: int) -> Packed:
    return {
        "weight_packed": outline(torch.uint8, rows, columns // 2),
        "weight_scale": outline(torch.float8_e4m3fn, rows, columns // NVFP4_BLOCK),
    } | {name: outline(torch.float32, 1) for name in GLOBAL_SCALES}


def block_scales(blocks: Tensor, global_scale: Tensor) -> Tensor:
    """FP32 [..., 1] for blocks [..., 16]."""
    return numbers.round_e4m3(blocks.abs().amax(-1, keepdim=True).float() * (1 / E2M1_MAX) * global_scale)


def levels(values: Tensor, scales: Tensor, global_scale: Tensor) -> Tensor:
    return numbers.round_e2m1(values / (scales / global_scale).masked_fill_(scales == 0, 1))


def round_tokens(x: Tensor, global_scale: Tensor) -> Tensor:
    """Each value's level times its block's scale, in FP32: about x times `global_scale`, and exact in BF16."""
    blocks = x.unflatten(1, (-1, NVFP4_BLOCK))
    scales = block_scales(blocks, global_scale)
    return levels(blocks, scales, global_scale).mul_(scales).flatten(1)


@dataclass(frozen=True)
class Nvfp4Grid(Grid):
    weight_global_scale: Tensor  # FP32 [1]
    input_global_scale: Tensor
    group_size = NVFP4_BLOCK

    @classmethod
    def spanning(cls, weight: Tensor, inputs: Tensor) -> "Nvfp4Grid":
        """The grid whose largest values are the largest of these."""
        return cls(*(E4M3_MAX * E2M1_MAX / x.abs().max().float().clamp(min=1e-12).view(1) for x in (weight, inputs)))

    def fit(self, groups: Tensor) -> Scales:
        return (block_scales(groups, self.weight_global_scale),)

    def snap(self, values: Tensor, scales: Scales) -> Tensor:
        return levels(values, scales[0], self.weight_global_scale) * (scales[0] / self.weight_global_scale)

    def pack(self, groups: Tensor, scales: Scales) -> Packed:
        nibbles = numbers.encode_e2m1(levels(groups, scales[0], self.weight_global_scale).flatten(1))
        return {
            "weight_packed": numbers.pack_nibbles(nibbles),
            "weight_scale": scales[0][..., 0].to(torch.float8_e4m3fn),
        } | {name: getattr(self, name) for name in GLOBAL_SCALES}

    def snap_inputs(self, x: Tensor) -> Tensor:
        return round_tokens(x, self.input_global_scale) / self.input_global_scale


class Nvfp4Linear(QuantizedLinear):
    """What FP4 tensor cores compute, up to the order of the sum."""

    def __init__(self, parts: Sequence[Packed]) -> None:
        packed = torch.cat([part["weight_packed"] for part in parts])
        super().__init__(2 * packed.shape[1], len(packed))
        self.packed = nn.Buffer(packed)
        self.scales = nn.Buffer(torch.cat([part["weight_scale"].view(torch.int8) for part in parts]))
        self.input_scale = nn.Buffer(parts[0]["input_global_scale"].float())
        self.weight_scale = nn.Buffer(parts[0]["weight_global_scale"].float())
        self.divisor = float(self.input_scale * self.weight_scale)
        self.core_scales: Tensor | None = None  # these two are set where FP4 tensor cores are in use
        self.core_factors: list[Tensor] = []
        values = torch.tensor([sign * value for sign in (1, -1) for value in E2M1_MAGNITUDES], dtype=torch.bfloat16)
        pairs = values[numbers.unpack_nibbles(torch.arange(256, dtype=torch.uint8)).long()]
        self.pairs = nn.Buffer(pairs.view(torch.int32).to(packed.device))  # by byte: its two values, as one word

    @staticmethod
    def can_join(first: Packed, second: Packed) -> bool:
        return all(torch.equal(first[name], second[name]) for name in GLOBAL_SCALES)

    def unpack(self, rows: slice) -> Tensor:
        """These rows of the weight times its global scale, which is exact in BF16."""
        scales = numbers.decode_e4m3(self.scales[rows].flatten(1)[:, :, None], torch.bfloat16)
        values = self.pairs.index_select(0, self.packed[rows].flatten().int()).view(torch.bfloat16)
        return values.view(len(scales), -1, NVFP4_BLOCK).mul_(scales).flatten(1)

    def prepare(self, x: Tensor) -> Tensor:
        return round_tokens(x, self.input_scale)

    def multiply(self, operand: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        return exact_product(operand, self.unpack(rows).to(dtype)).div_(self.divisor)
