"""Finding the backbone's linear layers, and putting quantized ones in their place."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onepass.model.layers import MergedLinear
from onepass.model.network import Network
from onepass.quantization.fp8 import Fp8Linear
from onepass.quantization.int4 import Int4Linear
from onepass.quantization.int8 import Int8Linear
from onepass.quantization.linear import Packed, join
from onepass.quantization.nvfp4 import Nvfp4Linear

LAYERS = "language_model.layers"
LINEARS = {"fp8": Fp8Linear, "int4": Int4Linear, "int8": Int8Linear, "nvfp4": Nvfp4Linear}


class Projection(NamedTuple):
    path: str  # of its module in the network
    parts: list[str]  # the names that a checkpoint has for it: several if it is merged


def find_projections(network: Network, under: str = LAYERS) -> list[Projection]:
    found = []
    for path, module in network.get_submodule(under).named_modules(prefix=under):
        if isinstance(module, MergedLinear):
            found.append(Projection(path, [f"{path.rpartition('.')[0]}.{name}" for name in module.parts]))
        elif isinstance(module, nn.Linear):
            found.append(Projection(path, [path]))
    return found


def replace_projections(
    network: Network,
    projections: Iterable[Projection],
    scheme: str,
    dtype: torch.dtype,
    fetch: Callable[[str], Packed | Tensor],
) -> None:
    """`fetch` gives a part on its device: packed, or as a bare weight if it stays as it is."""
    for path, names in projections:
        parts = [part.to(dtype) if isinstance(part, Tensor) else part for part in map(fetch, names)]
        network.set_submodule(path, join(parts, LINEARS[scheme]))
