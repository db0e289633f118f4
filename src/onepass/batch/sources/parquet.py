"""Parquet. A chunk is an Arrow batch, which reaches a Parquet output untouched."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onepass.batch.sources.source import CHUNK_BYTES, Chunk, Row, Source
from onepass.errors import OnepassError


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
    return [Row(dict(zip(names, cells, strict=True))) for cells in zip(*map(_values, batch.columns), strict=True)]


def _values(column: pa.Array) -> list[Any]:
    """Python's times have no nanoseconds, so Arrow words them."""
    return list((column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist())
