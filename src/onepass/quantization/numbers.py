"""Four- and eight-bit numbers by ordinary arithmetic, so that a device needs no type for them."""

import torch
from torch import Tensor

E4M3_MAX = 448.0
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = E2M1_MAGNITUDES[-1]
FP32_EXPONENT = 0x7F800000


def round_e4m3(x: Tensor) -> Tensor:
    return _round_float(x, mantissa_bits=3, least_normal=2**-6, largest=E4M3_MAX)


def round_e2m1(x: Tensor) -> Tensor:
    return _round_float(x, mantissa_bits=1, least_normal=1.0, largest=E2M1_MAX)


def _round_float(x: Tensor, mantissa_bits: int, least_normal: float, largest: float) -> Tensor:
    """FP32 to FP32, rounded once: ties go to even, and it saturates."""
    x = x.clamp(-largest, largest)
    step = (x.view(torch.int32) & FP32_EXPONENT).view(torch.float32).clamp_(min=least_normal).mul_(2**-mantissa_bits)
    return x.div_(step).round_().mul_(step)


def decode_e4m3(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """From int8 bytes. Their bits, moved to FP16's places, read as the value over 256, subnormals included."""
    halves = codes.to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)  # without the sign's second copy
    return halves.view(torch.float16).to(dtype).mul_(256)


def encode_e2m1(x: Tensor) -> Tensor:
    """Nibbles, from values that `round_e2m1` gave."""
    return torch.bucketize(x.abs(), x.new_tensor(E2M1_MAGNITUDES)).to(torch.uint8) + x.signbit().to(torch.uint8) * 8


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """uint8 [..., 2n] to [..., n], each even one in the low half. Four such bytes are one of INT4's int32 words."""
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    packed = packed.view(torch.uint8)
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)
