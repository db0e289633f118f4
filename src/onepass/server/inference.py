"""A POST from its first byte to its answers. Whatever ends it early also drops its work."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect
from starlette.responses import Response

from onepass.errors import EngineError, RequestError
from onepass.server import faults
from onepass.server.admission import Admission, Ticket
from onepass.server.dialects import Call, Dialect, Json
from onepass.server.exchange import Exchange, json_response
from onepass.server.faults import Fault
from onepass.server.intake import Intake
from onepass.server.service import Service

if TYPE_CHECKING:
    from onepass.api import Model
    from onepass.prompt.planner import Plan

INLINE_PROMPTS = 32  # the answers to more are worded on a thread

Job = Callable[["Model", Call, list["Plan"], Exchange, Ticket], Awaitable[Response]]


class Inference:
    def __init__(self, service: Service, admission: Admission) -> None:
        self._service, self._admission, self._limits = service, admission, service.settings.limits
        self._intake = Intake(service)

    async def handle(self, dialect: Dialect, job: Job, exchange: Exchange) -> Response:
        model, seconds = self._service.ready_model(), self._limits.request_seconds
        try:
            with Ticket(self._admission) as ticket:
                async with asyncio.timeout(seconds) as timeout:

                    def hasten(when: float) -> None:
                        if not timeout.expired():
                            timeout.reschedule(when)

                    chunks = await exchange.read(self._limits.max_request_bytes, ticket)
                    exchange.watch(lambda: hasten(0))
                    call, size = await self._intake.read(exchange, chunks, dialect, ticket)
                    exchange.end_stage("parse")
                    if call.deadline_seconds and call.deadline_seconds < seconds and not exchange.gone:
                        seconds = call.deadline_seconds
                        hasten(asyncio.get_running_loop().time() + seconds - exchange.stages["parse"])
                    plans = await self._intake.plan(model, call, size)
                    exchange.end_stage("tokenize")
                    return await job(model, call, plans, exchange, ticket)
        except TimeoutError:
            if exchange.gone:
                raise ClientDisconnect from None
            if not exchange.received:
                raise Fault(408, "request_timeout", f"the body did not arrive within {seconds:g} s") from None
            raise Fault(504, "deadline_exceeded", f"there was no answer within {seconds:g} s") from None
        except EngineError as error:
            if self._service.failure:
                raise Fault(503, "not_ready", str(error)) from None
            raise
        finally:
            exchange.stop_watching()


async def answer(model: "Model", call: Call, plans: list["Plan"], exchange: Exchange, ticket: Ticket) -> Response:
    ticket.hold("tokens", sum([plan.input_tokens for plan in plans]))
    # The others of a batch are queued first, so that they share the first one's passes.
    futures = [model.submit(plan) for plan in plans[1:]]
    logits = []
    try:
        for location, future in zip(call.requests, [None, *futures], strict=True):
            try:
                logits.append(await (asyncio.wrap_future(future) if future else model.arun(plans[0])))
            except RequestError as error:
                raise faults.located(error, location) from None
    finally:
        for future in futures:
            future.cancel()
    trees = [tree for plan in plans for tree in plan.trees]
    exchange.end_stage("queue", min([tree.started for tree in trees if tree.started]))
    exchange.end_stage("forward")

    def word() -> Response:
        responses = list(map(model.respond, plans, logits))
        if not call.errors_in_place:
            _check_answers(call, responses)
        content = call.reply(responses)
        exchange.end_stage("post")
        if call.return_meta:
            content["meta"] = _meta(model, exchange)
        response = json_response(content)
        exchange.end_stage("serialize")
        return response

    return word() if sum(map(len, logits)) <= INLINE_PROMPTS else await asyncio.to_thread(word)


async def count(model: "Model", call: Call, plans: list["Plan"], exchange: Exchange, ticket: Ticket) -> Response:
    return json_response({"model": model.name, "input_tokens": sum([plan.input_tokens for plan in plans])})


def _check_answers(call: Call, responses: list[Json]) -> None:
    """Bad questions were refused before the pass. This finds those to which the model gave no finite answer."""
    for location, response in zip(call.requests, responses, strict=True):
        for name, given in response["answers"].items():
            if "error" in given:
                fault = faults.of_question(name, given["error"], "model_output", given["message"])
                raise faults.located(fault, location)


def _meta(model: "Model", exchange: Exchange) -> Json:
    return {
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "queue_ms": exchange.stages["queue"] * 1e3,
        "compute_ms": exchange.stages["forward"] * 1e3,
    }
