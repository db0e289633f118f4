"""Parquet. A chunk is an Arrow batch, which reaches a Parquet output untouched."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onepass.batch.sources.source import CHUNK_BYTES, Chunk, Row, Source
from onepass.errors import OnepassError

UNREADABLE = (ValueError, OverflowError)  # such as text that is not UTF-8, or a date past the year 9999


class Parquet(Source):
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.schema, self.count = file.schema_arrow, file.metadata.num_rows
            total = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        self._most_rows = max(1, CHUNK_BYTES * self.count // max(total, 1))
        if len(set(self.schema.names)) < len(self.schema):
            raise OnepassError(f"{path} has two columns of one name. Rename them")

    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        with self._open() as file:
            for batch in file.iter_batches(min(size, self._most_rows), use_threads=False):
                if skip < len(batch):
                    yield batch.slice(skip)
                skip = max(0, skip - len(batch))

    def rows(self, chunk: Chunk) -> list[Row]:
        return arrow_rows(chunk)

    def arrays(self, chunk: Chunk, rows: list[Row]) -> list[pa.Array]:
        return list(chunk.columns)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:  # the buffer keeps a large row group from being read whole
            with pq.ParquetFile(self.path, buffer_size=CHUNK_BYTES, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise OnepassError(f"{self.path} cannot be read as Parquet: {error}") from None


def arrow_rows(batch: pa.RecordBatch | pa.Table) -> list[Row]:
    names = batch.schema.names
    try:
        return [Row(dict(zip(names, cells, strict=True))) for cells in zip(*map(_values, batch.columns), strict=True)]
    except UNREADABLE:
        return [_row_with_faults(batch.slice(index, 1)) for index in range(len(batch))]


def _row_with_faults(single: pa.RecordBatch | pa.Table) -> Row:
    cells, fault = dict.fromkeys(single.schema.names), None
    for name, column in zip(cells, single.columns, strict=True):
        try:
            [cells[name]] = _values(column)
        except UNREADABLE as error:
            fault = f"the cell in {name!r} cannot be read: {error}"
    return Row(cells, fault)


def _values(column: pa.Array) -> list[Any]:
    """Arrow words times, since Python's have no nanoseconds, and singles, whose 0.1 would be 0.10000000149011612."""
    if pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())
    return list((column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist())
