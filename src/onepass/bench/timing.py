"""Latency and throughput within a time budget, from the request to the response."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from onepass.answers import Response
from onepass.api import Model
from onepass.errors import RequestError

Input = TypeVar("Input")
Requests = Iterator[dict[str, Any]]  # endless

LEAST_STREAM = 2
MOST_STREAM_TOKENS = 20_000_000  # a stream is made before it is timed, so it must fit in memory


@dataclass(frozen=True)
class Speed:
    tokens: int  # in a streamed request, on average
    p50_ms: float
    p90_ms: float
    runs: int
    requests_per_second: float
    tokens_per_second: float
    streamed: int


def time_calls(call: Callable[[Input], object], inputs: Iterable[Input], seconds: float = math.inf) -> list[float]:
    """The seconds of each call, until the inputs or `seconds` run out. Making an input is not timed."""
    times, deadline = [], perf_counter() + seconds
    for value in inputs:
        start = perf_counter()
        call(value)
        times.append((end := perf_counter()) - start)
        if end >= deadline:
            break
    return times


def answer(model: Model, request: dict[str, Any]) -> None:
    _tokens(model.system_one(**request))


def measure_speed(model: Model, requests: Requests, seconds: float) -> Speed:
    """Half the time goes to one request after another, and half to a stream. The model should be warm."""
    times = time_calls(partial(answer, model), requests, seconds / 2)
    p50, p90 = (1000 * np.percentile(times, [50, 90])).tolist()

    # `system_one_many` reads passes ahead, which are minutes of work on a slow CPU, so a deadline cannot end a
    # stream. A short one finds the rate, and that gives the length of one that fills the rest of the time.
    count = max(LEAST_STREAM, len(times) // 8)
    tokens, elapsed = _stream(model, requests, count)
    longer = int(count * min((seconds / 2 - elapsed) / elapsed, MOST_STREAM_TOKENS / tokens))
    if longer > count:
        count = longer
        tokens, elapsed = _stream(model, requests, count)
    return Speed(round(tokens / count), p50, p90, len(times), count / elapsed, tokens / elapsed, count)


def _stream(model: Model, requests: Requests, count: int) -> tuple[int, float]:
    made = list(islice(requests, count))
    start = perf_counter()
    return sum(map(_tokens, model.system_one_many(made))), perf_counter() - start


def _tokens(response: Response) -> int:
    """Raises if a question failed, since a refusal would pass for a fast answer."""
    for given in response["answers"].values():
        if "error" in given:
            raise RequestError(given["message"])
    return int(response["usage"]["input_tokens"])
