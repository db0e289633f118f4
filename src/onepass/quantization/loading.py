"""Loading a quantized network: from a package, or by rounding a BF16 checkpoint as it streams in."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from onepass.checkpoint import files
from onepass.checkpoint.config import Config
from onepass.checkpoint.weights import Weights
from onepass.errors import CheckpointError
from onepass.model.network import Network
from onepass.quantization import fp8, int4, int8, nvfp4
from onepass.quantization.config import NVFP4_BLOCK, Quantization
from onepass.quantization.linear import Packed
from onepass.quantization.projections import find_projections, replace_projections

TABLE = "language_model.embed_tokens"  # only indexed, so it stays on the host: it outweighs a small model's INT4 layers
ROUNDINGS = {"fp8": fp8.quantize, "int8": int8.quantize}  # the schemes that need no calibration


def load_rounded(folder: Path, config: Config, device: torch.device, dtype: torch.dtype, scheme: str) -> Network:
    """One projection at a time is in the device's memory unquantized."""
    network = Network.allocate(config, torch.device("meta"), dtype)
    weights, large = Weights(folder, network), Quantization.of_large_projections(scheme)

    def fetch(name: str) -> Packed | Tensor:
        weight = weights.read(f"{name}.weight").to(device)
        return ROUNDINGS[scheme](weight) if large.covers(name) else weight

    return _fill(network, weights, device, scheme, fetch)


def load_package(folder: Path, config: Config, device: torch.device, dtype: torch.dtype) -> Network:
    assert config.quantization
    network = Network.allocate(config, torch.device("meta"), dtype)
    wanted, packed = network.checkpoint_tensors(), packed_outlines(folder, network, config.quantization)
    shapes = {name: list(wanted.pop(f"{name}.weight").shape) for name in packed}
    wanted |= {f"{name}.{suffix}": tensor for name in packed for suffix, tensor in packed[name].items()}
    weights = Weights(folder, network, wanted)

    def fetch(name: str) -> Packed | Tensor:
        if name not in packed:
            return weights.read(f"{name}.weight").to(device)
        stored = {suffix: weights.read(f"{name}.{suffix}") for suffix in packed[name]}
        _check_values(folder, name, stored, shapes[name])
        # E4M3 travels as bytes, since not every device has the type.
        stored |= {suffix: x.view(torch.int8) for suffix, x in stored.items() if x.dtype == torch.float8_e4m3fn}
        return {suffix: tensor.to(device, copy=True) for suffix, tensor in stored.items()}

    return _fill(network, weights, device, config.quantization.scheme, fetch)


def packed_outlines(folder: Path, network: Network, quantization: Quantization) -> dict[str, Packed]:
    """The shapes and types that stand for each quantized layer's weight."""
    for name, _ in find_projections(network, "visual") if network.visual else ():
        if quantization.covers(name) and "patch_embed" not in name:  # which is a convolution to other runtimes
            raise CheckpointError(f"{folder / files.CONFIG} quantizes {name}, but onepass runs only BF16 towers.")
    dense, outlines = network.checkpoint_tensors(), {}
    scheme, size = quantization.scheme, quantization.group_size
    for name in (name for _, parts in find_projections(network) for name in parts if quantization.covers(name)):
        rows, columns = dense[f"{name}.weight"].shape
        if columns % (group := {"int4": size, "nvfp4": NVFP4_BLOCK}.get(scheme, 1)):
            raise CheckpointError(f"{folder}: {name} has {columns} inputs, which do not make groups of {group}.")
        if scheme == "int4":
            outlines[name] = int4.tensors(rows, columns, size, quantization.symmetric)
        else:
            outlines[name] = (fp8.tensors if scheme == "fp8" else nvfp4.tensors)(rows, columns)
    return outlines


def _check_values(folder: Path, name: str, stored: Packed, shape: list[int]) -> None:
    for suffix, tensor in stored.items():
        if suffix == "weight_shape" and tensor.tolist() != shape:
            fault = f"is {tensor.tolist()} where {files.CONFIG} implies {shape}"
        elif suffix in nvfp4.GLOBAL_SCALES and not 0 < tensor.item() < torch.inf:
            fault = f"is {tensor.item()}, which is not a positive number"
        else:
            continue
        raise CheckpointError(f"{folder}: {name}.{suffix} {fault}. {files.REMEDY}")


def _fill(
    network: Network, weights: Weights, device: torch.device, scheme: str, fetch: Callable[[str], Packed | Tensor]
) -> Network:
    projections = find_projections(network)
    table = network.get_submodule(TABLE)
    for path in (TABLE, *(path for path, _ in projections)):  # so that the device's memory is not taken for them
        network.set_submodule(path, nn.Identity())
    network.to_empty(device=device).set_submodule(TABLE, table.to_empty(device="cpu"))
    weights.fill(network)
    replace_projections(network, projections, scheme, network.dtype, fetch)
    return network
