"""Measure latency, throughput and memory on this machine."""

import argparse
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from onepass.cli.options import add_model_arguments, load_model
from onepass.cli.table import printable
from onepass.errors import OnepassError

if TYPE_CHECKING:
    from onepass.api import Model
    from onepass.bench.workloads import Result
    from onepass.data import Row

MOST_ROWS = 10_000
LINE = "{:22}  {:>7}  {:>8}  {:>8}  {:>6}  {:>10}  {:>9}"
PEAKS = {"device": "reserved on the device", "process": "resident in this process"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--seconds", type=_seconds, default=4.0, help="to time each workload for (default %(default)g)")
    parser.add_argument("--data", type=Path, metavar="FILE", help="time these JSON Lines requests, not generated ones")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if nothing could be timed."""
    rows = _read(arguments.data) if arguments.data else None

    from onepass.bench.machine import peak_memory
    from onepass.bench.workloads import run_generated, run_own
    from onepass.checkpoint.locate import locate
    from onepass.loading import choose_device
    from onepass.model.network import weight_bytes

    def show(lines: Iterable[str]) -> None:
        if not arguments.json:
            print(*map(printable, lines), sep="\n", flush=True)

    choose_device(arguments.device)  # a mistaken one fails before the download
    locate(arguments.model, arguments.revision)  # a download is no part of the load time
    start = perf_counter()
    with load_model(arguments, tower_cache_bytes=0, prefix_cache_bytes=0) as model:
        about = _about(model, arguments, perf_counter() - start)
        show(_heading(about))
        results = []
        for result in [run_own(model, rows, arguments.seconds)] if rows else run_generated(model, arguments.seconds):
            results.append(result)
            show([_line(result)])
        peak, peak_of = peak_memory(model.device)
        memory = {"weight_bytes": weight_bytes(model.engine.network), "peak_bytes": peak, "peak_of": peak_of}
    show(_footing(memory, results))
    if arguments.json:
        print(json.dumps(about | {"workloads": list(map(asdict, results)), "memory": memory}, indent=2))
    return int(not any(result.speed for result in results))


def _read(path: Path) -> list["Row"]:
    from onepass.data import read_rows

    if rows := list(islice(read_rows(path), MOST_ROWS)):
        return rows
    raise OnepassError(f"{path} has no rows")


def _about(model: "Model", arguments: argparse.Namespace, load_seconds: float) -> dict[str, Any]:
    from onepass.bench.machine import describe

    package = model.config.quantization
    return {
        "model": model.name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": package.scheme if package else arguments.quantize,
        "path": "tuned" if model.tuned else "plain",
        "load_seconds": load_seconds,
        "machine": describe(model.device),
    }


def _heading(about: dict[str, Any]) -> Iterator[str]:
    machine = about["machine"]
    precision = about["dtype"] + (f" with {about['quantization']} weights" if about["quantization"] else "")
    yield f"{about['model']} in {precision}, on the {about['path']} path, loaded in {about['load_seconds']:.1f} s"
    yield "{device}: {device_name}; {system}; threads: {threads} on {cores} cores".format_map(machine)
    yield ", ".join(f"{package} {version}" for package, version in machine["versions"].items() if version)
    yield ""
    yield LINE.format("workload", "tokens", "p50 ms", "p90 ms", "runs", "requests/s", "tokens/s")


def _line(result: "Result") -> str:
    if not (speed := result.speed):
        return f"{result.title:22}  skipped"
    latency = _figure(speed.p50_ms), _figure(speed.p90_ms), f"{speed.runs:,}"
    rates = _figure(speed.requests_per_second), _figure(speed.tokens_per_second)
    return LINE.format(result.title, f"{speed.tokens:,}", *latency, *rates)


def _footing(memory: dict[str, Any], results: list["Result"]) -> Iterator[str]:
    peak = "unknown on this system"
    if memory["peak_bytes"] is not None:
        peak = f"{_size(memory['peak_bytes'])} {PEAKS[memory['peak_of']]}"
    yield ""
    yield f"weights: {_size(memory['weight_bytes'])}; peak: {peak}"
    yield "Latency is of one request at a time, and the rates are of a stream. The caches are off."
    yield from (f"{result.name}: {result.note}" for result in results if result.note)


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _size(count: int) -> str:
    return f"{_figure(count / 1e9)} GB" if count >= 1e9 else f"{_figure(count / 1e6)} MB"


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
