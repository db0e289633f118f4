"""Unusual requests through each interface, at a tenth of their size and whole: python -m benchmarks.wide d3-lite

The model is loaded once, with its caches off, so the commands' times leave loading out. `growth` is Python's time for
the whole size over its time for the tenth, beside the same ratio of the tokens. `--model FOLDER` takes a checkpoint in
place of a shape: a tiny one shows the host's share alone.
"""

import base64
import contextlib
import io
import json
import os
import random
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from threading import Thread
from typing import Any
from unittest import mock

import httpx

import onepass
from benchmarks import measure, shapes
from benchmarks.serving import free_port
from onepass import Model, cli
from onepass.bench.footage import make_clip, make_photo
from onepass.bench.machine import peak_memory
from onepass.bench.texts import short_questions, words
from onepass.checkpoint import files
from onepass.server.process import serve
from onepass.server.settings import Settings

Request = dict[str, Any]
MEDIA = {"images": ("image/jpeg", "jpg"), "videos": ("video/mp4", "mp4")}


def options(count: int) -> list[Request]:
    criteria = {f"intent{i}": words(6) for i in range(count)}
    return [{"state": words(40), "questions": {"q": {"type": "choice", "instructions": "Why?", "criteria": criteria}}}]


def questions(count: int) -> list[Request]:
    return [{"state": words(60), "questions": short_questions(count)}]


def ragged(count: int) -> list[Request]:
    lengths = (min(4000, round(random.lognormvariate(4, 1.2))) for _ in range(count))
    return [{"state": words(length), "questions": short_questions(1)} for length in lengths]


def small_images(count: int) -> list[Request]:
    images = [make_photo(seed, 96 + seed % 7 * 24) for seed in range(count)]
    return [{"state": "Thumbnails.", "questions": short_questions(1), "images": images}]


def track(seconds: int) -> list[Request]:
    question = {"type": "track", "instructions": "The patch"}
    return [{"state": "A clip.", "questions": {"q": question}, "videos": [make_clip(0, seconds, height=360)]}]


def long_state(tokens: int) -> list[Request]:
    return [{"state": words(tokens - 100), "questions": short_questions(1), "long_context": True}]


WORKLOADS = {options: 255, questions: 255, ragged: 300, small_images: 100, track: 60, long_state: 32768}


def with_media(request: Request, spell: Callable[[bytes, str, str], str]) -> Request:
    return request | {field: [spell(x, *MEDIA[field]) for x in request[field]] for field in MEDIA if field in request}


def through_python(model: Model, requests: list[Request]) -> None:
    responses = list(model.system_one_many(requests)) if requests[1:] else [model.system_one(**requests[0])]
    assert not any("error" in answer for response in responses for answer in response["answers"].values()), responses


def through_http(client: httpx.Client, route: str, body: bytes) -> None:
    client.post(route, content=body).raise_for_status()


def through_command(model: Model, *command: object) -> None:
    with (
        mock.patch.object(onepass, "load", return_value=model),
        mock.patch.object(model, "close"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        status = cli.main(list(map(str, command)))
    assert status == 0, errors.getvalue()


def time_interfaces(model: Model, folder: Path, client: httpx.Client, requests: list[Request]) -> dict[str, float]:
    def data_url(content: bytes, kind: str, _: str) -> str:
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    def saved(content: bytes, _: str, suffix: str) -> str:
        (path := scratch / f"{hash(content):x}.{suffix}").write_bytes(content)
        return path.name

    sent = {str(i): with_media(request, data_url) for i, request in enumerate(requests)}
    route, body = ("/v1/systemone/batch", {"requests": sent}) if requests[1:] else ("/v1/systemone", sent["0"])
    with tempfile.TemporaryDirectory() as name:
        scratch, posted = Path(name), json.dumps(body).encode()
        (rows := scratch / "rows.jsonl").write_text("\n".join(json.dumps(with_media(x, saved)) for x in requests))
        calls = {
            "python": lambda _: through_python(model, requests),
            "http": lambda _: through_http(client, route, posted),
            "batch": lambda run: through_command(model, "batch", folder, rows, "--out", scratch / f"out{run}.jsonl"),
        }
        if not requests[1:]:
            calls["ask"] = lambda _: through_command(model, "ask", folder, "--request", rows)
        return {interface: measure.median_ms(call, range(2), warm_up=1) for interface, call in calls.items()}


def survey(model: Model, folder: Path, port: int, chosen: list[str] | None) -> None:
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, transport=httpx.HTTPTransport(retries=9))
    while client.get("/health").status_code != 200:
        time.sleep(0.1)
    for make, size in WORKLOADS.items():
        if (chosen and make.__name__ not in chosen) or (make is track and not model.config.decision.question_types):
            continue
        figures = []
        for count in (size // 10, size):
            requests = make(count)
            tokens = sum(model.plan(request).input_tokens for request in requests)
            times = time_interfaces(model, folder, client, requests)
            figures.append((times["python"], tokens))
            shown = "  ".join(f"{interface} {ms:.1f}" for interface, ms in times.items())
            peak = (peak_memory(model.device)[0] or 0) / 1e9
            print(f"{make.__name__} {count}: {tokens:,} tokens, ms:  {shown}  | peak so far {peak:.2f} GB", flush=True)
        print("  growth {:.1f}, of the tokens {:.1f}".format(*(b / a for a, b in zip(*figures, strict=True))))


def run(model: Model, folder: Path, chosen: list[str] | None) -> None:
    """The server needs the main thread, for its signals."""

    def survey_and_stop() -> None:
        try:
            survey(model, folder, port, chosen)
        except Exception:
            traceback.print_exc()
            os._exit(1)
        os.kill(os.getpid(), signal.SIGTERM)

    port = free_port()
    Thread(target=survey_and_stop, daemon=True).start()
    serve(lambda: model, Settings(port=port))


def main() -> None:
    parser = shapes.make_parser(__doc__, count="?")
    parser.add_argument("--model", type=Path, metavar="FOLDER")
    parser.add_argument("--workloads", nargs="+", choices=[make.__name__ for make in WORKLOADS])
    arguments = parser.parse_args()
    if not (arguments.shapes or arguments.model):
        parser.error("give a shape or --model")
    random.seed(0)
    print(measure.machine(arguments.device))
    if arguments.model:
        model = onepass.load(arguments.model, arguments.device, tower_cache_bytes=0, prefix_cache_bytes=0)
        return run(model, arguments.model, arguments.workloads)
    with tempfile.TemporaryDirectory() as folder:
        shapes.describe(Path(folder), arguments.shapes, arguments.tokenizer)
        for name in (files.WEIGHTS, files.READOUT):  # `batch` notes their sizes
            Path(folder, name).touch()
        run(shapes.build(arguments.shapes, arguments), Path(folder), arguments.workloads)


if __name__ == "__main__":
    main()
