"""Loads a server with closed-loop clients, each in a process of its own, and prints rates and latencies.

    python -m benchmarks.serving --model FOLDER [-- SERVE FLAGS]    starts a server with its caches off
    python -m benchmarks.serving --shape d3-edge [-- --tokenizer F] the same, on random weights
    python -m benchmarks.serving --url http://127.0.0.1:8899        uses a running one; reads ONEPASS_API_KEY
    python -m benchmarks.serving --stand-in                         the host's work alone, with no device time

Scenarios:
    single    one client, one question of about 128 tokens
    text      every client, that request
    no-clips  the mix without its clips
    mix       40% that request, 20% four questions, 10% four questions on JSON, 10% a choice of 40 options,
              15% a 1.6 MP photo and 5% a 10 s 1080p clip, as data URLs. No two requests have the same bytes
    python    the request of `single` through `system_one` in this process, once the server has ended; needs --model

Each kind of request gets a line: its count, its latencies, and the median ms of each stage in `Server-Timing`.
"""

import argparse
import base64
import gzip
import json
import multiprocessing
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import urlsplit

MIX = {"text": 40, "four questions": 20, "json": 10, "40 options": 10, "photo": 15, "clip": 5}
SCENARIOS = {
    "single": {"text": 1},
    "text": {"text": 1},
    "no-clips": {kind: share for kind, share in MIX.items() if kind != "clip"},
    "mix": MIX,
}
TEXT_TOKENS = 128
WARM_UP_SECONDS = 1.0
SLOT = "@" * 16  # where each request gets bytes of its own
STORY = "I was charged twice for my March order and nobody has answered my last three messages about it".split()  # noqa: SIM905
QUESTIONS = {
    "q": {"type": "noul", "instructions": "Is the writer angry?"},
    "refund": {"type": "noul", "instructions": "Does the writer ask for money back?"},
    "team": {"type": "choice", "instructions": "Who takes it?", "criteria": {"billing": "Refunds", "tech": "Faults"}},
    "urgency": {"type": "score", "instructions": "How soon?", "criteria": ["Next week", "Today", "Now"]},
}
ONE_QUESTION = {"q": QUESTIONS["q"]}


class Sample(NamedTuple):
    kind: str
    end: float
    seconds: float
    status: int
    note: bytes  # the head of the response, or the body of a failure


class Client:
    """HTTP/1.1 on one socket. A library would spend more time on a request than the server does."""

    def __init__(self, url: str) -> None:
        address, key = urlsplit(url), os.environ.get("ONEPASS_API_KEY", "none")
        self._headers = f"host: {address.netloc}\r\nauthorization: Bearer {key}\r\ncontent-type: application/json"
        self._socket = socket.create_connection((address.hostname, address.port or 80))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, path: str, *pieces: bytes) -> tuple[int, bytes, bytes]:
        """The response's status, head and body."""
        method, size = "POST" if pieces else "GET", sum(map(len, pieces))
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}\r\ncontent-length: {size}\r\n\r\n".encode()
        for piece in (head, *pieces) if size > 65536 else (b"".join((head, *pieces)),):
            self._socket.sendall(piece)
        received = self._receive()
        while b"\r\n\r\n" not in received:
            received += self._receive()
        head, _, body = received.partition(b"\r\n\r\n")
        length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
        while len(body) < length:
            body += self._receive()
        return int(head[9:12]), head, body

    def _receive(self) -> bytes:
        if not (data := self._socket.recv(65536)):
            raise ConnectionError("the server closed the connection")
        return data


def story(words: int) -> str:
    return " ".join([SLOT, *(STORY[i % len(STORY)] for i in range(words))])


def words_for_text(url: str) -> int:
    """The length of the story that brings the one-question request to `TEXT_TOKENS` on this model."""
    client = Client(url)
    for words in range(TEXT_TOKENS):
        request = json.dumps({"state": story(words), "questions": ONE_QUESTION}).replace(SLOT, new_text())
        status, _, body = client.send("/v1/systemone/count_tokens", request.encode())
        if status != 200:
            sys.exit(f"the server answered {status}: {body.decode()}")
        if (tokens := json.loads(body)["input_tokens"]) >= TEXT_TOKENS:
            break
    print(f"the one-question request has {tokens} tokens")
    return words


