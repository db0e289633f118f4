"""Running the server. HTTP has a thread; the main one loads the model, watches the engine and takes the signals."""

import gc
import ipaddress
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import uvicorn

from onepass.errors import EngineError, OnepassError
from onepass.server.app import App
from onepass.server.protocol import Protocol
from onepass.server.service import Service, log
from onepass.server.settings import Settings

if TYPE_CHECKING:
    from onepass.api import Model

KEEP_ALIVE_SECONDS = 75  # longer than the System One SDK (30 s) and common proxies (60 s) keep a connection idle
WATCH_SECONDS = 0.25
FAREWELL_SECONDS = 2.0  # for the refusals that end a drain
# With Python's 5 ms, a thread that plans a large request would hold up each step of the event loop and of the engine.
SWITCH_SECONDS = 0.0005
YOUNG_OBJECTS = 20_000  # between collections; with Python's 700, the requests in flight are walked again and again


def serve(load: Callable[[], "Model"], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. What `load` raises ends the server, and is raised from here."""
    listener, service = listen(settings), Service(settings)
    config = uvicorn.Config(
        App(service), http=Protocol, ws="none", lifespan="off", log_config=None, access_log=False,
        proxy_headers=False, server_header=False, timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )  # fmt: skip
    server = uvicorn.Server(config)
    http = threading.Thread(target=server.run, args=([listener],), name="onepass-http", daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    url = url_of(listener)
    http.start()
    try:
        with suppress(KeyboardInterrupt):
            log.info("listening on %s; loading the model", url)
            service.start(load)
            favour_latency()
            log.info("ready: %s; the playground is at %s", service.model, url)
            _watch(service, http)
    finally:
        service.phase, server.should_exit = "draining", True
        http.join(settings.limits.drain_seconds)
        service.abort("the server is shutting down")
        http.join(FAREWELL_SECONDS)


def favour_latency() -> None:
    """Tune the interpreter, once the model is loaded."""
    gc.freeze()  # a full collection would otherwise walk all of PyTorch's objects, while every request waits
    gc.set_threshold(YOUNG_OBJECTS)
    sys.setswitchinterval(SWITCH_SECONDS)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_key or settings.allow_unauthenticated):
            raise OnepassError(
                f"other machines could reach {settings.host}. Set --api-key or ONEPASS_API_KEY, "
                "or pass --allow-unauthenticated to serve them without a key"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OnepassError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None


def _watch(service: Service, http: threading.Thread) -> None:
    reported = False
    while http.is_alive():
        time.sleep(WATCH_SECONDS)
        service.check_progress()
        if service.failure and not reported:
            log.error("%s. Every request gets 503 until the server is restarted", service.failure)
            reported = True
    raise EngineError("the HTTP server stopped")
