"""What is done to a chunk of rows, in whichever process does it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from onepass.batch.asking import Asking, Request
from onepass.batch.columns import Outcome, error_of
from onepass.batch.formats import Format
from onepass.batch.sources import Chunk, Row, Source
from onepass.errors import RequestError

if TYPE_CHECKING:
    from onepass.api import Model

MEDIA_CHUNK_ROWS = 8

Given = TypeVar("Given")
Made = TypeVar("Made")
Answer = Callable[[list[Request | RequestError]], list[Outcome]]


class Piece(NamedTuple):
    """A chunk, answered."""

    content: bytes
    rows: int
    failed: int
    first_error: tuple[int, str] | None  # with its row's index


@dataclass(frozen=True)
class Task:
    source: Source
    asking: Asking
    format: Format

    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        return self.source.chunks(MEDIA_CHUNK_ROWS if self.asking.has_media else size, skip)

    def piece(self, chunk: Chunk, answer: Answer) -> Piece:
        rows = self.source.rows(chunk)
        outcomes = answer(requests_of(rows, self.asking))
        errors = [(index, error) for index, error in enumerate(map(error_of, outcomes)) if error]
        return Piece(self.format.write(chunk, rows, outcomes), len(rows), len(errors), min(errors, default=None))


def requests_of(rows: list[Row], asking: Asking) -> list[Request | RequestError]:
    return each(asking.request, [RequestError(row.fault) if row.fault else row.cells for row in rows])


def answer_with(model: "Model", requests: list[Request | RequestError]) -> list[Outcome]:
    started = each(lambda plan: (plan, model.submit(plan)), each(model.plan, requests))
    return each(lambda run: model.respond(run[0], run[1].result()), started)


def each(step: Callable[[Given], Made], items: Sequence[Given | RequestError]) -> list[Made | RequestError]:
    """A row's fault takes its place, in this step and the later ones."""
    results: list[Made | RequestError] = []
    for item in items:
        try:
            results.append(item if isinstance(item, RequestError) else step(item))
        except RequestError as error:
            results.append(error.with_traceback(None))
    return results
