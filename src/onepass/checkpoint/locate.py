"""From a folder, a Hub name or `sample` to a folder on disk."""

import os
import re
import warnings
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from onepass.checkpoint import files, sample
from onepass.errors import CheckpointError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    folder = Path(name).expanduser()
    if name == sample.NAME:  # only as a string: a path is always the user's own folder
        if (folder / files.DECISION_CONFIG).exists():
            warnings.warn(f"`{name}` is the bundled model. For the folder of that name, give ./{name}", stacklevel=3)
        folder = sample.FOLDER
    if folder.is_dir():
        if revision is not None:
            raise CheckpointError(f"{name} is a folder, so it has no revision {revision!r}. Leave `revision` out.")
        return _require_decision_model(folder, name)
    if not isinstance(name, str) or not HUB_NAME.fullmatch(name):
        raise CheckpointError(f"{name} is neither a folder nor a Hub name such as vllm-sr/d3-edge.")
    # The descriptions come first, so that a mistaken name costs kilobytes and the index can name the shards.
    folder = _download(name, revision, [files.DECISION_CONFIG, files.WEIGHT_INDEX, files.MANIFEST])
    _require_decision_model(folder, name)
    commit = folder.name  # the branch may move between the two downloads
    missing = [file for file in (*files.ALWAYS_READ, *files.weight_files(folder)) if not (folder / file).exists()]
    return _download(name, commit, missing) if missing else folder


def _require_decision_model(folder: Path, name: object) -> Path:
    if not (folder / files.DECISION_CONFIG).exists():
        raise CheckpointError(f"{name} has no {files.DECISION_CONFIG}, so it is not a Decision 3.0 checkpoint.")
    return folder


def _download(name: str, revision: str | None, wanted: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, library_name="onepass"))
    except RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision!r} on the Hugging Face Hub.") from error
    except (GatedRepoError, RepositoryNotFoundError) as error:
        raise CheckpointError(
            f"{name} is not a folder, and the Hugging Face Hub has no such model that you may read. "
            "Check the name, or sign in with `hf auth login`."
        ) from error
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise CheckpointError(
            f"{name} is not a folder, is not fully cached, and could not be downloaded from the Hugging Face Hub. "
            f"Check the name, the connection and HF_HUB_OFFLINE, or give a folder. The Hub client said: {error}"
        ) from error
