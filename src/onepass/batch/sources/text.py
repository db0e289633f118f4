"""Opening a text file."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from onepass.errors import OnepassError


@dataclass(frozen=True)
class TextOptions:
    encoding: str = "utf-8"
    skip_lines: int = 0
    delimiter: str | None = None
    quotes: bool = True


@contextmanager
def open_lines(path: Path, options: TextOptions) -> Iterator[Iterator[str]]:
    """The lines after the skipped ones, with their endings as they are."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=options.encoding, newline="") as file:
            lines = islice(file, options.skip_lines, None)
            yield chain([next(lines, "").removeprefix("\ufeff")], lines)
    except UnicodeError as error:
        raise OnepassError(
            f"{path} is not {options.encoding} text ({getattr(error, 'reason', error)}). "
            "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise OnepassError(f"{path} is not a whole gzip file: {error}") from None
