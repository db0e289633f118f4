"""Running a data file through a model: batched, in order, and past the requests that fail."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from onepass.data import Row, read_rows
from onepass.errors import OnepassError, RequestError

if TYPE_CHECKING:  # so that a data file is checked without waiting for PyTorch
    from onepass.api import Model
    from onepass.engine.runner import Logits
    from onepass.prompt.planner import Plan

    Result = tuple[Plan, Logits] | RequestError

PASSES_AHEAD = 3
MEDIA_ROWS_AHEAD = 16  # each holds its files until its turn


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


def run_rows(model: "Model", rows: Iterable[Row]) -> Iterator[tuple[Row, "Result"]]:
    """Unlike `Model.system_one_many`, this gives raw logits, and gives a request's fault in its place."""
    pending: deque[tuple[Row, tuple[Plan, Future[Logits]] | RequestError, int]] = deque()
    budget = room = PASSES_AHEAD * model.scheduler.pass_tokens

    def oldest() -> tuple[Row, "Result"]:
        nonlocal room
        row, started, weight = pending.popleft()
        room += weight
        try:
            return row, started if isinstance(started, RequestError) else (started[0], started[1].result())
        except RequestError as error:  # as a rule, a medium that could not be decoded
            return row, error

    for row in rows:
        least = budget // MEDIA_ROWS_AHEAD
        try:
            plan = model.plan(row.request)
            weight = max(plan.input_tokens, least if plan.request.has_media else 1)
            pending.append((row, (plan, model.submit(plan)), min(weight, budget // 2)))
        except RequestError as error:
            pending.append((row, error, least))
        room -= pending[-1][2]
        while room <= 0:
            yield oldest()
    while pending:
        yield oldest()
