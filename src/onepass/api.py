"""A loaded model, and the ways to call it."""

import asyncio
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from inspect import signature
from typing import Any, Self

import torch

from onepass.answers import Response, respond
from onepass.answers.decisions import Confidence
from onepass.engine.runner import Engine, Logits
from onepass.errors import RequestError
from onepass.feeder import IMAGE_REQUESTS, Feeder
from onepass.media import ImageInput, VideoInput
from onepass.prompt.planner import Plan, Planner
from onepass.request import Request, parse_request
from onepass.scheduler import Scheduler

INLINE_CHARACTERS = 8192  # a text request up to this size is planned on the event loop: about a millisecond
PASSES_AHEAD = 3  # how much work `system_one_many` keeps queued
REQUEST_FIELDS = frozenset(signature(parse_request).parameters) - {"config"}


class Model:
    """Made by `onepass.load`. Any number of threads and tasks may call it at once, and their calls share passes."""

    def __init__(self, name: str, planner: Planner, scheduler: Scheduler, confidence: Confidence) -> None:
        self.name, self.planner, self.scheduler = name, planner, scheduler
        self.config = scheduler.engine.network.config
        self.self_check: dict[str, float] = {}  # the tuned path's gaps from the plain one; empty on the plain path
        self._confidence: Confidence = confidence
        self._feeder = Feeder(scheduler)
        self.close = weakref.finalize(self, scheduler.close)  # fails the calls in progress and stops the worker

    def system_one(
        self,
        *,
        state: Any,
        questions: Mapping[str, Any],
        images: Sequence[ImageInput] | None = None,
        videos: Sequence[VideoInput] | None = None,
        assets: Mapping[str, ImageInput] | None = None,
        long_context: bool = False,
        permutation_average: bool = False,
    ) -> Response:
        """Answer `questions` about `state` and the media, as `{"model", "answers", "usage"}`.

        A bad question gets an error in place of its answer. A fault of the whole request raises `RequestError`.
        """
        request = parse_request(
            self.config, state=state, questions=questions, images=images, videos=videos, assets=assets,
            long_context=long_context, permutation_average=permutation_average,
        )  # fmt: skip
        plan = self.planner.plan(request)
        return self.respond(plan, self._feeder.run(plan))

    __call__ = system_one

    async def asystem_one(self, **request: Any) -> Response:
        """`system_one` without blocking the event loop. Cancelling it drops the work that has not started."""
        plan = await self.aplan(request)
        return self.respond(plan, await self.arun(plan))

    def system_one_many(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Response]:
        """Answer dicts of `system_one`'s arguments, in order, reading only a few passes ahead.

        A fault of a whole request is raised in its turn, after the responses before it.
        """
        pending: deque[tuple[Plan, Future[Logits], int]] = deque()
        budget = room = PASSES_AHEAD * self.scheduler.pass_tokens
        fault: Exception | None = None
        numbered = enumerate(requests)
        try:
            while True:
                try:
                    index, request = next(numbered)
                    plan = self._plan_numbered(index, request)
                    # A request with media also holds its files, however few tokens it has.
                    weight = min(
                        max(plan.input_tokens, budget // IMAGE_REQUESTS * plan.request.has_media, 1), budget // 2
                    )
                    pending.append((plan, self.submit(plan), weight))
                    room -= weight
                except Exception as error:
                    fault = error
                while pending and (fault or room <= 0 or pending[0][1].done()):
                    plan, future, weight = pending[0]
                    yield self.respond(plan, future.result())
                    room += pending.popleft()[2]
                if isinstance(fault, StopIteration):
                    return
                if fault:
                    raise fault
        finally:
            for _, future, _ in pending:
                future.cancel()

    # The steps of a call, for a caller that looks at the plan, its errors or its token count, before running it.

    def plan(self, request: Mapping[str, Any]) -> Plan:
        """Validate and tokenize a dict of `system_one`'s arguments. Media are opened but not decoded."""
        return self.planner.plan(self._parse(request))

    async def aplan(self, request: Mapping[str, Any]) -> Plan:
        parsed = self._parse(request)
        if parsed.has_media or parsed.characters > INLINE_CHARACTERS:
            return await asyncio.to_thread(self.planner.plan, parsed)
        return self.planner.plan(parsed)

    def submit(self, plan: Plan) -> Future[Logits]:
        return self._feeder.submit(plan)

    async def arun(self, plan: Plan) -> Logits:
        return await self._feeder.arun(plan)

    def respond(self, plan: Plan, logits: Logits) -> Response:
        return respond(plan, logits, self.config.decision, self._confidence, self.name)

    @property
    def engine(self) -> Engine:
        return self.scheduler.engine

    @property
    def device(self) -> torch.device:
        return self.engine.device

    @property
    def dtype(self) -> torch.dtype:
        return self.engine.network.dtype

    @property
    def tuned(self) -> bool:
        """Whether it runs on fused kernels and CUDA graphs."""
        return self.engine.graphs is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<onepass.Model {self.name} on {self.device}, {self.dtype}, {'tuned' if self.tuned else 'plain'} path>"

    def _parse(self, request: object) -> Request:
        if not isinstance(request, Mapping):
            raise RequestError(
                f"a request must be an object with `state` and `questions`, not {type(request).__name__}"
            )
        if unknown := request.keys() - REQUEST_FIELDS:
            known = ", ".join(sorted(REQUEST_FIELDS))
            raise RequestError(f"a request has no field {min(map(repr, unknown))}; its fields are {known}")
        if missing := {"state", "questions"} - request.keys():
            raise RequestError(f"the request lacks `{min(missing)}`")
        return parse_request(self.config, **request)

    def _plan_numbered(self, index: int, request: Mapping[str, Any]) -> Plan:
        try:
            return self.plan(request)
        except RequestError as error:
            raise RequestError(f"requests[{index}]: {error}", error.reason) from error
