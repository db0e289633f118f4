"""Answer all five types of question offline, on the small sample model, and save the drawings."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

import onepass
from onepass.checkpoint import sample
from onepass.cli.table import format_response

EXAMPLES = Path(__file__).parent.parent / "server/playground"
MORE_MESSAGES = (
    "Someone stole my wallet and my card was in it. This is an emergency!",
    "When will my new card get here? No rush.",
    "How do I pick a different PIN?",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default="onepass-demo", metavar="FOLDER", help="for the drawings (default %(default)s)"
    )


def run(arguments: argparse.Namespace) -> int:
    from onepass.draw import draw_boxes, draw_tracks

    arguments.out.mkdir(parents=True, exist_ok=True)
    message, picture, clip = read_examples().values()
    print(textwrap.fill(sample.CAVEAT, 100))
    with onepass.load(sample.FOLDER, device="cpu") as model:
        print("\n== Routing bank messages: choice, noul and score\n")
        print(f"{'intent':31}  {'lost or stolen':14}  {'urgency':8}  message")
        for state in (message["state"], *MORE_MESSAGES):
            print(_route(model.system_one(state=state, questions=message["questions"])["answers"]), state, sep="  ")

        for title, request, medium, draw, drawing in (
            ("Finding a shape in a picture: box", picture, picture["images"][0], draw_boxes, "box.png"),
            ("Following a shape that hides for a second: track", clip, clip["videos"][0], draw_tracks, "track.mp4"),
        ):
            response = model.system_one(**request)
            located = {name: answer for name, answer in response["answers"].items() if answer.keys() & {"box", "track"}}
            draw(medium, located, arguments.out / drawing)
            print(f"\n== {title}\n\n{format_response(response)}; drawn in {arguments.out / drawing}")
    print("\nThe playground, with these examples:\n  onepass serve sample")
    print("A real model, for your own questions:\n  onepass serve vllm-sr/d3-edge")
    return 0


def read_examples() -> dict[str, dict[str, Any]]:
    """The playground's requests, by title."""
    examples = json.loads((EXAMPLES / "examples.json").read_bytes())
    for request in examples.values():
        for field in request.keys() & {"images", "videos"}:
            request[field] = [EXAMPLES / name for name in request[field]]
    return examples


def _route(answers: dict[str, Any]) -> str:
    intent, lost, urgency = answers["intent"], answers["lost"]["noul"], answers["urgency"]
    level = urgency["legend"][str(round(urgency["score"]))]
    return f"{intent['choice']:26} {intent['probabilities'][intent['choice']]:.2f}  {lost:<14.2f}  {level:8}"
