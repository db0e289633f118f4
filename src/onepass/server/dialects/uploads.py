"""A request's media as `bytes`. The Python API would take a string for a path or a URL, so none may reach it."""

import re

import pybase64

from onepass.server.dialects import expect, required
from onepass.server.faults import Location, invalid, malformed, spell

_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,", re.IGNORECASE)


class Uploads:
    """Reads media from the JSON, or from the multipart parts that it names."""

    def __init__(self, parts: dict[str, bytes]) -> None:
        self._unused = parts

    def medium(self, medium: object, kind: str, location: Location) -> bytes:
        """A data URL, or an object with `part` or `data_base64`."""
        if isinstance(medium, str | memoryview):
            return read_data_url(medium, kind, location)
        fields = expect(medium, location, str, dict)
        if fields.get("type", kind) != kind:
            raise invalid((*location, "type"), f"must be {kind!r}")
        if fields.get("part") is None:
            return _decode(required(fields, "data_base64", location, str).encode(errors="replace"), kind, location)
        if (name := required(fields, "part", location, str)) not in self._unused:
            message = f"{spell(location)} names the part {name!r:.80}, which is missing or belongs to another medium"
            raise malformed(message, "multipart_malformed", location)
        return self._unused.pop(name)

    def check_all_used(self) -> None:
        if self._unused:
            raise malformed(f"no medium names the part {min(self._unused)!r:.80}", "multipart_malformed")


def read_data_url(url: str | memoryview, kind: str, location: Location) -> bytes:
    view = memoryview(url.encode(errors="replace")) if isinstance(url, str) else url
    if not (header := _DATA_URL.match(view)):
        message = f"{spell(location)} must be a base64 data URL; the server reads no path and fetches no URL"
        raise malformed(message, f"{kind}_format", location)
    return _decode(view[header.end() :], kind, location)


def _decode(encoded: bytes | memoryview, kind: str, location: Location) -> bytes:
    """Unlike the standard library's decoder, this one releases the GIL."""
    try:
        try:
            return pybase64.b64decode(encoded, validate=True)
        except ValueError:  # the `base64` command wraps its lines
            return pybase64.b64decode(bytes(encoded).replace(b"\n", b"").replace(b"\r", b""), validate=True)
    except ValueError:
        raise malformed(f"{spell(location)} is not valid base64", f"{kind}_malformed", location) from None
