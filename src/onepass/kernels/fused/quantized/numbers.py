"""Rounding activations inside a kernel, bit for bit as `onepass.quantization` does."""

import triton
import triton.language as tl

from onepass.quantization import fp8, numbers

E4M3_MAX, E2M1_MAX = tl.constexpr(numbers.E4M3_MAX), tl.constexpr(numbers.E2M1_MAX)
FP32_EXPONENT, LEAST_MAGNITUDE = tl.constexpr(numbers.FP32_EXPONENT), tl.constexpr(fp8.LEAST_MAGNITUDE)


@triton.jit
def _round_float(x: tl.tensor, MANTISSA: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr) -> tl.tensor:
    """Adding a number whose last place is the step rounds once. On some cards Triton's casts round twice."""
    x = tl.clamp(x, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    power = tl.maximum((x.to(tl.int32, bitcast=True) & FP32_EXPONENT).to(tl.float32, bitcast=True), LEAST_NORMAL)
    large = power * (1.5 * 2 ** (23 - MANTISSA))
    return x + large - large


@triton.jit
def round_e4m3(x: tl.tensor) -> tl.tensor:
    return _round_float(x, 3, 2**-6, E4M3_MAX)


@triton.jit
def fp8_scale(largest: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(largest.to(tl.float32), LEAST_MAGNITUDE), E4M3_MAX)


@triton.jit
def fp8_codes(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return round_e4m3(x.to(tl.float32) * tl.div_rn(1.0, scale)).to(tl.float8e4nv)


@triton.jit
def nvfp4_levels(blocks: tl.tensor, global_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For blocks [n, 16]: their E2M1 values and their E4M3 scales [n, 1], both in FP32."""
    blocks = blocks.to(tl.float32)
    scales = round_e4m3(tl.max(tl.abs(blocks), axis=1, keep_dims=True) * (1 / E2M1_MAX) * global_scale)
    steps = tl.where(scales == 0, 1.0, tl.div_rn(scales, global_scale))
    return _round_float(tl.div_rn(blocks, steps), 1, 1.0, E2M1_MAX), scales
