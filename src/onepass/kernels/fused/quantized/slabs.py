"""Four-bit layers in the order that the kernels read them: a slab of columns at a time, with all of its rows together.

Each tensor becomes a view [rows, slabs, a row's share of a slab] of memory in the order [slabs, rows, share], so the
plain path still reads it. In the published order the product takes half as long again.
"""

from typing import TypeGuard

import torch
from torch import Tensor, nn

from onepass.quantization.config import NVFP4_BLOCK
from onepass.quantization.int4 import Int4Linear
from onepass.quantization.nvfp4 import Nvfp4Linear

FourBits = Int4Linear | Nvfp4Linear

SLAB = 64  # columns. The scales and zero points of a wider group are a slab of their own


def arrange(network: nn.Module) -> None:
    """Reorder, in place, each layer that the kernels can take. If memory runs out halfway, the layer is still right."""
    for linear in network.modules():
        if is_arranged(linear) or not _fits(linear):
            continue
        slabs = linear.in_features // SLAB
        if isinstance(linear, Nvfp4Linear):
            linear.packed = _by_slab(linear.packed, slabs)
        else:
            linear.words = _by_slab(linear.words, slabs)
            linear.zeros = _by_slab(linear.zeros, slabs)
        linear.scales = _by_slab(linear.scales, slabs)


def is_arranged(linear: nn.Module) -> bool:
    return isinstance(linear, FourBits) and linear.scales.dim() == 3


def stored(linear: FourBits) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """The int32 words, the scales, the zero points and the size of a group."""
    if isinstance(linear, Int4Linear):
        return linear.words, linear.scales, linear.zeros, linear.group_size
    return linear.packed.view(torch.int32), linear.scales, None, NVFP4_BLOCK


def _fits(linear: nn.Module) -> TypeGuard[FourBits]:
    if isinstance(linear, Int4Linear) and (linear.scales.dtype != torch.bfloat16 or linear.group_size.bit_count() > 1):
        return False
    return isinstance(linear, FourBits) and linear.in_features % SLAB == 0


def _by_slab(x: Tensor, slabs: int) -> nn.Buffer:
    swapped = x.view(len(x), min(slabs, x.shape[1]), -1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    return nn.Buffer(x.view(swapped.shape).copy_(swapped).transpose(0, 1))
