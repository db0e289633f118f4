"""FP8: E4M3 weights with a scale per row, and E4M3 activations with a scale per token."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from onepass.quantization.linear import Packed, QuantizedLinear, exact_product, outline
from onepass.quantization.numbers import E4M3_MAX, decode_e4m3, round_e4m3

LEAST_MAGNITUDE = 1e-12


def tensors(rows: int, columns: int) -> Packed:
    return {"weight": outline(torch.float8_e4m3fn, rows, columns), "weight_scale": outline(torch.bfloat16, rows, 1)}


def quantize(weight: Tensor) -> Packed:
    scale = _row_scales(weight).bfloat16()
    values = (weight / scale.float()).clamp_(-E4M3_MAX, E4M3_MAX)
    return {"weight": values.to(torch.float8_e4m3fn), "weight_scale": scale}


def _row_scales(x: Tensor) -> Tensor:
    return x.abs().amax(1, keepdim=True).float().clamp_(min=LEAST_MAGNITUDE) / E4M3_MAX


class Fp8Linear(QuantizedLinear):
    def __init__(self, parts: Sequence[Packed]) -> None:
        codes = torch.cat([part["weight"].view(torch.int8) for part in parts])
        super().__init__(codes.shape[1], len(codes))
        self.codes = nn.Buffer(codes)
        self.scales = nn.Buffer(torch.cat([part["weight_scale"].float() for part in parts]).view(1, -1))

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = _row_scales(x)
        return round_e4m3(x * scales.reciprocal()), scales

    def multiply(self, operand: tuple[Tensor, Tensor], rows: slice, dtype: torch.dtype) -> Tensor:
        x, token_scales = operand
        return exact_product(x, decode_e4m3(self.codes[rows], dtype)).mul_(token_scales).mul_(self.scales[:, rows])
