"""The requests that are timed: generated ones, as large as the model and the time allow, or a user's own."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any

import av

from onepass.api import Model
from onepass.bench.footage import CLIP_CODEC, make_clip, make_photo
from onepass.bench.texts import new_requests
from onepass.bench.timing import Requests, Speed, answer, measure_speed, time_calls
from onepass.data import Row
from onepass.errors import QuestionError, RequestError

SHORT_TOKENS = 128
PATIENCE = 4.0  # seconds that one request may take, however few the workload is given


@dataclass(frozen=True)
class Size:
    title: str
    requests: Callable[[Model], Requests]


@dataclass(frozen=True)
class Result:
    name: str
    title: str
    speed: Speed | None  # None if it was skipped
    note: str | None = None  # what was left out, and why


def _text(title: str, questions: int, tokens: int) -> Size:
    return Size(title, lambda model: new_requests(model, questions, tokens))


def _medium(title: str, field: str, make: Callable[[], bytes]) -> Size:
    """One file serves every request: with the caches off, it is decoded and encoded each time."""
    return Size(title, lambda model: new_requests(model, 1, 0, **{field: [make()]}))


# From the smallest size to the one that is wanted.
WORKLOADS = {
    "short": [_text("1 short question", 1, SHORT_TOKENS)],
    "many": [_text(f"{count} questions, 1 state", count, SHORT_TOKENS) for count in (4, 16, 64)],
    "long": [_text(f"{tokens:,}-token state", 1, tokens) for tokens in (512, 2048, 8192)],
    "photo": [
        _medium(f"{megapixels} MP photo", "images", partial(make_photo, 0, width))
        for megapixels, width in ((0.1, 365), (0.4, 730), (1.6, 1460))
    ],
    "clip": [
        _medium(f"{seconds} s {height}p clip", "videos", partial(make_clip, 0, seconds, height=height))
        for seconds, height in ((2, 180), (2, 360), (5, 720))
    ],
}


def run_generated(model: Model, seconds: float) -> Iterator[Result]:
    pace = 0.0  # seconds a token, once the short question has shown it
    for name, sizes in WORKLOADS.items():
        if name in ("photo", "clip") and not model.config.vision:
            yield Result(name, sizes[-1].title, None, "the model has no vision tower")
        elif name == "clip" and CLIP_CODEC not in av.codecs_available:
            yield Result(name, sizes[-1].title, None, f"this build of PyAV lacks {CLIP_CODEC} to make one with")
        else:
            result = _run_largest(model, name, sizes, seconds, pace)
            if name == "short" and result.speed:
                pace = 1 / result.speed.tokens_per_second
            yield result


def run_own(model: Model, rows: Sequence[Row], seconds: float) -> Result:
    """The warm-up answers as many rows as `seconds` allows. Those that succeed are timed, in rotation."""
    answered: list[dict[str, Any]] = []
    faults: dict[int, str] = {}

    def attempt(row: Row) -> None:
        try:
            answer(model, row.request)
            answered.append(row.request)
        except RequestError as error:
            faults[row.line] = str(error)

    untried = iter(random.Random(0).sample(rows, len(rows)))  # a file may be sorted by length or kind
    while time_calls(attempt, untried, seconds) and not answered:
        pass
    note = f"{len(faults):,} failed and left out, such as line {min(faults)}: {faults[min(faults)]}" if faults else None
    if not answered:
        return Result("data", "your requests", None, note)
    return _measure(model, "data", f"{len(answered):,} of your requests", cycle(answered), seconds, note)


def _run_largest(model: Model, name: str, sizes: Sequence[Size], seconds: float, pace: float) -> Result:
    """A request cannot be stopped, so each size warms the model up and tells how long the next would take."""
    patience = max(seconds, PATIENCE)
    chosen, note = None, None
    for size in sizes:
        try:
            requests = size.requests(model)
            plan = model.plan(next(requests))
            if plan.errors:
                raise next(iter(plan.errors.values()))
            if (needed := pace * plan.input_tokens) <= patience:
                # Twice if there is time, as the first call pays for setting up.
                needed = min(time_calls(partial(answer, model), islice(requests, 2), patience / 2))
        except (QuestionError, RequestError) as error:
            note = f"{size.title} was refused: {error}"
            break
        if needed > patience and pace:  # with no pace yet, this is the least that the model can be asked
            note = f"{size.title} needs about {needed:.1f} s a request; a larger --seconds allows it"
            break
        pace = needed / plan.input_tokens
        chosen = size.title, requests
    return _measure(model, name, *chosen, seconds, note) if chosen else Result(name, sizes[-1].title, None, note)


def _measure(model: Model, name: str, title: str, requests: Requests, seconds: float, note: str | None) -> Result:
    try:
        return Result(name, title, measure_speed(model, requests, seconds), note)
    except RequestError as error:  # a stream needs more memory than the warm-up did
        return Result(name, title, None, f"it failed while being timed: {error}")