def new_text() -> str:
    return f"{random.randrange(10**15, 10**16)}"  # sixteen digits: always as many tokens, and valid base64


@cache
def data_url(kind: str) -> str:
    """A medium whose last bytes, which decoders pass over, are the slot."""
    from onepass.bench.footage import make_clip, make_photo

    content = make_photo(0) if kind == "photo" else make_clip(0)
    padding = -(len(content) + 8) % 3  # so that the slot begins a base64 group
    content += (8 + padding + 12).to_bytes(4) + b"free" + bytes(padding)  # an empty MP4 box; a JPEG has already ended
    return f"data:{'image/jpeg' if kind == 'photo' else 'video/mp4'};base64,{base64.b64encode(content).decode()}{SLOT}"


def template(kind: str, words: int) -> list[bytes]:
    """The body of one kind of request, before and after its slot."""
    request = {"state": story(words), "questions": ONE_QUESTION}
    if kind == "four questions":
        request["questions"] = QUESTIONS
    elif kind == "json":
        orders = [{"id": 4100 + i, "total": 19.5 * i, "status": "paid"} for i in range(1, 4)]
        request = {"state": {"message": story(len(STORY)), "plan": "pro", "orders": orders}, "questions": QUESTIONS}
    elif kind == "40 options":
        options = dict.fromkeys([f"{first}_{second}" for first in STORY[:8] for second in STORY[8:13]])
        request["questions"] = {"q": {"type": "choice", "instructions": "Which intent?", "criteria": options}}
    elif kind in ("photo", "clip"):
        request |= {"state": "An upload.", "images" if kind == "photo" else "videos": [data_url(kind)]}
    return json.dumps(request).encode().split(SLOT.encode())


Requests = Iterable[tuple[str, Iterable[bytes]]]  # each one's kind, and its body in pieces


