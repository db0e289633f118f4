"""`onepass serve` on Ray Serve. Each replica runs the whole app, with its key and its limits."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from ray import serve
from starlette.routing import Router
from starlette.types import ASGIApp

from onepass.errors import EngineError, OnepassError
from onepass.ray.cluster import Replicas, keep_replica_on_loopback, last_line
from onepass.server import process
from onepass.server.app import App
from onepass.server.service import Service, log
from onepass.server.settings import Settings

if TYPE_CHECKING:
    from onepass.api import Model

NAME = "onepass"
HEALTH_SECONDS = 2
SPARE_REQUESTS = 64  # past a replica's limit, so that its 429 and its health are still heard


class Replica:
    def __init__(self, load: Callable[[], "Model"], settings: Settings) -> None:
        keep_replica_on_loopback()
        self._service = Service(settings)
        self._service.start(load)
        process.favour_latency()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return Router(default=App(self._service))  # which answers the lifespan events that Ray sends

    def check_health(self) -> None:
        """Ray replaces a replica whose engine is dead or stalled."""
        self._service.check_progress()
        if self._service.failure:
            raise self._service.failure


def serve_on_ray(
    load: Callable[[], "Model"], settings: Settings, url: str, replicas: Replicas, access_log: bool
) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if (status := serve.status()).proxies or status.applications:
        raise OnepassError(
            "Ray Serve is already running on this cluster, with an address and applications of its own. "
            "Stop it with `serve shutdown`, or use another cluster"
        )
    limits, logs = settings.limits, {"enable_access_log": access_log}
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=replicas.count,
        ray_actor_options={"num_cpus": replicas.cpus, "num_gpus": replicas.gpus},
        max_ongoing_requests=limits.max_queued_requests + SPARE_REQUESTS,
        max_queued_requests=limits.max_queued_requests,
        health_check_period_s=HEALTH_SECONDS,
        graceful_shutdown_timeout_s=limits.drain_seconds,
        max_constructor_retry_count=1,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            http = {"host": settings.host, "port": settings.port, "keep_alive_timeout_s": process.KEEP_ALIVE_SECONDS}
            serve.start(http_options=http, logging_config=logs)
            log.info("listening on %s; loading the model", url)
            serve.run(deployment.bind(load, settings), name=NAME, logging_config=logs)
            log.info("ready: %d replicas; the playground is at %s", replicas.count, url)
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(process.WATCH_SECONDS)
            serve.delete(NAME)  # lets the requests in progress finish, before their proxy stops
    except RuntimeError as error:
        causes = [part.message for app in serve.status().applications.values() for part in app.deployments.values()]
        raise EngineError(f"the replicas did not start: {last_line(causes[0] if causes else error)}") from error
    finally:
        if not replicas.local:
            serve.shutdown()
