"""`onepass batch` on a table of short rows, against the same engine fed with ready tokens."""

import argparse
import contextlib
import csv
import gc
import io
import json
import tempfile
import time
from collections import deque
from pathlib import Path
from unittest import mock

from benchmarks.measure import machine
from benchmarks.serving_stand_in import load_stand_in
from benchmarks.shapes import read_planner
from onepass import Model, cli
from onepass.batch.workers import Prompts
from onepass.bench.texts import short_questions, words
from onepass.checkpoint.synthetic import write_random_checkpoint
from onepass.cli import batch
from onepass.request import parse_request
from onepass.scheduler import Job

PROMPT_TOKENS = 128
QUESTIONS = short_questions(1)
READY_JOBS_AHEAD = 4
READY_ROWS = 25_000


def state(row: int, length: int) -> str:
    return f"Ticket {row:08}:{words(length)}"


def words_to_fill(folder: Path) -> int:
    config, planner = read_planner(folder)
    least = planner.plan(parse_request(config, state=state(0, 0), questions=QUESTIONS)).input_tokens
    return PROMPT_TOKENS - least if least < PROMPT_TOKENS else 0


def time_command(folder: Path, scratch: Path, length: int, arguments: argparse.Namespace) -> tuple[Model, float]:
    """The model that the command loaded, still open, and its rows a second."""
    table, questions, out = scratch / "rows.csv", scratch / "questions.json", scratch / f"out.{arguments.format}"
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *((f"{i:08}", state(i, length)) for i in range(arguments.rows))])
    questions.write_text(json.dumps(QUESTIONS))
    load, loaded = batch.load_model, []

    def load_and_keep(options: argparse.Namespace) -> contextlib.AbstractContextManager[Model]:
        loaded.append(load_stand_in() if arguments.stand_in else load(options))
        return contextlib.nullcontext(loaded[0])

    command = ["batch", folder, table, "--out", out, "--questions", questions, "--state-column", "text", "--json"]
    command += [] if arguments.workers is None else ["--workers", arguments.workers]
    with mock.patch.object(batch, "load_model", load_and_keep), contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := cli.main(list(map(str, command))):
            raise SystemExit(f"onepass batch ended with status {status}: {printed.getvalue()}")
    summary = json.loads(printed.getvalue())
    return loaded[0], summary["rows"] / summary["seconds"]


def time_engine(model: Model, length: int, rows: int) -> float:
    """Rows a second, when every job is ready beforehand and fills whole passes."""
    plans = [model.plan({"state": state(row, length), "questions": QUESTIONS}) for row in range(512)]
    ready = Prompts.of([branch for plan in plans for branch in plan.trees[0].branches])
    jobs = [Job(ready.tree()) for _ in range(max(1, rows // len(plans)))]
    running: deque = deque()
    gc.freeze()
    start = time.perf_counter()
    for job in jobs:
        running.append(model.scheduler.submit(job))
        if len(running) > READY_JOBS_AHEAD:
            running.popleft().result()
    for future in running:
        future.result()
    return len(jobs) * len(plans) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, help="a checkpoint of the base family; its weights may be random"
    )
    parser.add_argument("--stand-in", action="store_true", help="a device that takes no time: the host's work alone")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--format", default="csv", choices=["csv", "jsonl", "parquet"])
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    if bool(arguments.folder) == arguments.stand_in:
        parser.error("give a folder or --stand-in")

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or write_random_checkpoint(Path(scratch, "stand-in"))
        length = words_to_fill(folder)
        model, command_rate = time_command(folder, Path(scratch), length, arguments)
    scheduler = model.scheduler
    print(model, machine(model.device), sep="\n")
    print(f"{scheduler.tokens / arguments.rows:.0f} tokens a row, {scheduler.tokens / scheduler.passes:,.0f} a pass")
    print(f"onepass batch: {command_rate:,.0f} rows a second, over {arguments.rows:,}", flush=True)
    engine_rate = time_engine(model, length, min(arguments.rows, READY_ROWS))
    print(f"ready tokens:  {engine_rate:,.0f} rows a second\nratio:         {command_rate / engine_rate:.1%}")


if __name__ == "__main__":
    main()
