"""What every kind of input offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from onepass.batch.values import as_text
from onepass.checkpoint.manifest import sha256

CHUNK_BYTES = 1 << 20  # so that long rows do not fill the memory

Chunk = Any  # rows as they come off the disk: cheap to read and to pickle, and understood only by their source


class Row(NamedTuple):
    cells: dict[str, Any]
    fault: str | None = None  # why it cannot be asked about
    json: str | None = None  # the object as the input spells it


class Source(ABC):
    """It holds no open file, so it can be sent to another process."""

    path: Path
    schema: pa.Schema
    count: int

    @abstractmethod
    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        """The rows after the first `skip`, at most `size` at a time."""

    @abstractmethod
    def rows(self, chunk: Chunk) -> list[Row]: ...

    def arrays(self, chunk: Chunk, rows: list[Row]) -> list[pa.Array]:
        """The chunk's columns, with the types of `schema`."""
        return [to_array([row.cells.get(field.name) for row in rows], field.type) for field in self.schema]

    def digest(self) -> str:
        return sha256(self.path)


def to_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(map(as_text, values) if kind == pa.string() else values, kind)


def gather(sized: Iterable[tuple[Any, int]], size: int, skip: int) -> Iterator[Chunk]:
    """Chunks from records, each given with its length."""
    chunk, total = [], 0
    for record, length in islice(sized, skip, None):
        chunk.append(record)
        total += length
        if len(chunk) == size or total >= CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
