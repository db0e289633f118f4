"""Responses as tables for people."""

import sys
from collections.abc import Iterator
from typing import Any

BAR_WIDTH = 20
MOST_OPTIONS = 10


def format_response(response: dict[str, Any]) -> str:
    blocks = ["\n  ".join(_lines(printable(name), answer)) for name, answer in response["answers"].items()]
    return "\n\n".join([*blocks, f"{printable(response['model'])}, {response['usage']['input_tokens']:,} input tokens"])


def printable(value: object) -> str:
    """Text that standard output can encode, and that cannot move the cursor or restyle the terminal."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _lines(name: str, answer: dict[str, Any]) -> Iterator[str]:
    if "error" in answer:
        yield f"{name}: {answer['error']}: {printable(answer['message'])}"
    elif answer["type"] == "noul":
        yield f"{name}: {'yes' if answer['noul'] >= 0.5 else 'no'}"
        yield from _bars([("yes", answer["noul"]), ("no", 1 - answer["noul"])])
    elif answer["type"] == "choice":
        yield f"{name}: {printable(answer['choice'])} (confidence {answer['confidence']:.2f})"
        ranked = sorted(answer["probabilities"].items(), key=lambda option: -option[1])
        yield from _bars(ranked[:MOST_OPTIONS])
        if len(ranked) > MOST_OPTIONS:
            yield f"and {len(ranked) - MOST_OPTIONS} more; --json has them all"
    elif answer["type"] == "score":
        yield f"{name}: {answer['score']:.2f} (confidence {answer['confidence']:.2f})"
        yield from _bars([(f"{level} {answer['legend'][level]}", p) for level, p in answer["probabilities"].items()])
    else:
        yield f"{name}: {answer['type']}"
        for point in answer.get("track", [answer]):
            values = {key: point[key] for key in ("time", "visible", "confidence") if key in point} | point["box"]
            yield "  ".join(f"{key} {value:.3f}" for key, value in values.items())


def _bars(options: list[tuple[str, float]]) -> Iterator[str]:
    width = max(len(printable(label)) for label, _ in options)
    for label, probability in options:
        yield f"{printable(label):{width}}  {probability:.3f}  {'#' * round(probability * BAR_WIDTH)}".rstrip()
