"""Running a data file through a model: batched, in order, and past the requests that fail."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from onepass.data import Row, read_rows
from onepass.errors import OnepassError

if TYPE_CHECKING:  # so that a data file is checked without waiting for PyTorch
    from onepass.api import Model, Outcome


@dataclass(frozen=True)
class DataFile:
    """A file whose every row has been checked. Rows are read again for each use, so none stays in memory."""

    path: Path
    labelled_only: bool
    count: int
    stamp: tuple[int, int] | None

    @classmethod
    def check(cls, path: Path, labelled_only: bool = True) -> "DataFile":
        stamp = _stamp(path)
        if count := sum(1 for _ in cls(path, labelled_only, 0, stamp)):
            return cls(path, labelled_only, count, stamp)
        raise OnepassError(f"{path} has no rows{' with gold answers in `expected`' if labelled_only else ''}")

    def __iter__(self) -> Iterator[Row]:
        for row in read_rows(self.path):
            self._require_unchanged()
            if row.targets or not self.labelled_only:
                yield row
        self._require_unchanged()

    def with_progress(self, title: str) -> Iterable[Row]:
        return tqdm(self, title, self.count, unit=" requests", leave=False, disable=None)  # on a terminal only

    def _require_unchanged(self) -> None:
        """Answers are paired with rows, and with another model's answers, by their place in the file."""
        if _stamp(self.path) != self.stamp:
            raise OnepassError(f"{self.path} changed while it was in use. Run the command again.")


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:  # `read_rows` says why
        return None
    return status.st_size, status.st_mtime_ns


def run_rows(model: "Model", rows: Iterable[Row]) -> Iterator[tuple[Row, "Outcome"]]:
    """Each row with its plan and raw logits, or with its fault."""
    behind, ahead = tee(rows)
    return ((row, outcome) for outcome, row in zip(model.run_many(row.request for row in ahead), behind, strict=True))
