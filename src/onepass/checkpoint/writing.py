"""Writing a checkpoint in the published layout, derived from another one."""

import hashlib
import json
import math
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from onepass.checkpoint import files, sample
from onepass.checkpoint.config import Config
from onepass.checkpoint.locate import _download, locate
from onepass.checkpoint.manifest import SCHEMA, Manifest, sha256
from onepass.checkpoint.weights import OPTIONAL_PREFIX
from onepass.errors import CheckpointError
from onepass.quantization.config import Quantization

SHARD_BYTES = 2 << 30  # one shard is in host memory at a time
CHAT_TEMPLATE = "chat_template.jinja"
RUNTIME_FILES = ("*.py", "requirements.txt")  # the publisher's: copied, never imported
# What the licence and other runtimes need. The model card and its pictures describe the source, so they stay behind.
COMPANIONS = (
    "LICENSE*", "NOTICE*", CHAT_TEMPLATE, "*processor_config.json", "vocab.json", "merges.txt", *RUNTIME_FILES,
)  # fmt: skip
IDENTITY_FILES = (files.READOUT, files.TOKENIZER, files.TOKENIZER_CONFIG, CHAT_TEMPLATE)  # and the shards
IDENTITY_FIELDS = (
    "format_version", "format_id", "prompt", "base_model", "revision", "codes", "token_ids", "temperature",
    "attention_mode", "pooling", "max_length", "readout_dtype", "prompt_layout", "temperature_by_questions",
)  # fmt: skip
NOT_PARAMETERS = ("weight_scale", "weight_shape", "weight_zero_point", "weight_global_scale", "input_global_scale")
PACKED_PARAMETERS = {"I32": 8, "U8": 2}  # in one element of `weight_packed`


