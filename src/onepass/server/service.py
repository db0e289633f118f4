"""The model's life in the server: loading, warming up, ready, and dead or draining."""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING, Any

from onepass.errors import EngineError, RequestError
from onepass.server.faults import Fault
from onepass.server.settings import Settings

if TYPE_CHECKING:
    from onepass.api import Model

ALIASES = ("jev-latest", "default")  # what the System One SDK and the Decision Index kit send

log = logging.getLogger("onepass.server")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model: Model | None = None
        self.names: list[str] = []
        self.phase = "loading"  # then warming, ready and draining
        self.started = date.today()

    def start(self, load: Callable[[], "Model"]) -> None:
        self.model = model = load()
        self.names = list(dict.fromkeys([model.name, *self.settings.aliases, *ALIASES]))
        self.phase = "warming"
        _warm_up(model)
        self.phase = "ready"

    @property
    def failure(self) -> EngineError | None:
        return self.model.scheduler.failure if self.model else None

    @property
    def status(self) -> str:
        return "failed" if self.failure else self.phase

    def ready_model(self) -> "Model":
        if self.model is None or self.status != "ready":
            raise Fault(503, "not_ready", str(self.failure or f"the server is {self.phase}"))
        return self.model

    def check_name(self, name: str | None) -> None:
        if name is not None and name not in self.names:
            message = f"the model {name!r:.80} is not served here; ask for one of {', '.join(self.names)}"
            raise Fault(404, "model_not_found", message, ("model",))

    def check_progress(self) -> None:
        """The watchdog. A pass cannot be stopped, but those who wait for it can be told."""
        if self.model and self.model.scheduler.stalled_seconds > (limit := self.settings.limits.stall_seconds):
            self.abort(f"the engine stalled: it made no progress in {limit:g} s")

    def abort(self, reason: str) -> None:
        if self.model:
            self.model.scheduler.abort(reason)


def _warm_up(model: "Model") -> None:
    """Answer through every stage and thread that a request uses, so that the first caller pays for no start-up."""
    import numpy as np

    def check(**media: Any) -> None:
        plan = model.plan({"state": "Starting.", "questions": {"ready": {"type": "noul"}}, **media})
        [answer] = model.respond(plan, model.submit(plan).result())["answers"].values()
        if answer.get("error") == "invalid_model_output":  # other errors come from a low --max-length
            raise EngineError(f"the model failed its self-check: {answer['message']}")

    check()
    picture = np.zeros((256, 256, 3), np.uint8)
    with suppress(RequestError):  # the model has no vision tower, or the limits keep media out
        check(images=[picture])
        check(videos=[np.stack([picture] * 4)])
