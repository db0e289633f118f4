"""From the bytes of a body to its JSON and its file parts: content encodings and multipart."""

import logging
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from onepass.server.documents import parse_document
from onepass.server.faults import Fault, malformed, too_large

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"gzip": partial(zlib.decompressobj, zlib.MAX_WBITS | 16),
    b"zstd": zstd.ZstdDecompressor,
}
# `curl -d` labels its body as a form, and `fetch` as plain text.
JSON_TYPES = (b"application/json", b"", b"application/x-www-form-urlencoded", b"text/plain")
SLICE_BYTES = 256 << 10  # the multipart parser holds the GIL for one slice at a time

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # its warnings quote the body


@dataclass(slots=True)
class Body:
    document: dict[str, Any]
    parts: dict[str, bytes]


def decompress(data: bytes, headers: Mapping[bytes, bytes], limit: int) -> bytes | None:
    """None if the result would be longer than `limit`."""
    encoding = headers.get(b"content-encoding", b"").lower()
    if encoding in (b"", b"identity"):
        return data
    if encoding not in DECOMPRESSORS:
        message = f"Content-Encoding must be gzip or zstd, not {encoding.decode('latin-1')!r:.80}"
        raise Fault(415, "unsupported_media_type", message, reason="encoding_unsupported")
    decompressor = DECOMPRESSORS[encoding]()
    try:
        content = decompressor.decompress(data, limit + 1)
    except (zlib.error, zstd.ZstdError) as error:
        raise malformed(f"the body is not valid {encoding.decode()}: {error}", "encoding_malformed") from None
    if len(content) > limit:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise malformed(f"the body must be exactly one whole {encoding.decode()} stream", "encoding_malformed")
    return content


def parse_body(data: bytes, headers: Mapping[bytes, bytes], max_files: int) -> Body:
    kind, options = parse_options_header(headers.get(b"content-type"))
    if kind in JSON_TYPES or kind.endswith(b"+json"):
        return Body(parse_document(data), {})
    if kind != b"multipart/form-data":
        message = f"Content-Type must be application/json or multipart/form-data, not {kind.decode('latin-1')!r:.80}"
        raise Fault(415, "unsupported_media_type", message)
    try:
        parts = _Form(max_files).read(data, options.get(b"boundary"))
    except FormParserError as error:
        raise malformed(f"the multipart body cannot be read: {error}", "multipart_malformed") from None
    return Body(parse_document(parts.pop("request")), parts)


class _Form:
    def __init__(self, max_files: int) -> None:
        self._max_files = max_files
        self._parts: dict[str, bytes] = {}
        self._header, self._value, self._name = b"", b"", ""
        self._pieces: list[bytes] = []
        self._ended = False

    def read(self, data: bytes, boundary: bytes | None) -> dict[str, bytes]:
        if not boundary:
            raise FormParserError("Content-Type gives no boundary")
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_header,
                "on_header_value": self._add_value,
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._pieces.append(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )
        for start in range(0, len(data), SLICE_BYTES):
            parser.write(data[start : start + SLICE_BYTES])
        if not self._ended:
            raise FormParserError("it ends before its closing boundary")
        if "request" not in self._parts:
            raise FormParserError("it has no part named `request`, for the JSON")
        return self._parts

    def _add_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _add_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = parse_options_header(self._value)[1].get(b"name", b"").decode(errors="replace")
        self._header = self._value = b""

    def _end_part(self) -> None:
        if not self._name or self._name in self._parts:
            raise FormParserError(f"each part needs a name of its own, not {self._name!r:.80}")
        if len(self._parts) > self._max_files:
            raise too_large(f"the body has more than the limit of {self._max_files:,} files", self._max_files)
        self._parts[self._name] = b"".join(self._pieces)
        self._name, self._pieces = "", []

    def _end(self) -> None:
        self._ended = True
