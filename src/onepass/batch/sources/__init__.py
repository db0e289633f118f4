"""The kinds of input. Opening one reads it through, so that a damaged file is refused before the model loads."""

from pathlib import Path

from onepass.batch.sources.delimited import Delimited
from onepass.batch.sources.folder import Folder
from onepass.batch.sources.json_lines import JsonLines
from onepass.batch.sources.parquet import Parquet
from onepass.batch.sources.source import Chunk, Row, Source
from onepass.batch.sources.text import TextOptions
from onepass.errors import OnepassError

__all__ = ["Chunk", "Folder", "JsonLines", "Row", "Source", "TextOptions", "open_source"]


def open_source(path: Path, options: TextOptions) -> Source:
    if path.is_dir():
        return Folder(path)
    if not path.is_file():
        cause = "must be a regular file, since it is read more than once" if path.exists() else "does not exist"
        raise OnepassError(f"{path} {cause}")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return Delimited(path, options)
    if suffix in (".jsonl", ".ndjson"):
        return JsonLines(path, options)
    if suffix == ".parquet":
        return Parquet(path)
    raise OnepassError(f"{path} must be a folder, or a file whose name ends in .jsonl, .csv, .tsv or .parquet")
