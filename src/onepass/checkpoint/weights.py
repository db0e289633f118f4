"""Streaming a checkpoint's tensors into the network's merged parameters, on their device."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from onepass.checkpoint import files
from onepass.checkpoint.config import Config
from onepass.errors import CheckpointError
from onepass.model.network import Network

FLOAT_TYPES = ("BF16", "F16", "F32")


def load_network(folder: Path, config: Config, device: torch.device, dtype: torch.dtype) -> Network:
    shards = [folder / name for name in files.weight_files(folder)]
    # Headers first, against a network that holds no memory: a damaged checkpoint fails before any weight moves.
    outline = Network.allocate(config, torch.device("meta"), dtype)
    check_shapes(outline.checkpoint_tensors(), {shard: _shapes(shard) for shard in shards})
    check_shapes(outline.readout.state_dict(), {folder / files.READOUT: _shapes(folder / files.READOUT)})

    network = Network.allocate(config, device, dtype)
    targets = network.checkpoint_tensors()
    for shard in shards:
        _copy(shard, targets)
    _copy(folder / files.READOUT, network.readout.state_dict())
    return network


def check_shapes(wanted: Mapping[str, Tensor], stored: Mapping[Path, Mapping[str, Sequence[int]]]) -> None:
    """`stored` gives each file's tensor shapes by name. Together they must be exactly the `wanted` ones."""
    missing = set(wanted)
    for path, shapes in stored.items():
        for name, shape in shapes.items():
            if name not in wanted:
                raise CheckpointError(f"{path} holds {name}, which {files.CONFIG} does not describe. {files.REMEDY}")
            if list(shape) != (expected := list(wanted[name].shape)):
                raise CheckpointError(
                    f"{path}: {name} has shape {list(shape)} where {files.CONFIG} implies {expected}. {files.REMEDY}"
                )
        missing -= shapes.keys()
    if missing:
        names = ", ".join(map(str, stored))
        raise CheckpointError(f"{len(missing)} tensors, {min(missing)} first, are not in {names}. {files.REMEDY}")


def _shapes(path: Path) -> dict[str, list[int]]:
    with files.reading(path), safe_open(path, "pt") as file:
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
        for name, header in headers.items():
            if header.get_dtype() not in FLOAT_TYPES:
                raise ValueError(f"{name} is stored as {header.get_dtype()}")
        return {name: header.get_shape() for name, header in headers.items()}


def _copy(path: Path, targets: Mapping[str, Tensor]) -> None:
    with files.reading(path), safe_open(path, "pt") as file:
        for name in file.offset_keys():
            targets[name].copy_(file.get_tensor(name))
