"""The ASGI application: its routes, and what every response gets. One table and no middleware, for speed."""

import logging
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from time import monotonic

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from onepass.server import openapi, reports
from onepass.server.access import Access
from onepass.server.admission import Admission
from onepass.server.dialects import decisions, system_one
from onepass.server.exchange import Exchange, json_response
from onepass.server.faults import Fault
from onepass.server.inference import Inference, answer, count
from onepass.server.metrics import Metrics
from onepass.server.service import Service, log

CLIENT_LEFT = 499  # nginx's status, for the metrics and the log
FILE_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
FILE_TYPES |= {"json": "application/json", "png": "image/png", "webm": "video/webm"}  # the examples
FILE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

access_log = logging.getLogger("onepass.access")


@dataclass(frozen=True, slots=True)
class Route:
    methods: tuple[str, ...]
    handle: Callable[[Exchange], Awaitable[Response]]
    public: bool = False


def _get(make: Callable[[], Response], public: bool = False) -> Route:
    async def handle(_: Exchange) -> Response:
        return make()

    return Route(("GET", "HEAD"), handle, public)


def _playground() -> dict[str, Route]:
    """Its files are read once, so no request names a path on disk."""
    routes = {}
    for file in (files("onepass.server") / "playground").iterdir():
        if kind := FILE_TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/playground/{file.name}"
            routes[path] = _get(partial(Response, file.read_bytes(), 200, FILE_HEADERS, kind), public=True)
    return routes


class App:
    def __init__(self, service: Service) -> None:
        admission = Admission(service.settings.limits)
        self._access, self._metrics = Access(service.settings), Metrics(service, admission)
        post = Inference(service, admission).handle
        self._routes = {
            "/v1/systemone": Route(("POST",), partial(post, system_one.single, answer)),
            "/v1/systemone/batch": Route(("POST",), partial(post, system_one.batch, answer)),
            "/v1/systemone/count_tokens": Route(("POST",), partial(post, system_one.single, count)),
            "/v1/decisions": Route(("POST",), partial(post, decisions.by_shape, answer)),
            "/v1/models": _get(partial(reports.models, service)),
            "/metrics": _get(lambda: Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)),
            "/health": _get(partial(reports.health, service), public=True),
            "/health/live": _get(partial(reports.liveness, service), public=True),
            "/openapi.json": _get(partial(json_response, openapi.document()), public=True),
            **_playground(),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, route = Exchange(scope, receive), self._routes.get(scope["path"])
        try:
            if route is None:
                raise Fault(404, "not_found", "there is no such route; /openapi.json lists them")
            if scope["method"] not in route.methods:
                raise Fault(405, "method_not_allowed", f"this route takes {route.methods[0]}")
            if not route.public:
                self._access.check(exchange.headers)
            response = await route.handle(exchange)
        except Fault as fault:
            response = _refusal(fault, route)
            await exchange.discard_body()
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except Exception as error:
            _log_without_messages(error, exchange)
            response = _refusal(Fault(500, "internal_error", f"the server failed; its log has {exchange.id}"), route)

        seconds, request_id = monotonic() - exchange.start, exchange.id.encode()
        response.raw_headers += (
            (b"x-typesafe-request-id", request_id),
            (b"x-request-id", request_id),
            (b"server-timing", exchange.server_timing(seconds)),
        )
        endpoint = scope["path"] if route else "other"  # an unknown path is the caller's text
        self._metrics.record(endpoint, response.status_code, seconds, exchange.stages.get("queue"))
        access_log.info("%s %s %d %.1f ms", exchange.id, endpoint, response.status_code, seconds * 1e3)
        await response(scope, receive, send)


def _refusal(fault: Fault, route: Route | None) -> Response:
    response = json_response(fault.body(), fault.status)
    if fault.status in (429, 503):
        response.headers["retry-after"] = "1"
    elif fault.status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif fault.status == 405 and route:
        response.headers["allow"] = ", ".join(route.methods)
    elif fault.facts.get("reason") == "upgrade_unsupported":  # its body must not be read as the next request
        response.headers["connection"] = "close"
    return response


def _log_without_messages(error: BaseException, exchange: Exchange) -> None:
    """An exception's message may quote the request, so only its type and its frames are logged."""
    error = error.__cause__ or error
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s failed with %s at:\n%s", exchange.id, type(error).__name__, frames)
