"""What the benchmarks share, on top of the timing and the requests of `onepass bench`."""

import gc
import statistics
from collections.abc import Callable, Iterable
from itertools import islice, repeat
from typing import Any

import torch

from onepass import Model
from onepass.bench.machine import device_name, versions
from onepass.bench.texts import new_requests
from onepass.bench.timing import Input, time_calls


def median_ms(call: Callable[[Input], object], inputs: Iterable[Input], warm_up: int = 2) -> float:
    """The median wall time of `call` over the inputs after the first few, each waited for."""

    def finish(value: Input) -> None:
        call(value)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return statistics.median(time_calls(finish, inputs)[warm_up:]) * 1000


def graphed_ms(call: Callable[[], object], repeats: int) -> float:
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        call()
    return median_ms(torch.cuda.CUDAGraph.replay, repeat(graph, repeats))


def text_requests(model: Model, questions: int, tokens: int, count: int) -> list[dict[str, Any]]:
    """Different requests, in which each question's whole prompt has exactly `tokens` tokens."""
    return list(islice(new_requests(model, questions, tokens), count))


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def machine(device: torch.device) -> str:
    found = versions("torch", "triton", "transformers", "flash-linear-attention", "causal-conv1d")
    packages = [f"{package} {version}" if version else f"no {package}" for package, version in found.items()]
    return ", ".join([device_name(device), *packages])
