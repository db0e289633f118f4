"""Who may call: anyone with the key or, where there is none, anyone but a web page of another origin."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from onepass.server.faults import Fault
from onepass.server.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key_digest = _digest(settings.api_key.encode()) if settings.api_key else None
        self._any_host = settings.allow_unauthenticated

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if self._key_digest:
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer":
                raise Fault(401, "authentication_error", "send the API key as `Authorization: Bearer KEY`")
            if not hmac.compare_digest(_digest(key.strip()), self._key_digest):
                raise Fault(401, "authentication_error", "the API key is wrong")
            return
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2] != host:
            raise Fault(403, "permission_error", "a page of another origin cannot use a server that has no API key")
        # A page can point its own domain at 127.0.0.1, and is then of the same origin. Only the name gives it away.
        if not self._any_host and not _names_loopback(host):
            raise Fault(
                403, "permission_error",
                "a server without an API key answers only to localhost and loopback addresses; "
                "start it with --api-key or --allow-unauthenticated",
            )  # fmt: skip


def _digest(key: bytes) -> bytes:
    """Of one length, so that a comparison's time does not depend on the key's."""
    return hashlib.sha256(key).digest()


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    try:
        name = urlsplit(f"//{host.decode()}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
