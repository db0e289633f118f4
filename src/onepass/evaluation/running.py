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

    @classmethod
    def check(cls, path: Path, labelled_only: bool = True) -> "DataFile":
        if path.exists() and not path.is_file():
            raise OnepassError(f"{path} must be a regular file, since it is read more than once")
        if count := sum(1 for _ in cls(path, labelled_only, 0)):
            return cls(path, labelled_only, count)
        raise OnepassError(f"{path} has no rows{' with gold answers in `expected`' if labelled_only else ''}")

    def __iter__(self) -> Iterator[Row]:
        return (row for row in read_rows(self.path) if row.targets or not self.labelled_only)

    def with_progress(self, title: str) -> Iterable[Row]:
        return tqdm(self, title, self.count, unit=" requests", leave=False, disable=None)  # on a terminal only


def run_rows(model: "Model", rows: Iterable[Row]) -> Iterator[tuple[Row, "Outcome"]]:
    """Each row with its plan and raw logits, or with its fault."""
    behind, ahead = tee(rows)
    return ((row, outcome) for outcome, row in zip(model.run_many(row.request for row in ahead), behind, strict=True))
