"""From a body to plans that are within the limits. Large bodies go to threads, so short text never waits for them."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from onepass.errors import RequestError
from onepass.request.questions import Decision, Location
from onepass.request.text import split_images
from onepass.server import faults
from onepass.server.admission import Ticket
from onepass.server.bodies import decompress, parse_body
from onepass.server.dialects import Call, Dialect
from onepass.server.exchange import Exchange
from onepass.server.service import Service
from onepass.server.settings import MIB

if TYPE_CHECKING:
    from onepass.api import Model
    from onepass.prompt.planner import Plan

INLINE_BYTES = 16 << 10  # a body up to this size is read on the event loop
BULKY_BYTES = 2 * MIB  # one above this size, as a rule a clip, has threads of its own
THREADS = 4  # of each kind

Result = TypeVar("Result")


class Intake:
    def __init__(self, service: Service) -> None:
        self._service, self._limits = service, service.settings.limits
        self._medium = ThreadPoolExecutor(THREADS, "onepass-bodies")
        self._bulky = ThreadPoolExecutor(THREADS, "onepass-bulky-bodies")

    async def read(self, exchange: Exchange, chunks: list[bytes], dialect: Dialect, ticket: Ticket) -> tuple[Call, int]:
        """The call, and the size of its body after decompression. Empties `chunks`."""
        headers, limit, size = exchange.headers, self._limits.max_request_bytes, sum(map(len, chunks))
        data = decompress(b"".join(chunks), headers, min(INLINE_BYTES, limit)) if size <= INLINE_BYTES else None
        if data is None:
            data = await self._in_thread(size, lambda: decompress(b"".join(chunks), headers, limit))
        if data is None:
            raise faults.too_large(f"the body decompresses to more than the limit of {limit:,} bytes", limit)
        chunks.clear()
        ticket.hold("bytes", size := len(data))

        def translate() -> Call:
            return dialect(parse_body(data, headers, self._limits.max_media))

        call = translate() if size <= INLINE_BYTES else await self._in_thread(size, translate)
        self._service.check_name(call.model)
        self._check_counts(call)
        if headers.get(b"typesafe-danger-zone-long-context", b"").lower() == b"true":
            for request in call.requests.values():
                request.setdefault("long_context", True)
        return call, size

    async def plan(self, model: "Model", call: Call, size: int) -> list["Plan"]:
        plans, tokens, limit = [], 0, self._limits.max_request_tokens
        inline = size <= INLINE_BYTES and len(call.requests) == 1
        for location, request in call.requests.items():
            try:
                plan = await (model.aplan(request) if inline else self._in_thread(size, model.plan, request))
                _check_plan(plan, request["questions"], call.errors_in_place)
            except (RequestError, faults.Fault) as error:
                raise faults.located(error, location) from None
            plans.append(plan)
            if (tokens := tokens + plan.input_tokens) > limit:
                message = (
                    f"too many tokens: the prompts hold {tokens} or more, "
                    f"and the maximum context length of a whole request is {limit}"
                )
                raise faults.malformed(message, "request_tokens")
        return plans

    def _in_thread(self, size: int, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        pool = self._bulky if size > BULKY_BYTES else self._medium
        return asyncio.get_running_loop().run_in_executor(pool, work, *arguments)

    def _check_counts(self, call: Call) -> None:
        questions = media = 0
        for request in call.requests.values():
            questions += len(request["questions"])
            media += len(request.get("images", ())) + len(request.get("videos", ())) + len(request.get("assets", ()))
        if questions > (limit := self._limits.max_questions):
            raise faults.too_large(f"the request has {questions:,} questions; the limit is {limit:,}", limit)
        if media > (limit := self._limits.max_media):
            raise faults.too_large(f"the request has {media:,} images and videos; the limit is {limit:,}", limit)


def _check_plan(plan: "Plan", sent: dict[str, object], errors_in_place: bool) -> None:
    if (errors := plan.errors) and (not errors_in_place or len(errors) == len(plan.questions)):
        name, error = next(iter(errors.items()))
        raise faults.of_question(name, error.error, error.reason, str(error))
    if plan.request.assets and (
        unused := plan.request.assets.keys() - _used_assets(plan, [sent[name] for name in errors])
    ):
        # The model would answer without having seen the image.
        message = f"the asset {min(unused)!r:.80} occurs nowhere in the state, instructions or criteria"
        raise faults.malformed(message, "asset_unreferenced", ("assets", min(unused)))


def _used_assets(plan: "Plan", failed: list[object]) -> set[str]:
    in_failed = json.dumps(failed)
    questions = plan.request.questions.values()
    texts = [question.instructions for question in questions if isinstance(question, Decision | Location)]
    texts += [option for question in questions if isinstance(question, Decision) for option in question.options]
    used = {*plan.request.state_assets, *(reference for text in texts for reference in split_images(text)[0])}
    return used | {
        reference for reference in plan.request.assets if failed and json.dumps(reference)[1:-1] in in_failed
    }
