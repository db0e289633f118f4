"""A folder of images and clips, as a table with the one column `file`."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from onepass.batch.sources.source import Chunk, Row, Source, gather

COLUMN = "file"
IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
VIDEO_SUFFIXES = {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".webm", ".wmv"}


class Folder(Source):
    def __init__(self, path: Path) -> None:
        self.path, self.schema = path, pa.schema([(COLUMN, pa.string())])
        self.count = sum(1 for _ in self._media())

    def chunks(self, size: int, skip: int) -> Iterator[Chunk]:
        return gather(((name, 0) for name in self._media()), size, skip)

    def rows(self, chunk: Chunk) -> list[Row]:
        return [Row({COLUMN: name}) for name in chunk]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in self._media():
            status = (self.path / name).stat() if (self.path / name).exists() else (self.path / name).lstat()
            digest.update(ascii((name, status.st_size, status.st_mtime_ns)).encode())
        return digest.hexdigest()

    def left_out(self) -> list[str]:
        return [name for name in _walk(self.path) if not _is_medium(name)]

    def _media(self) -> Iterator[str]:
        return filter(_is_medium, _walk(self.path))


def is_video(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def _is_medium(name: str) -> bool:
    return is_video(name) or os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def _walk(folder: Path, lead: str = "") -> Iterator[str]:
    """In order of name, without hidden files. A link to a folder is not followed, since it may lead in a circle."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry), f"{lead}{entry.name}/")
        else:
            yield lead + entry.name
