"""A loaded model, and the ways to call it."""

import asyncio
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, Self, cast

import torch

from onepass.answers import Response, respond
from onepass.answers.decisions import Confidence
from onepass.engine.runner import Engine, Logits
from onepass.errors import RequestError
from onepass.feeder import IMAGE_REQUESTS, Feeder
from onepass.media import ImageInput, VideoInput
from onepass.prompt.planner import Plan, Planner
from onepass.request import REQUEST_FIELDS, Request, parse_request
from onepass.scheduler import Scheduler

INLINE_CHARACTERS = 8192  # a text request up to this size is planned on the event loop: about a millisecond
PASSES_AHEAD = 3  # how much work `system_one_many` keeps queued
QUICK_READ_SECONDS = 0.001

Outcome = tuple[Plan, Logits] | RequestError


class Model:
    """Made by `onepass.load`. Any number of threads and tasks may call it at once, and their calls share passes."""

    def __init__(self, name: str, planner: Planner, scheduler: Scheduler, confidence: Confidence) -> None:
        self.name, self.planner, self.scheduler = name, planner, scheduler
        self.config = scheduler.engine.network.config
        self.self_check: dict[str, float] = {}  # the tuned path's gaps from the plain one; empty on the plain path
        self._confidence: Confidence = confidence
        self._feeder = Feeder(scheduler)
        self.close = weakref.finalize(self, scheduler.close)  # fails the calls in progress and frees the memory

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
        with closing(self.run_many(requests)) as outcomes:
            for index, outcome in enumerate(outcomes):
                if isinstance(outcome, RequestError):
                    raise RequestError(f"requests[{index}]: {outcome}", outcome.reason) from outcome
                yield self.respond(*outcome)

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

    def run_many(self, requests: Iterable[Mapping[str, Any]]) -> Generator[Outcome]:
        """Each request's plan and logits, or its fault, in order. What `requests` raises comes in its turn too."""
        pending: deque[tuple[Plan | None, Future[Logits], int]] = deque()
        budget = room = PASSES_AHEAD * self.scheduler.pass_tokens
        remaining, end = iter(requests), None
        # While reading is quick, one request comes in for each that goes out. Bursts of either would set off Python's
        # garbage collector, whose sweeps of all that PyTorch has imported then take a third of the time.
        is_quick = owes_read = False
        try:
            while pending or not end:
                if pending and (end or room <= 0 or (not owes_read and pending[0][1].done())):
                    plan, future, _ = pending[0]
                    fault = future.exception()
                    yield fault if isinstance(fault, RequestError) else (cast(Plan, plan), future.result())
                    room, owes_read = room + pending.popleft()[2], is_quick
                    continue
                try:
                    start = time.monotonic()
                    pending.append(self._start(next(remaining), budget))
                    is_quick, owes_read = time.monotonic() - start < QUICK_READ_SECONDS, False
                    room -= pending[-1][2]
                except Exception as error:
                    end = error
            if not isinstance(end, StopIteration):
                raise end
        finally:
            for _, future, _ in pending:
                future.cancel()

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
        return self.engine.dtype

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

    def _start(self, request: Mapping[str, Any], budget: int) -> tuple[Plan | None, Future[Logits], int]:
        """A request of `run_many`, and how much of the budget it takes. Media hold memory, whatever their tokens."""
        least = budget // IMAGE_REQUESTS
        try:
            plan = self.plan(request)
        except RequestError as error:
            refused: Future[Logits] = Future()
            refused.set_exception(error)
            return None, refused, least
        weight = max(plan.input_tokens, least if plan.request.has_media else 1)
        return plan, self.submit(plan), min(weight, budget // 2)
