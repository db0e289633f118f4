"""Answer a table, a file of requests or a folder of media."""

import argparse
import io
import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onepass.batch import require_extra
from onepass.cli.options import add_model_arguments, load_model
from onepass.cli.table import printable
from onepass.errors import OnepassError
from onepass.ray.options import RAY_OPTIONS, add_ray_arguments, connect_to_ray, for_replicas, wants_ray

if TYPE_CHECKING:
    from onepass.batch.asking import Asking
    from onepass.batch.sources import Source
    from onepass.batch.task import Piece, Task
    from onepass.batch.writing import Summary

# Any other argument must be the same for a run to resume. The first four are compared by their content.
FREE_TO_CHANGE = {"model", "revision", "input", "questions", "out", "device", "workers", "json", "run", *RAY_OPTIONS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("input", type=Path, metavar="INPUT", help=".jsonl, .csv, .tsv, .parquet, or a folder of media")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=".jsonl, .csv or .parquet")
    parser.add_argument("--prefix", default="", metavar="TEXT", help="put before the name of each new column")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    asking = parser.add_argument_group("what is asked")
    asking.add_argument("--questions", type=Path, metavar="FILE", help="JSON or YAML; without it, rows are requests")
    asking.add_argument("--state-column", metavar="NAME", help="the column that is the state (default: the whole row)")
    for kind in ("image", "video"):
        meaning = f"a column of {kind} paths, URLs or bytes; may be repeated"
        asking.add_argument(f"--{kind}-column", action="append", default=[], metavar="NAME", help=meaning)
    asking.add_argument("--long-context", action="store_true", help="allow prompts past the validated length")
    asking.add_argument("--permutation-average", action="store_true", help="ask each choice in both orders")
    text = parser.add_argument_group("text input")
    text.add_argument("--encoding", type=_encoding, default="utf-8", help="such as cp1252 (default %(default)s)")
    text.add_argument("--delimiter", type=_delimiter, metavar="CHARACTER", help="default: found among , ; | and tab")
    text.add_argument("--skip-lines", type=_count, default=0, metavar="N", help="lines above the header")
    text.add_argument("--no-quotes", action="store_true", help="quotation marks are plain text")
    speed = parser.add_argument_group("speed")
    speed.add_argument("--workers", type=_count, metavar="N", help="processes that tokenize (default: by the input)")
    add_ray_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    require_extra()

    from onepass.batch.formats import choose_format
    from onepass.batch.questions import check_questions, read_questions
    from onepass.batch.task import Task
    from onepass.batch.writing import checkpoint_digest, write_answers
    from onepass.checkpoint.config import Config
    from onepass.checkpoint.locate import locate

    questions = read_questions(arguments.questions) if arguments.questions else None
    source = _source(arguments)
    asking = _asking(arguments, source, questions).fit(source.schema.names)
    checkpoint = locate(arguments.model, arguments.revision)
    config = Config.read(checkpoint)
    checked = None if questions is None else check_questions(questions, config)
    task = Task(source, asking, choose_format(arguments.out, source, checked, arguments.prefix))

    identity = {"model": checkpoint_digest(checkpoint), "questions": json.dumps(questions)}  # as text: order counts
    for name in sorted(vars(arguments).keys() - FREE_TO_CHANGE):
        identity[f"option --{name.replace('_', '-')}"] = getattr(arguments, name)
    start = partial(_start, arguments, task, config.decision.reads_once)
    summary = write_answers(task, arguments.out, identity, start)
    print(json.dumps(asdict(summary), indent=2) if arguments.json else _describe(summary, arguments.out))
    return 1 if summary.failed else 0


def _source(arguments: argparse.Namespace) -> "Source":
    from onepass.batch.sources import Folder, TextOptions, open_source

    options = TextOptions(arguments.encoding, arguments.skip_lines, arguments.delimiter, not arguments.no_quotes)
    source = open_source(arguments.input, options)
    if isinstance(source, Folder) and (others := source.left_out()):
        print(f"files left out, as neither images nor clips: {len(others):,}, such as {others[0]!r}", file=sys.stderr)
    if not source.count:
        raise OnepassError(f"{arguments.input} has nothing to answer")
    return source


def _asking(arguments: argparse.Namespace, source: "Source", questions: dict[str, Any] | None) -> "Asking":
    from onepass.batch.asking import Asking, FolderAsking, TableAsking
    from onepass.batch.sources import Folder, JsonLines

    defaults = {"long_context": arguments.long_context, "permutation_average": arguments.permutation_average}
    columns, path = (arguments.state_column, arguments.image_column, arguments.video_column), source.path.absolute()
    if questions is None:
        if any(columns) or not isinstance(source, JsonLines):
            raise OnepassError("a table or a folder needs --questions FILE")
        return Asking(path.parent, defaults)
    kind, folder = (FolderAsking, path) if isinstance(source, Folder) else (TableAsking, path.parent)
    return kind(folder, defaults | {"questions": questions}, *columns)


@contextmanager
def _start(arguments: argparse.Namespace, task: "Task", reads_once: bool, skip: int) -> Iterator[Iterator["Piece"]]:
    from onepass.batch.running import Runner, answer_here, default_workers
    from onepass.checkpoint.locate import locate
    from onepass.loading import choose_device

    def runner(options: argparse.Namespace, rows: int, on_cpu: bool) -> Runner:
        workers = 0 if reads_once or task.asking.has_media else options.workers
        workers = default_workers(rows, on_cpu) if workers is None else workers
        return Runner(task, partial(locate, options.model, options.revision), partial(load_model, options), workers)

    left = task.source.count - skip
    if not wants_ray(arguments):
        with answer_here(runner(arguments, left, choose_device(arguments.device).type == "cpu"), skip) as pieces:
            yield pieces
        return
    with connect_to_ray(arguments) as replicas:
        from onepass.ray.batching import answer_on_ray

        each = runner(for_replicas(arguments), left // replicas.count, not replicas.gpus)
        with closing(answer_on_ray(each, skip, replicas)) as pieces:
            yield pieces


def _describe(summary: "Summary", out: Path) -> str:
    rate = (summary.rows - summary.resumed_rows) / summary.seconds
    lines = [f"wrote {summary.rows:,} rows to {out} in {summary.seconds:,.1f} s, {rate:,.1f} a second"]
    if summary.resumed_rows:
        lines.append(f"an earlier run answered {summary.resumed_rows:,} of them")
    if summary.failed:
        lines.append(f"{summary.failed:,} failed, and have their error in place. The first is {summary.first_error}")
    return "\n".join(map(printable, lines))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0, not {text!r}")
    return int(text)


def _delimiter(text: str) -> str:
    character = "\t" if text in ("tab", r"\t") else text
    if len(character) != 1 or character in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one character, or `tab`, not {text!r}")
    return character


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is no text encoding that Python knows") from None
    return name
