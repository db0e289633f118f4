"""JSON Lines: an object on each line."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from onepass.batch.sources.source import Chunk, Row, Source, gather
from onepass.batch.sources.text import TextOptions, open_lines
from onepass.batch.values import encode
from onepass.data.requests import parse_object
from onepass.errors import OnepassError

ARROW_TYPES = {
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}  # any other column is text
EXACT_INTEGERS = 2**53  # what a float holds too


class JsonLines(Source):
    def __init__(self, path: Path, options: TextOptions) -> None:
        self.path, self._options, self.count = path, options, 0
        kinds: dict[str, set[type]] = defaultdict(set)
        fault = None
        for record in self._records():
            row = _row(*record)
            self.count, fault = self.count + 1, fault or row.fault
            for name, value in row.cells.items():
                kinds[name].add(str if type(value) is int and abs(value) > EXACT_INTEGERS else type(value))
        if fault and not kinds:
            raise OnepassError(f"{path} must have one JSON object on each line, and has none: {fault}")
        self.schema = pa.schema([
            (encode(name), ARROW_TYPES.get(frozenset(found - {type(None)}), pa.string()))
            for name, found in kinds.items()
        ])  # fmt: skip

    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        return gather(((record, len(record[1])) for record in self._records()), size, skip)

    def rows(self, chunk: Chunk) -> list[Row]:
        return [_row(*record) for record in chunk]

    def _records(self) -> Iterator[tuple[int, str]]:
        with open_lines(self.path, self._options) as lines:
            for number, line in enumerate(lines, self._options.skip_lines + 1):
                if text := line.strip():
                    yield number, text


def _row(number: int, text: str) -> Row:
    try:
        if not text.startswith("{"):
            raise OnepassError("not a JSON object")
        return Row(parse_object(encode(text)), json=text)
    except OnepassError as error:
        return Row({}, f"line {number}: {error}; it reads {text!r:.200}")
