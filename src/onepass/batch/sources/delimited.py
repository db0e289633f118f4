"""CSV and TSV. Every cell stays text.

Python's reader is used, not Arrow's, which lets an unclosed quote swallow the rows after it without an error.
"""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path
from statistics import mode

import pyarrow as pa

from onepass.batch.sources.source import Chunk, Row, Source, gather
from onepass.batch.sources.text import TextOptions, open_lines
from onepass.errors import OnepassError

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
LONGEST_CELL = 2**31 - 1  # the reader's default is 128 KiB
TITLE_ADVICE = "If a title stands above the header, pass --skip-lines with the number of lines before the header"

Record = tuple[int, list[str]]  # the line that it starts on, and its cells


class Delimited(Source):
    def __init__(self, path: Path, options: TextOptions) -> None:
        self.path, self._options, self._spaced = path, options, False
        self._delimiter = options.delimiter or max(
            sorted(DELIMITERS, key=lambda delimiter: (delimiter == "\t") != (".tsv" in path.name.lower())),
            key=self._fit,
        )
        _, header = next(self._records(self._delimiter), (0, []))
        self._spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as `a, b, c`
        self._names = self._header(list(islice(self._records(self._delimiter), SAMPLE_ROWS)))
        self.schema = pa.schema([(name, pa.string()) for name in self._names])
        self.count = sum(1 for _ in self._records(self._delimiter)) - 1

    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        records = self._records(self._delimiter)
        return gather(((record, sum(map(len, record[1]))) for record in records), size, skip + 1)

    def rows(self, chunk: Chunk) -> list[Row]:
        return [self._row(*record) for record in chunk]

    def _row(self, line: int, cells: list[str]) -> Row:
        width, fault = len(self._names), None
        if len(cells) < width or _filled(cells) > width:
            surplus = f"; the rest are {cells[width:]}" if cells[width:] else ""
            fault = f"line {line} has {len(cells)} cells where the header has {width}{surplus}"
        return Row(dict(zip_longest(self._names, cells[:width])), fault)

    def _records(self, delimiter: str, strict: bool = True) -> Iterator[Record]:
        """Without the blank rows."""
        csv.field_size_limit(LONGEST_CELL)
        with open_lines(self.path, self._options) as lines:
            quote = '"' if self._options.quotes else None
            reader = csv.reader(
                lines, delimiter=delimiter, quotechar=quote, skipinitialspace=self._spaced, strict=strict
            )
            line = first = self._options.skip_lines + 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = first + reader.line_num
            except csv.Error as error:
                raise OnepassError(
                    f"{self.path}, line {line}: a quoted cell is not closed properly ({error}), so the rows after it "
                    "cannot be told apart. Mend it, or pass --no-quotes if quotes are plain text in this file"
                ) from None

    def _fit(self, delimiter: str) -> int:
        """How many of the first rows it cuts into one number of columns. Text has commas too, but unevenly."""
        widths = [len(cells) for _, cells in islice(self._records(delimiter, strict=False), SAMPLE_ROWS)]
        cut = [width for width in widths if width > 1]
        header_is_cut = bool(widths) and widths[0] > 1
        return cut.count(mode(cut)) if header_is_cut or len(cut) > len(widths) / 2 else 0

    def _header(self, sample: list[Record]) -> list[str]:
        if not sample:
            raise OnepassError(f"{self.path} has no header and no rows")
        line, header = sample[0]
        names, place = header[: _filled(header)], f"{self.path}, line {line}"
        if any("\0" in name for name in names):
            raise OnepassError(f"{place}: the header has NUL bytes. If the file is UTF-16, pass --encoding utf-16-le")
        if sum(_filled(cells) > len(names) for _, cells in sample) > max(1, (len(sample) - 1) / 2):
            raise OnepassError(
                f"{place}: the header {names!r:.200} has fewer names than most rows have cells. {TITLE_ADVICE}. "
                f"If the delimiter is not {self._delimiter!r}, pass --delimiter"
            )
        if not all(map(str.strip, names[1:])):  # the first is often an index, which pandas and R leave unnamed
            raise OnepassError(f"{place}: a column of {names!r:.200} has no name. Name or remove it. {TITLE_ADVICE}")
        [(name, uses)] = Counter(names).most_common(1)
        if uses > 1:
            raise OnepassError(f"{place}: {uses} columns are named {name!r:.80}. Rename them")
        return names


def _filled(cells: list[str]) -> int:
    """The width without the empty cells that a spreadsheet pads a row with."""
    width = len(cells)
    while not cells[width - 1].strip():
        width -= 1
    return width
