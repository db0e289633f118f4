"""Answer one request, from a JSON file or from flags."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from onepass.cli.options import add_model_arguments, load_model
from onepass.cli.table import format_response
from onepass.data.requests import parse_object, resolve_media, unique
from onepass.errors import OnepassError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--request", metavar="FILE", help="a JSON request; - is standard input. Flags add to it")
    parser.add_argument("--state", metavar="TEXT", help="what the questions are about")
    parser.add_argument("--image", action="append", default=[], metavar="PATH", help="a path or URL; may be repeated")
    parser.add_argument("--video", action="append", default=[], metavar="PATH", help="a path or URL; may be repeated")
    group = parser.add_argument_group("questions", "Each flag may be repeated. A question's text is its id.")
    for kind, count, names, explanation in (
        ("choice", "+", ("QUESTION", "OPTION"), "pick one; an option is NAME or NAME=DESCRIPTION"),
        ("noul", 1, "QUESTION", "yes or no"),
        ("score", "+", ("QUESTION", "LEVEL"), "rate on 2 to 10 levels, lowest first"),
        ("box", 1, "TARGET", "find it in the image, or in the video with --at"),
        ("track", 1, "TARGET", "follow it through the video"),
    ):
        group.add_argument(
            f"--{kind}", action=_AddQuestion, const=kind, dest="questions", nargs=count, metavar=names, help=explanation
        )
    group.add_argument("--at", type=float, metavar="SECONDS", help="the moment of the video for --box")
    group.add_argument("--rate", type=int, choices=[1, 2], help="boxes a second for --track (default 1)")
    parser.add_argument("--long-context", action="store_true", help="allow prompts past the validated length")
    parser.add_argument("--permutation-average", action="store_true", help="average each choice over both orders")
    parser.add_argument("--draw", type=Path, metavar="FILE", help="save the picture or clip with the boxes drawn on it")
    parser.add_argument("--json", action="store_true", help="print the response as JSON")


class _AddQuestion(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        namespace.questions = [*(namespace.questions or ()), (self.const, *values)]


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if any question failed."""
    request = _read_request(arguments.request) if arguments.request else {"state": None}
    _add_flags(request, arguments)
    if not request.get("questions"):
        raise OnepassError("there is no question: give --request FILE, or --choice, --noul, --score, --box or --track")

    from onepass.cli.drawing import Drawing

    with load_model(arguments) as model:
        plan = model.plan(request)
        drawing = Drawing(plan, arguments.draw) if arguments.draw else None
        response = model.respond(plan, model.submit(plan).result())
    print(json.dumps(response, indent=2) if arguments.json else format_response(response))
    if drawing:
        drawing.save(response)
    return int(any("error" in answer for answer in response["answers"].values()))


def _read_request(name: str) -> dict[str, Any]:
    try:
        request = parse_object(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    except OnepassError as error:
        raise OnepassError(f"{'standard input' if name == '-' else name}: {error}") from None
    for field in ("model", "id", "source", "expected"):  # so that an HTTP body or a labelled row can be given as it is
        request.pop(field, None)
    return resolve_media(request, Path(name).parent)


def _add_flags(request: dict[str, Any], arguments: argparse.Namespace) -> None:
    flagged = arguments.questions or []
    for flag, kind in (("at", "box"), ("rate", "track")):
        if getattr(arguments, flag) is not None and all(question[0] != kind for question in flagged):
            raise OnepassError(f"--{flag} goes with --{kind}")
    if arguments.state is not None:
        request["state"] = arguments.state
    for flag in ("long_context", "permutation_average"):
        if getattr(arguments, flag):
            request[flag] = True
    for field, media in (("images", arguments.image), ("videos", arguments.video)):
        if media and isinstance(earlier := request.get(field) or [], list):
            request[field] = [*earlier, *media]
    if flagged and isinstance(earlier := request.get("questions") or {}, dict):
        added = [(text, _question(kind, text, rest, arguments)) for kind, text, *rest in flagged]
        request["questions"] = unique([*earlier.items(), *added])


def _question(kind: str, text: str, rest: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    question: dict[str, Any] = {"type": kind, "instructions": text}
    if kind == "choice":
        options = [option.partition("=") for option in rest]
        question["criteria"] = unique([(name, description or None) for name, _, description in options])
    elif kind == "score":
        question["criteria"] = rest
    elif kind == "box" and arguments.at is not None:
        question["at"] = arguments.at
    elif kind == "track" and arguments.rate:
        question["rate"] = arguments.rate
    return question
