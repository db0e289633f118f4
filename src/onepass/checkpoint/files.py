"""The names of a checkpoint's files, and reading them with errors that name the file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onepass.errors import CheckpointError

CONFIG = "config.json"
DECISION_CONFIG = "decision_config.json"
MANIFEST = "MODEL_MANIFEST.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
READOUT = "readout.safetensors"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
ALWAYS_READ = (CONFIG, DECISION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, READOUT)

REMEDY = "Restore the file, or delete the checkpoint and download it again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while interpreting `path` into an error that names it."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. {REMEDY}")
    try:
        yield
    except (CheckpointError, RuntimeError):  # a RuntimeError is the device's fault, not the file's
        raise
    except KeyError as error:
        raise CheckpointError(f"{path} lacks the field {error}. {REMEDY}") from error
    except Exception as error:  # tokenizers raises a bare Exception
        raise CheckpointError(f"{path} cannot be read: {error}. {REMEDY}") from error


@contextmanager
def json_file(path: Path) -> Iterator[Any]:
    with reading(path):
        yield json.loads(path.read_bytes())


def weight_files(folder: Path) -> list[str]:
    """The backbone's shards. A `*.safetensors` glob would also catch the readout."""
    if not (folder / WEIGHT_INDEX).exists():
        return [WEIGHTS]
    with json_file(folder / WEIGHT_INDEX) as index:
        names = sorted(set(index["weight_map"].values()))
        if any(Path(name).name != name for name in names):
            raise ValueError("it names a shard outside its folder")
        return names
