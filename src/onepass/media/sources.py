"""The encoded bytes of a medium, from a path, a URL, a data URL or memory."""

import base64
import hashlib
import io
import os
import stat
import time
from dataclasses import dataclass
from typing import BinaryIO
from urllib.parse import unquote_to_bytes

import httpx

from onepass.media.limits import Gate

Encoded = str | os.PathLike[str] | bytes | bytearray | memoryview
ENCODED_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)
DOWNLOAD_SECONDS = 30.0


@dataclass(frozen=True)
class MemorySource:
    content: bytes

    @property
    def byte_count(self) -> int:
        return len(self.content)

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)  # shares the bytes

    def digest(self) -> bytes:
        return hashlib.sha256(self.content).digest()


class FileSource:
    """A file that stays on disk, since a clip may be larger than memory."""

    def __init__(self, path: str, gate: Gate) -> None:
        self._path = os.path.abspath(path)
        self._gate = gate
        shown = repr(path) if len(path) <= 256 else "the path given"
        try:
            status = os.stat(path)
        except OSError as error:
            raise gate.fault("malformed", f"cannot be read from {shown}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise gate.fault("malformed", f"cannot be read from {shown}: not a regular file")
        self.byte_count = status.st_size
        self._version = _version(status)

    def open(self) -> BinaryIO:
        # New pixels under the old digest would poison the caches.
        if _version(os.stat(self._path)) != self._version:
            raise self._gate.fault("malformed", "changed while it was being read")
        return open(self._path, "rb")

    def digest(self) -> bytes:
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]


Source = MemorySource | FileSource


def open_source(medium: Encoded, gate: Gate) -> Source:
    """Only a string can be a URL, and bytes are always content."""
    scheme = medium.lstrip()[:8].lower() if isinstance(medium, str) else ""
    source: Source
    if isinstance(medium, bytes | bytearray | memoryview):
        source = MemorySource(bytes(medium))
    elif scheme.startswith("data:"):
        source = MemorySource(_unpack_data_url(str(medium), gate))
    elif scheme.startswith(("http://", "https://")):
        source = MemorySource(_download(str(medium).strip(), gate))
    else:
        source = FileSource(os.fspath(medium), gate)
    gate.check_bytes(source.byte_count)
    if not source.byte_count:
        raise gate.fault("malformed", "is empty")
    return source


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _unpack_data_url(url: str, gate: Gate) -> bytes:
    header, _, payload = url.partition(",")
    try:
        content = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            return base64.b64decode(content.translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        raise gate.fault("malformed", "is a data URL whose content is not valid base64") from None
    return content


def _download(url: str, gate: Gate) -> bytes:
    """Messages leave the URL out: it may hold a signature or a password."""
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    content = io.BytesIO()
    try:
        with httpx.stream(
            "GET", url, headers={"accept-encoding": "identity"}, follow_redirects=True, timeout=DOWNLOAD_SECONDS
        ) as response:
            if not response.is_success:
                raise gate.fault("malformed", f"cannot be downloaded: HTTP status {response.status_code}")
            gate.check_bytes(int(response.headers.get("content-length", 0)))
            for chunk in response.iter_bytes():
                gate.check_bytes(content.tell() + len(chunk))
                content.write(chunk)
                if time.monotonic() > deadline:  # httpx times each read, not the whole
                    raise httpx.ReadTimeout(f"timed out after {DOWNLOAD_SECONDS:g} s")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise gate.fault("malformed", f"cannot be downloaded: {error}") from error
    return content.getvalue()
