"""The output while it is being written: a folder beside it, from which a killed run goes on.

`rows` only grows, and `progress.json` says how much of it is safely on disk. A run that resumes cuts off the rest.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from onepass.batch.formats import Format
from onepass.batch.task import Piece
from onepass.errors import OnepassError

VERSION = 1  # of progress.json, and of the bytes in `rows`
SAVE_SECONDS = 1.0
LOCK, ROWS, PROGRESS, DRAFT = "lock", "rows", "progress.json", "progress.draft"
OWN_FILES = {LOCK, ROWS, PROGRESS, DRAFT, f"{ROWS}.parquet"}


@dataclass(frozen=True)
class Progress:
    run: dict[str, Any]  # all that decides the output
    rows: int = 0
    failed: int = 0
    first_error: str | None = None
    size: int = 0  # of the file of rows
    finished: str | None = None  # the file that is ready to become the output


class Journal:
    def __init__(self, out: Path, folder: Path, progress: Progress, format: Format) -> None:
        self.progress, self._out, self._folder, self._format = progress, out, folder, format

    def append(self, pieces: Iterator[Piece]) -> None:
        with (self._folder / ROWS).open("ab") as file:

            def save() -> None:
                file.flush()
                os.fsync(file.fileno())
                self._save()

            file.truncate(self.progress.size)
            if not self.progress.size:
                self.progress = replace(self.progress, size=file.write(self._format.header()))
            saved = 0.0
            try:
                for piece in pieces:
                    file.write(piece.content)
                    self.progress = _advance(self.progress, piece)  # in one step, which Ctrl-C cannot split
                    if time.monotonic() - saved >= SAVE_SECONDS:
                        save()
                        saved = time.monotonic()
            finally:
                save()

    def disown(self, name: str) -> None:
        """This part of the run changed under it. The rows may mix both states, so undoing that must not resume them."""
        self.progress = replace(self.progress, run=self.progress.run | {name: None})
        self._save()

    def publish(self) -> None:
        if not self.progress.finished:
            finished = self._format.finish(self._folder / ROWS)
            with finished.open("ab") as file:
                os.fsync(file.fileno())
            self.progress = replace(self.progress, finished=finished.name)
            self._save()
        if not self.published:
            _require_free(self._out)
            (self._folder / str(self.progress.finished)).rename(self._out)

    @property
    def published(self) -> bool:
        return bool(self.progress.finished) and not (self._folder / str(self.progress.finished)).exists()

    def _save(self) -> None:
        with (self._folder / DRAFT).open("w") as file:
            json.dump({"version": VERSION, **asdict(self.progress)}, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        (self._folder / DRAFT).replace(self._folder / PROGRESS)


@contextmanager
def open_journal(out: Path, run: dict[str, Any], format: Format) -> Iterator[Journal]:
    folder = out.with_name(f"{out.name}.partial")
    if not out.parent.is_dir():
        raise OnepassError(f"--out cannot write {out}: there is no folder {out.parent}")
    if folder.exists() and not _is_journal(folder):
        raise OnepassError(f"{folder} is in the way, and is no unfinished run. Move it, or choose another --out")
    folder.mkdir(exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise OnepassError(f"another run is writing {out}") from None
    with lock:
        journal = Journal(out, folder, _resume(folder, json.loads(json.dumps(run))), format)
        try:
            if not journal.published:
                _require_free(out)
            elif not out.exists():
                raise OnepassError(f"the finished file has gone from {folder}. Run the command again to start over")
            yield journal
        finally:
            if journal.published or not journal.progress.rows:
                shutil.rmtree(folder, ignore_errors=True)


def _is_journal(folder: Path) -> bool:
    """A run takes the lock before it writes anything else, so a file of rows alone is someone else's."""
    if not folder.is_dir():
        return False
    names = set(os.listdir(folder))
    return not names or (names <= OWN_FILES and bool(names & {LOCK, PROGRESS}))


def _resume(folder: Path, run: dict[str, Any]) -> Progress:
    if not (folder / PROGRESS).exists():
        return Progress(run)
    advice = f"Remove {folder} to start again, or choose another --out"
    try:
        fields = json.loads((folder / PROGRESS).read_bytes())
        if (version := fields.pop("version")) != VERSION:
            raise ValueError(f"it has version {version}, and this onepass reads version {VERSION}")
        progress = Progress(**fields)
        changed = [name for name in run if run[name] != progress.run.get(name)]
        if not progress.finished and (folder / ROWS).stat().st_size < progress.size:
            raise ValueError("some of its rows are missing")
    except (ValueError, LookupError, TypeError, AttributeError, FileNotFoundError) as error:
        raise OnepassError(f"the unfinished run in {folder} cannot be resumed: {error}. {advice}") from None
    if changed:
        raise OnepassError(f"the {' and '.join(changed)} changed since the unfinished run began. {advice}")
    return progress


def _advance(progress: Progress, piece: Piece) -> Progress:
    error = progress.first_error
    if piece.first_error and not error:
        error = f"row {progress.rows + piece.first_error[0] + 1}: {piece.first_error[1]}"
    rows, failed, size = progress.rows + piece.rows, progress.failed + piece.failed, progress.size + len(piece.content)
    return Progress(progress.run, rows, failed, error, size)


def _require_free(out: Path) -> None:
    if os.path.lexists(out):
        raise OnepassError(f"{out} already exists, and is never overwritten. Remove it, or choose another --out")
