"""One request on a connection: its headers, its body as it arrives, its id and the time of each stage."""

import asyncio
import itertools
import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope

from onepass.server.admission import Ticket
from onepass.server.faults import malformed, too_large

WATCH_AFTER_SECONDS = 0.05  # most requests end sooner, and never pay for a task that watches the connection
DISCARD_SECONDS = 10

_PROCESS, _numbers = secrets.token_hex(8), itertools.count(1)
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(content: object, status: int = 200) -> Response:
    return Response(_to_json(content), status, media_type="application/json")


class Exchange:
    __slots__ = ("_lap", "_receive", "_watch", "gone", "headers", "id", "received", "stages", "start")

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = f"req_{_PROCESS}{next(_numbers):016x}"
        self.start = self._lap = monotonic()
        self.stages: dict[str, float] = {}  # seconds
        self.received = self.gone = False  # the whole body; the client
        self._receive = receive
        self._watch: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def end_stage(self, name: str, when: float | None = None) -> None:
        when = when or monotonic()
        self.stages[name], self._lap = when - self._lap, when

    def server_timing(self, total: float) -> bytes:
        stages = "".join([f"{name};dur={seconds * 1e3:.3f}, " for name, seconds in self.stages.items()])
        return f"{stages}total;dur={total * 1e3:.3f}".encode()

    async def read(self, limit: int, ticket: Ticket) -> list[bytes]:
        """The body in pieces, since joining a large one is work for a thread."""
        if b"upgrade" in self.headers.get(b"connection", b"").lower() and b"upgrade" in self.headers:
            # httptools drops the body of such a request. Java's HttpClient sends one unless it is told not to.
            raise malformed("the server cannot upgrade a connection; set the client to HTTP/1.1", "upgrade_unsupported")
        chunks: list[bytes] = []
        size, stated = 0, int(self.headers.get(b"content-length", b"").lstrip(b"0 ") or 0)
        while max(size, stated) <= limit:
            if self.received:
                return chunks
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunks.append(message["body"])
            size += len(message["body"])
            ticket.hold("bytes", size)
            self.received = not message["more_body"]
        raise too_large(f"the body is larger than the limit of {limit:,} bytes", limit)

    async def discard_body(self) -> None:
        """Closing a socket with unread data resets it, and the client would never see why it was refused."""
        closes = b"close" in self.headers.get(b"connection", b"").lower()
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCARD_SECONDS):
                while closes and not self.received and b"expect" not in self.headers:
                    self.received = not (await self._receive()).get("more_body")

    def watch(self, on_disconnect: Callable[[], None]) -> None:
        """Call back if the client leaves, once the body is read and until `stop_watching`."""

        async def wait() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass
            self.gone = True
            on_disconnect()

        def begin() -> None:
            self._watch = asyncio.create_task(wait())

        self._watch = asyncio.get_running_loop().call_later(WATCH_AFTER_SECONDS, begin)

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None
