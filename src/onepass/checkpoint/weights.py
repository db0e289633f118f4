"""Streaming a checkpoint's tensors into the network's merged parameters, on their device."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from onepass.checkpoint import files
from onepass.checkpoint.config import Config
from onepass.errors import CheckpointError
from onepass.model.network import Network, weight_bytes

FLOAT_TYPES = ("BF16", "F16", "F32")
PACKED_TYPES = {torch.float8_e4m3fn: "F8_E4M3", torch.uint8: "U8", torch.int32: "I32", torch.int64: "I64"}
OPTIONAL_PREFIX = "model."


def load_network(folder: Path, config: Config, device: torch.device, dtype: torch.dtype) -> Network:
    """With ordinary weights, which can be trained. `onepass.quantization.loading` has the other kinds."""
    if config.quantization:
        raise CheckpointError(
            f"{folder} is a quantized package, which cannot be trained. Train the BF16 model, then quantize the result."
        )
    # Headers first, against a network that holds no memory: a damaged checkpoint fails before any weight moves.
    weights = Weights(folder, outline := Network.allocate(config, torch.device("meta"), dtype))
    if device.type == "cuda":  # PyTorch keeps this block and cuts the weights from it, in place of rounding each one up
        torch.empty(weight_bytes(outline), dtype=torch.uint8, device=device)
    network = Network.allocate(config, device, dtype)
    weights.fill(network)
    return network


class Weights:
    """A checkpoint's tensors on disk, whose headers match `wanted`: by default, the tensors of `outline`."""

    def __init__(self, folder: Path, outline: Network, wanted: Mapping[str, Tensor] | None = None) -> None:
        self._places: dict[str, tuple[Path, str]] = {}  # the file, and the tensor's name in it
        self._index([folder / name for name in files.weight_files(folder)], wanted or outline.checkpoint_tensors())
        self.names = list(self._places)  # in the order of the shards, without the readout
        self._index([folder / files.READOUT], outline.readout.state_dict(), "readout.")

    def read(self, name: str) -> Tensor:
        """On the host, in its stored type. It may be mapped from the file."""
        path, stored_name = self._places[name]
        with files.reading(path), safe_open(path, "pt") as file:
            return file.get_tensor(stored_name)

    def fill(self, network: Network, prefix: str = "") -> None:
        """Copy in those of the network's tensors whose names start with `prefix`."""
        targets = network.checkpoint_tensors() | network.readout.state_dict(prefix="readout.")
        for name in self._places:
            if name in targets and name.startswith(prefix):
                targets[name].copy_(self.read(name))

    def _index(self, paths: list[Path], wanted: Mapping[str, Tensor], prefix: str = "") -> None:
        shapes: dict[Path, dict[str, list[int]]] = {path: {} for path in paths}
        for path in paths:
            with files.reading(path), safe_open(path, "pt") as file:
                for stored_name in file.offset_keys():
                    name, header = stored_name.removeprefix(OPTIONAL_PREFIX), file.get_slice(stored_name)
                    if name in wanted:
                        _check_type(name, header.get_dtype(), wanted[name].dtype)
                    shapes[path][name], self._places[prefix + name] = header.get_shape(), (path, stored_name)
        check_shapes(wanted, shapes)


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


def _check_type(name: str, stored: str, wanted: torch.dtype) -> None:
    allowed = (PACKED_TYPES[wanted],) if wanted in PACKED_TYPES else FLOAT_TYPES
    if stored not in allowed:
        raise ValueError(f"{name} is stored as {stored} where {files.CONFIG} implies {' or '.join(allowed)}")