def locate_source(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """`locate`, which fetches only what onepass reads, and then the files that a derived checkpoint carries on."""
    folder = locate(name, revision)
    if folder not in (Path(name).expanduser(), sample.FOLDER):
        with suppress(CheckpointError):  # offline: `write_checkpoint` warns of what is missing
            _download(str(name), folder.name, list(COMPANIONS))
    return folder


def check_destination(source: Path, out: Path) -> None:
    """Raise now whatever would keep `write_checkpoint` from putting its result at `out`."""
    place = out.resolve()
    if place.is_relative_to(source.resolve()):
        raise CheckpointError(f"{out} is the source checkpoint or lies inside it. Choose another folder.")
    if place.exists() and (not place.is_dir() or any(place.iterdir())):
        raise CheckpointError(f"{out} exists and is not an empty folder. Choose another, or remove it.")
    if os.path.ismount(place) or place == Path.cwd():
        raise CheckpointError(f"{out} is in use and cannot be replaced by the result. Name a new folder inside it.")
    ancestor = next(parent for parent in place.parents if parent.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise CheckpointError(f"{out} cannot be made: {ancestor} is not a folder that you may write to.")


def write_checkpoint(
    source: Path,
    out: Path,
    *,
    tensors: Mapping[str, Tensor] | None = None,
    readout: Tensor | None = None,
    decision: Mapping[str, Any] | None = None,
    model_name: str | None = None,
    quantization: Quantization | None = None,
) -> None:
    """Write `source` with these changes to `out`, which appears whole or not at all.

    `tensors` is all of `Network.checkpoint_tensors()`; without it the source's weights are linked. `decision`
    replaces top-level fields of decision_config.json. The model is named after `out` unless `model_name` is given.
    With `quantization`, `tensors` is a package's, and is written in the types that it has rather than in BF16.
    """
    check_destination(source, out)
    manifest = Manifest.read(source)
    if manifest:
        manifest.check(source)  # a fresh manifest must not vouch for damaged files
    with _staged(out.resolve()) as folder:
        for name in (files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG, *_companions(source, manifest)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
        with files.json_file(source / files.DECISION_CONFIG) as original:
            fields = original | dict(decision or {})
        _write_json(folder / files.DECISION_CONFIG, fields)
        if quantization:
            with files.json_file(source / files.CONFIG) as model:
                _write_json(folder / files.CONFIG, model | {"quantization_config": quantization.to_json()})
        Config.read(folder)  # refuses values that would not load

        if readout is None:
            shutil.copyfile(source / files.READOUT, folder / files.READOUT)
        else:
            _save({"weight": readout}, torch.float32, folder / files.READOUT)
        known_digests = {}
        if tensors is None:
            _link_weights(source, folder)
            known_digests = {name: manifest.digests[name] for name in files.weight_files(source)} if manifest else {}
        else:
            _save_weights(tensors, None if quantization else torch.bfloat16, folder)
        description = _describe(folder, fields, known_digests) | (_lineage(source) if manifest else {})
        name = model_name or out.resolve().name
        _write_json(folder / files.MANIFEST, {"schema": SCHEMA, "model_name": name, "repo_id": None} | description)


def identity(shards: list[str], digests: Mapping[str, str], decision: Mapping[str, Any]) -> dict[str, Any]:
    """The manifest's `identity`: a digest of the weights, the tokenizer and the settings that shape an answer."""
    hashed = {name: digests[name] for name in sorted([*shards, *IDENTITY_FILES]) if name in digests}
    settings = {field: decision[field] for field in IDENTITY_FIELDS if field in decision}
    canonical = json.dumps({"files": hashed, "decision": settings}, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    return {"model_sha256": digest, "files_sha256": hashed, "decision": settings}


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder beside `out` that takes its name once everything in it is on disk."""
    folder = out.with_name(f".{out.name}.{secrets.token_hex(4)}.partial")
    folder.mkdir(parents=True)
    try:
        yield folder
        for name in _file_names(folder):
            with (folder / name).open("rb") as file:
                os.fsync(file.fileno())
        folder.rename(out)  # fails if `out` has gained files meanwhile
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _companions(source: Path, manifest: Manifest | None) -> list[str]:
    present = _file_names(source)
    listed = manifest.digests if manifest else [name for name in present if "/" not in name]
    wanted = {name for name in listed if _matches(name, COMPANIONS)}
    if missing := wanted.difference(present):
        warnings.warn(
            f"{source} lacks {', '.join(sorted(missing))}, so the result does too. onepass needs none of them, "
            "but other runtimes do, and the licence must go with any copy that you share.",
            stacklevel=3,
        )
    return sorted(wanted - missing)


def _link_weights(source: Path, folder: Path) -> None:
    if (source / files.WEIGHT_INDEX).exists():
        shutil.copyfile(source / files.WEIGHT_INDEX, folder / files.WEIGHT_INDEX)
    for name in files.weight_files(source):
        original = (source / name).resolve(strict=True)  # the Hub's cache holds symbolic links
        try:
            (folder / name).hardlink_to(original)  # outlives the source
        except OSError:  # another file system, or another user's file
            (folder / name).symlink_to(original)


def _save_weights(tensors: Mapping[str, Tensor], dtype: torch.dtype | None, folder: Path) -> None:
    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.numel() * (dtype or tensor.dtype).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for shard, names in split.filename_to_tensors.items():
        _save({name: tensors[name] for name in names}, dtype, folder / shard)
    if split.is_sharded:
        _write_json(folder / files.WEIGHT_INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def _save(tensors: Mapping[str, Tensor], dtype: torch.dtype | None, path: Path) -> None:
    # Copies, since safetensors refuses views that share a storage.
    copies = {name: torch.empty(x.shape, dtype=dtype or x.dtype).copy_(x.detach()) for name, x in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
    shutil.copymode(path.with_name(files.CONFIG), path)  # safetensors makes its files private, whatever the umask


def _describe(folder: Path, decision: Mapping[str, Any], known_digests: Mapping[str, str]) -> dict[str, Any]:
    names, shards = _file_names(folder), files.weight_files(folder)
    with ThreadPoolExecutor() as pool:
        hashed = pool.map(lambda name: known_digests.get(name) or sha256(folder / name), names)
        digests = dict(zip(names, hashed, strict=True))
    parameters = {"text": 0, "vision": 0, "readout": 0}
    for shard in (*shards, files.READOUT):
        with safe_open(folder / shard, "pt") as file:
            for name in file.offset_keys():
                sees, header = name.removeprefix(OPTIONAL_PREFIX).startswith("visual."), file.get_slice(name)
                part = "readout" if shard == files.READOUT else "vision" if sees else "text"
                if not name.endswith(NOT_PARAMETERS):
                    parameters[part] += math.prod(header.get_shape()) * PACKED_PARAMETERS.get(header.get_dtype(), 1)
    return {
        **{field: decision.get(field) for field in ("format_id", "prompt", "attention_mode")},
        "max_input_tokens": decision.get("max_length"),
        "identity": identity(shards, digests, decision),
        "parameters": parameters | {"loaded": sum(parameters.values())},
        "runtime": {"files_sha256": {name: digests[name] for name in names if _matches(name, RUNTIME_FILES)}},
        "built_utc": datetime.now(UTC).isoformat(timespec="seconds"),
        "files_sha256": digests,
        "files_bytes": {name: (folder / name).stat().st_size for name in names},
    }


def _lineage(source: Path) -> dict[str, Any]:
    """What stays true of the source's manifest, and which model that was."""
    with files.json_file(source / files.MANIFEST) as fields:
        origin = {"model_name": fields.get("model_name"), "repo_id": fields.get("repo_id")}
        origin["model_sha256"] = fields.get("identity", {}).get("model_sha256")
        kept = {field: fields[field] for field in ("licence", "base_model", "backbone") if field in fields}
    return kept | {"derived_from": origin}


def _file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, allow_nan=False) + "\n")