def drawn(templates: dict[str, list[bytes]], shares: dict[str, int], until: float, seed: int) -> Requests:
    """From shuffled decks, which keep a short run close to the shares."""
    deck, order = [kind for kind, share in shares.items() for _ in range(max(1, share // 5))], random.Random(seed)
    while True:
        order.shuffle(deck)
        for kind in deck:
            if time.monotonic() >= until:
                return
            yield kind, (templates[kind][0], new_text().encode(), templates[kind][1])


def run_clients(url: str, count: int, requests_of: Callable[[int], Requests]) -> list[Sample]:
    def work(number: int, results) -> None:
        client, samples = Client(url), []
        for kind, pieces in requests_of(number):
            start = time.monotonic()
            status, head, body = client.send("/v1/systemone", *pieces)
            end = time.monotonic()
            samples.append(Sample(kind, end, end - start, status, head if status == 200 else body))
        results.send(samples)

    context, pipes = multiprocessing.get_context("fork"), []  # forked clients share the media and start at once
    for number in range(count):
        reader, writer = context.Pipe(duplex=False)
        context.Process(target=work, args=(number, writer), daemon=True).start()
        writer.close()  # so that a client that dies ends the run
        pipes.append(reader)
    return [sample for pipe in pipes for sample in pipe.recv()]


def counters(url: str) -> Counter[str]:
    text = Client(url).send("/metrics")[2].decode()
    return Counter({name: float(value) for name, value in re.findall(r"(?m)^(\w+_total) (\S+)$", text)})


def report(title: str, samples: list[Sample], seconds: float) -> None:
    answered = [sample for sample in samples if sample.status == 200]
    print(f"\n{title}: {len(answered) / seconds:,.1f} requests/s over {seconds:.1f} s")
    by_kind = defaultdict(list)
    for sample in answered:
        by_kind[sample.kind].append(sample)
    for kind, own in sorted(by_kind.items()):
        times = sorted(sample.seconds * 1e3 for sample in own)
        stages = defaultdict(list)
        for sample in own:
            for stage, duration in re.findall(rb"(\w+);dur=([\d.]+)", sample.note):
                stages[stage.decode()].append(float(duration))
        percentiles = "  ".join(f"p{p} {times[len(times) * p // 100]:8.2f}" for p in (50, 90, 99))
        medians = " ".join(f"{stage} {statistics.median(durations):.2f}" for stage, durations in stages.items())
        print(f"  {kind:<15}{len(own):>7,}  {percentiles} ms   {medians}")


def measure(url: str, title: str, clients: int, requests_of: Callable[[int], Requests], window=None) -> int:
    """Reports the requests that end inside `window`, or all. Returns how many failed, inside it or not."""
    before, start = counters(url), time.monotonic()
    samples = run_clients(url, clients, requests_of)
    start, end = window or (start, max(sample.end for sample in samples))
    spent = counters(url) - before
    report(f"{title}, {clients} client(s)", [sample for sample in samples if start <= sample.end <= end], end - start)
    failures = [sample for sample in samples if sample.status != 200]
    cpu, passes = spent["process_cpu_seconds_total"] / len(samples), spent["onepass_passes_total"]
    print(
        f"  {len(samples):,} sent, {len(failures)} failed; {cpu * 1e6:,.0f} us of the server's CPU each; "
        f"{spent['onepass_pass_tokens_total'] / max(passes, 1):,.0f} tokens a pass"
    )
    for sample in failures[:5]:
        print(f"  {sample.kind}: {sample.status} {sample.note[:200].decode()}")
    sys.stdout.flush()
    return len(failures)


def send_labelled(url: str, path: str, clients: int) -> int:
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        rows = [json.loads(line) for line in file if line.strip()]
    requests = [(row.get("source", "labelled"), [json.dumps(row).encode()]) for row in rows]
    return measure(url, path, clients, lambda number: requests[number::clients])


def time_python_call(folder: str, words: int, seconds: float) -> None:
    import onepass

    samples = []
    with onepass.load(folder, tower_cache_bytes=0, prefix_cache_bytes=0) as model:
        begin = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < begin + seconds:
            state, start = story(words).replace(SLOT, new_text()), time.monotonic()
            model.system_one(state=state, questions=ONE_QUESTION)
            samples.append(Sample("text", start, time.monotonic() - start, 200, b""))
    report("python", [sample for sample in samples if sample.end >= begin], seconds)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def started(*command: str) -> Iterator[str]:
    """Runs a server on a free port, and gives its URL while it may still be loading."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", *command, "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with socket.socket() as attempt:
                    if attempt.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--url")
    target.add_argument("--model", metavar="FOLDER")
    target.add_argument("--shape")
    target.add_argument("--stand-in", action="store_true")
    parser.add_argument(
        "--scenarios", nargs="*", choices=[*SCENARIOS, "python"], help="default: all but python; none with --requests"
    )
    parser.add_argument(
        "--seconds", type=float, default=10, help="of each scenario; the mix first warms up as long again"
    )
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", metavar="FILE.jsonl.gz", help="send each of these text requests once")
    parser.add_argument("flags", nargs="*", metavar="SERVE FLAGS")
    arguments = parser.parse_args()
    chosen = arguments.scenarios or ([] if arguments.requests else list(SCENARIOS))
    if "python" in chosen and not arguments.model:
        parser.error("the python scenario needs --model")
    scenarios = {name: SCENARIOS[name] for name in chosen if name in SCENARIOS}

    if arguments.model:
        caches_off = ("--tower-cache-bytes", "0", "--prefix-cache-bytes", "0")
        server = started("onepass", "serve", arguments.model, *caches_off, *arguments.flags)
    elif arguments.shape:
        server = started("benchmarks.serving_shape", arguments.shape, *arguments.flags)
    else:
        server = started("benchmarks.serving_stand_in") if arguments.stand_in else nullcontext(arguments.url)
    failed = 0
    with server as url:
        for kind in {"photo", "clip"} & {kind for shares in scenarios.values() for kind in shares}:
            data_url(kind)  # while the model loads
        while json.loads(Client(url).send("/health")[2])["status"] in ("loading", "warming"):
            time.sleep(0.2)
        words = words_for_text(url)
        for name, shares in scenarios.items():
            templates = {kind: template(kind, words) for kind in shares}
            start = time.monotonic() + (arguments.seconds if "clip" in shares else WARM_UP_SECONDS)
            window = start, start + arguments.seconds
            clients = 1 if name == "single" else arguments.clients
            failed += measure(url, name, clients, partial(drawn, templates, shares, window[1]), window)
        if arguments.requests:
            failed += send_labelled(url, arguments.requests, arguments.clients)
    if "python" in chosen:
        time_python_call(arguments.model, words, arguments.seconds)
    return int(failed > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ConnectionError, EOFError) as error:
        sys.exit(f"the server cannot be reached, or has ended: {error!r}")
