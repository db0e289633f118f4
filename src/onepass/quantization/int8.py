"""int8 on x86 CPUs: weights with a scale per row, prepacked for oneDNN, and activations with a scale per token."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from onepass.quantization.linear import Packed, QuantizedLinear

TOP = 127
ZERO = 128  # activations are unsigned: oneDNN has no fast product of signed ones with prepacked weights
LEAST_MAGNITUDE = 1e-12
ROUNDER = 2.0**23  # in FP32, a sum with this is a whole number, which its last bits spell


def is_available(device: torch.device) -> bool:
    on_x86 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx2"))
    return on_x86 and torch.backends.mkldnn.is_available()


def quantize(weight: Tensor) -> Packed:
    return _round(weight, TOP // 2 if _overflows() else TOP)


@cache
def _overflows() -> bool:
    """Without VNNI, oneDNN adds pairs of products in 16 bits, which is enough only for 7-bit weights."""
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    return not Int8Linear([_round(ones, TOP)])(ones).allclose(64 * ones)


def _round(weight: Tensor, top: int) -> Packed:
    scale = _largest(weight).float() / top
    return {"weight": (weight / scale).round_().to(torch.int8), "weight_scale": scale}


def _largest(x: Tensor) -> Tensor:
    """Magnitudes are in the order of their bits, and integers are compared several times as fast as BF16."""
    bits = torch.int16 if x.itemsize == 2 else torch.int32
    largest = (x.view(bits) & torch.iinfo(bits).max).amax(1, keepdim=True)
    return largest.view(x.dtype).clamp_(min=LEAST_MAGNITUDE)


class Int8Linear(QuantizedLinear):
    def __init__(self, parts: Sequence[Packed]) -> None:
        weight = torch.cat([part["weight"] for part in parts])
        super().__init__(weight.shape[1], len(weight))
        self.tile_rows = self.out_features  # nothing is unpacked
        self.prepacked = nn.Buffer(torch.ops.onednn.qlinear_prepack(weight, None))
        self.scales = nn.Buffer(torch.cat([part["weight_scale"] for part in parts]).flatten())
        self.zeros = nn.Buffer(torch.zeros(len(weight), dtype=torch.int64))

    def prepare(self, x: Tensor) -> tuple[Tensor, Tensor]:
        largest = _largest(x)
        scaled = x.to(torch.float32, copy=True).mul_(TOP / largest.float())
        return scaled.add_(ROUNDER + ZERO).view(torch.int32).to(torch.uint8), largest

    def multiply(self, operand: tuple[Tensor, Tensor], rows: slice, dtype: torch.dtype) -> Tensor:
        x, largest = operand
        return torch.ops.onednn.qlinear_pointwise(
            x, 1 / TOP, ZERO, self.prepacked, self.scales, self.zeros, None, 1.0, 0, dtype, "none", [], ""
        ).mul_(largest)
