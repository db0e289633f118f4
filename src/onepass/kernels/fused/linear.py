"""Choosing the product for a linear layer, by its precision and the number of tokens."""

from typing import cast

import torch
from torch import Tensor, nn

from onepass.kernels.fused.quantized import fp4_cores, fp8, nibbles, slabs
from onepass.kernels.operand import Operand, Rounded
from onepass.quantization.fp8 import Fp8Linear
from onepass.quantization.linear import runs_of
from onepass.quantization.nvfp4 import Nvfp4Linear


def project(x: Operand, linear: nn.Module) -> Tensor:
    """The runs of a merged projection write side by side, so nothing is copied to join them."""
    if isinstance(linear, nn.Linear):
        return linear(x)
    runs = runs_of(linear)
    widths = [cast(int, run.out_features) for run in runs]
    rounded: Rounded | None
    if isinstance(x, Rounded):
        rounded, exact = x, x.exact
        out = x.codes.new_empty(len(x), sum(widths), dtype=torch.bfloat16)
    elif _uses_fp4_cores(linear):
        return fp4_cores.product(x, cast(Nvfp4Linear, linear))
    else:
        rounded, exact = fp8.round_rows(x) if any(map(fp8.takes, runs)) else None, x
        out = x.new_empty(len(x), sum(widths))
    for run, columns in zip(runs, out.split(widths, dim=1), strict=True):
        if rounded is not None and fp8.takes(run):
            fp8.product(rounded, cast(Fp8Linear, run), columns)
        else:
            assert exact is not None
            _multiply(exact, run, columns)
    return out


def _multiply(x: Tensor, linear: nn.Module, out: Tensor) -> None:
    if dense := as_dense(x, linear):
        x, weight, factor = dense
        out.addmm_(x, weight.T, beta=0, alpha=factor)
    elif _uses_fp4_cores(linear):
        out.copy_(fp4_cores.product(x, cast(Nvfp4Linear, linear)))
    elif slabs.is_arranged(linear):
        nibbles.product(x, cast(slabs.FourBits, linear), out)
    else:
        out.copy_(linear(x))


def as_dense(x: Tensor, linear: nn.Module) -> tuple[Tensor, Tensor, float] | None:
    """The tokens, the weight and the factor on the result, if an ordinary product is the way to compute this one."""
    if type(linear).forward is nn.Linear.forward:  # a subclass with its own, such as an adapted one, does more
        return x, cast(Tensor, linear.weight), 1.0
    if len(x) > nibbles.FEW_TOKENS and slabs.is_arranged(linear):
        return nibbles.as_dense(x, cast(slabs.FourBits, linear))
    return None


def _uses_fp4_cores(linear: nn.Module) -> bool:
    return isinstance(linear, Nvfp4Linear) and linear.core_scales is not None
