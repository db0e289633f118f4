"""The worst mistakes of each type, with what a reader needs to judge them."""

import base64
import heapq
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import PIL.Image

from onepass.data import Row
from onepass.evaluation.metrics import by_type
from onepass.evaluation.outcomes import HIT_IOU, DecisionOutcome, LocationOutcome, Moment, Outcome
from onepass.media.limits import Gate, MediaLimits
from onepass.media.pictures import open_picture
from onepass.request.text import show

MISTAKES_SHOWN = 10  # of each type
EXCERPT_CHARACTERS = 400
THUMBNAIL_PIXELS = 240


@dataclass
class Mistake:
    line: int
    name: str
    state: str
    instructions: str
    media: list[str]
    answer: str
    gold: str
    moment: Moment | None = None  # to draw,
    thumbnail: str | None = None  # over this data URL


def worst_mistakes(outcomes: Sequence[Outcome], rows: Iterable[Row]) -> dict[str, list[Mistake]]:
    """Outcomes hold no text, so `rows` are read again for it."""
    worst = {
        kind: heapq.nlargest(MISTAKES_SHOWN, filter(_severity, group), key=_severity)
        for kind, group in by_type(outcomes).items()
    }
    lines = {outcome.line for group in worst.values() for outcome in group}
    requests = {row.line: row.request for row in rows if row.line in lines}
    return {kind: [_describe(outcome, requests[outcome.line]) for outcome in group] for kind, group in worst.items()}


def _severity(outcome: DecisionOutcome | LocationOutcome) -> float:
    """0 unless it is a wrong answer. Failures have a list of their own."""
    if outcome.failure:
        return 0
    if isinstance(outcome, DecisionOutcome):
        return 0 if outcome.correct else outcome.probabilities[outcome.top] * (1 - outcome.gold[outcome.top])
    if outcome.type == "box":
        return 0 if (overlap := outcome.moments[0].iou) >= HIT_IOU else 1 + outcome.confidence - overlap
    return len(_wrong_moments(outcome)) / len(outcome.moments)


def _wrong_moments(track: LocationOutcome) -> list[Moment]:
    return [m for m in track.moments if ((m.visible < 0.5 or m.iou < HIT_IOU) if m.gold else m.visible >= 0.5)]


def _describe(outcome: DecisionOutcome | LocationOutcome, request: dict[str, Any]) -> Mistake:
    question = request["questions"][outcome.name]
    stills = [*(request.get("images") or ()), *(request.get("assets") or {}).values()]
    # A URL may hold a signature, or a whole file.
    media = [m.name if isinstance(m, Path) else "a URL" for m in (*stills, *(request.get("videos") or ()))]
    context = outcome.line, outcome.name, _excerpt(request["state"]), _excerpt(question.get("instructions")), media
    if isinstance(outcome, DecisionOutcome):
        options = ["no", "yes"] if outcome.type == "noul" else list(question["criteria"])
        answer, gold = (
            f"{_excerpt(options[i])} ({outcome.probabilities[i]:.2f})" for i in (outcome.top, outcome.gold.argmax())
        )
        return Mistake(*context, answer, gold)
    if outcome.type == "box":
        [moment] = outcome.moments
        thumbnail = _thumbnail(stills[0]) if len(stills) == 1 and moment.time is None else None
        return Mistake(*context, f"confidence {moment.confidence:.2f}", _overlap(moment), moment, thumbnail)
    first, *others = _wrong_moments(outcome)
    answer = f"wrong at {len(others) + 1} of {len(outcome.moments)} moments, first at {first.time:g} s"
    return Mistake(*context, f"{answer} (visible {first.visible:.2f})", _overlap(first), first)


def _overlap(moment: Moment) -> str:
    return f"the green box, IoU {moment.iou:.2f}" if moment.gold else "not visible"


def _excerpt(value: Any) -> str:
    text = "" if value is None else show(value, "text")
    return text if len(text) <= EXCERPT_CHARACTERS else f"{text[:EXCERPT_CHARACTERS]}…"


def _thumbnail(medium: Path | str) -> str | None:
    """The picture as the model saw it. Nothing is downloaded a second time."""
    if not isinstance(medium, Path):
        return None
    pixels = open_picture(medium, Gate("image", medium.name, MediaLimits())).read()
    picture, file = PIL.Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    picture.save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
