"""Timing, and requests of a known size that no cache has seen."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, version
from itertools import repeat
from typing import Any, TypeVar

import torch

from onepass import Model

Input = TypeVar("Input")
WORDS = (  # noqa: SIM905 (each is one token after a space)
    "account order card payment refund delivery customer message today yesterday late wrong broken missing please "
    "check the my was not and but after before charged twice screen password email address parcel price manager"
).split()


def median_ms(call: Callable[[Input], object], inputs: Iterable[Input], warm_up: int = 2) -> float:
    """The median wall time of `call` over the inputs after the first few, each waited for."""
    times = []
    for value in inputs:
        start = time.perf_counter()
        call(value)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:]) * 1000


def graphed_ms(call: Callable[[], object], repeats: int) -> float:
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        call()
    return median_ms(torch.cuda.CUDAGraph.replay, repeat(graph, repeats))


def words(count: int) -> str:
    return "".join(" " + word for word in random.choices(WORDS, k=count))


def short_questions(count: int) -> dict[str, Any]:
    criteria = {"billing": None, "shipping": None, "other": None}
    return {f"q{i}": {"type": "choice", "instructions": f"Is{words(5)}?", "criteria": criteria} for i in range(count)}


def text_requests(model: Model, questions: int, tokens: int, count: int) -> list[dict[str, Any]]:
    """Different requests, in which each question's whole prompt has exactly `tokens` tokens."""
    least = model.plan({"state": "Note:", "questions": short_questions(1)}).input_tokens
    return [{"state": f"Note:{words(tokens - least)}", "questions": short_questions(questions)} for _ in range(count)]


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def machine(device: torch.device) -> str:
    found = [torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)]
    for package in ("torch", "triton", "transformers", "flash-linear-attention", "causal-conv1d"):
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)
