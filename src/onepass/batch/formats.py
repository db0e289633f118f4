"""The kinds of output. Each turns a chunk into bytes that can be appended, so one journal serves them all."""

import csv
import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onepass.batch.columns import AnswerColumns, Outcome
from onepass.batch.sources import Chunk, Row, Source
from onepass.batch.values import as_text, encode, jsonable, to_json
from onepass.errors import OnepassError
from onepass.request.questions import Question

ROW_GROUP_BYTES = 16 << 20
# These tell their readers the input's types. Spark's would hide the columns that it does not list.
KEPT_METADATA = (b"pandas", b"huggingface", b"geo")
FORMULA_START = re.compile(r"[\t\r\n]|\s*[-=+@\uff0b\uff0d\uff1d\uff20]")  # the full-width signs count in East Asia
NUMBER = re.compile(r"[-+]?[0-9.,]+([eE][-+]?[0-9]+)?")


class Format(ABC):
    def __init__(self, source: Source, added: AnswerColumns) -> None:
        added.check(source.schema.names)
        self._source, self._added = source, added

    def header(self) -> bytes:
        return b""

    @abstractmethod
    def write(self, chunk: Chunk, rows: list[Row], outcomes: list[Outcome]) -> bytes: ...

    def finish(self, appended: Path) -> Path:
        """The finished file, beside the one that holds the header and every chunk."""
        return appended


class JsonLines(Format):
    def write(self, chunk: Chunk, rows: list[Row], outcomes: list[Outcome]) -> bytes:
        names, lines = self._added.schema.names, []
        for row, outcome in zip(rows, outcomes, strict=True):
            # Joined as text, so that the input's numbers keep every digit.
            kept = (row.json or to_json(jsonable(row.cells)))[:-1] + ", " if row.cells else "{"
            lines.append(f"{kept}{to_json(dict(zip(names, self._added.values(outcome), strict=True)))[1:]}\n")
        return encode("".join(lines))


class Csv(Format):
    def header(self) -> bytes:
        return _csv([self._source.schema.names + self._added.schema.names])

    def write(self, chunk: Chunk, rows: list[Row], outcomes: list[Outcome]) -> bytes:
        names = self._source.schema.names
        return _csv(
            [*map(row.cells.get, names), *self._added.values(outcome)]
            for row, outcome in zip(rows, outcomes, strict=True)
        )


class Parquet(Format):
    """A Parquet file cannot be appended to, so the chunks wait in Arrow's own format, a stream each."""

    @property
    def _schema(self) -> pa.Schema:
        kept = {key: value for key, value in (self._source.schema.metadata or {}).items() if key in KEPT_METADATA}
        return pa.schema([*self._source.schema, *self._added.schema], kept)

    def write(self, chunk: Chunk, rows: list[Row], outcomes: list[Outcome]) -> bytes:
        schema, sink = self._schema, io.BytesIO()
        with pa.ipc.new_stream(sink, schema) as stream:
            stream.write(pa.record_batch(self._source.arrays(chunk, rows) + self._added.arrays(outcomes), schema))
        return sink.getvalue()

    def finish(self, appended: Path) -> Path:
        finished, size = appended.with_suffix(".parquet"), appended.stat().st_size
        with appended.open("rb") as file, pq.ParquetWriter(finished, self._schema) as writer:
            while (start := file.tell()) < size:
                group = []
                while file.tell() < min(size, start + ROW_GROUP_BYTES):
                    group.append(pa.ipc.open_stream(file).read_all())
                writer.write_table(pa.concat_tables(group))
        return finished


def choose_format(path: Path, source: Source, questions: Mapping[str, Question] | None, prefix: str) -> Format:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson":
            return JsonLines(source, AnswerColumns(None, prefix))
        case ".csv":
            return Csv(source, AnswerColumns(questions, prefix))
        case ".parquet":
            return Parquet(source, AnswerColumns(questions, prefix))
    raise OnepassError(f"--out takes a file name that ends in .jsonl, .csv or .parquet, not {path}")


def _csv(rows: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    # All text is quoted, or a spreadsheet that splits at semicolons would find new cells inside it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return encode(text.getvalue())


def _inert(value: Any) -> Any:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    if type(value) is int or (type(value) is float and not math.isnan(value)):
        return value
    text = as_text(value) or ""
    return f"'{text}" if FORMULA_START.match(text) and not NUMBER.fullmatch(text) else text
