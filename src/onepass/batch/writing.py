"""A run from start to end: resume, append the pieces as they come, and publish the file."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from onepass.batch.journal import open_journal
from onepass.batch.task import Piece, Task
from onepass.checkpoint import files
from onepass.checkpoint.manifest import sha256
from onepass.errors import OnepassError

Start = Callable[[int], AbstractContextManager[Iterator[Piece]]]  # takes the number of rows to skip


@dataclass(frozen=True)
class Summary:
    rows: int
    failed: int
    first_error: str | None
    resumed_rows: int  # answered by an earlier run
    seconds: float  # from the first row to the finished file


def write_answers(task: Task, out: Path, run: dict[str, Any], start: Start) -> Summary:
    """`run` holds all that decides the output, apart from the input."""
    source, digest = task.source, task.source.digest()
    with open_journal(out, run | {"input": digest}, task.format) as journal:
        resumed = journal.progress.rows
        with start(resumed) if resumed < source.count else nullcontext(iter(())) as pieces:
            began = time.perf_counter()
            if not journal.progress.finished:
                journal.append(_with_bar(pieces, resumed, source.count))
            if source.digest() != digest or journal.progress.rows != source.count:
                journal.disown("input")
                raise OnepassError(f"{source.path} changed while it was being answered, so {out} was not written")
            journal.publish()
            seconds = time.perf_counter() - began
        return Summary(source.count, journal.progress.failed, journal.progress.first_error, resumed, seconds)


def checkpoint_digest(folder: Path) -> str:
    """A manifest already holds the hashes of the weights, which can be tens of gigabytes."""
    weights = [files.MANIFEST] if (folder / files.MANIFEST).exists() else files.weight_files(folder)
    return hashlib.sha256(
        "".join(sha256(folder / name) for name in [*files.ALWAYS_READ, *weights]).encode()
    ).hexdigest()


def _with_bar(pieces: Iterator[Piece], done: int, total: int) -> Iterator[Piece]:
    with tqdm(total=total, initial=done, unit=" rows", leave=False, disable=None) as bar:  # on a terminal only
        for piece in pieces:
            yield piece
            bar.update(piece.rows)
