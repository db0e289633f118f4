"""Gold answers: from the ways to write one to a single form for each kind of question."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from onepass.errors import OnepassError
from onepass.prompt.wording import EDGES
from onepass.request.questions import NOUL_SIDES, Decision, Question

Edges = tuple[float, float, float, float]  # top, bottom, left, right, as fractions of the height and the width

SUM_TOLERANCE = 0.02  # shares written with two decimals rarely add up to exactly 1
LARGEST_NUMBER = 1e15  # JSON has integers that no float can hold
NOUL_WORDS = {"false": 0, "no": 0, "true": 1, "yes": 1}


@dataclass(frozen=True, slots=True)
class DecisionTarget:
    probabilities: tuple[float, ...]  # in the question's option order; a noul's is false, true


@dataclass(frozen=True, slots=True)
class BoxTarget:
    edges: Edges


@dataclass(frozen=True, slots=True)
class TrackTarget:
    times: tuple[float, ...]  # rising
    boxes: tuple[Edges | None, ...]  # None while the target is not visible

    def at(self, time: float) -> Edges | None:
        """Interpolated between two visible points. Anywhere else the nearest point holds, the earlier on a tie."""
        after = bisect_left(self.times, time)
        if after in (0, len(self.times)):
            return self.boxes[max(after - 1, 0)]
        first, second = self.boxes[after - 1 : after + 1]
        share = (time - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        if first is None or second is None:
            return first if share <= 0.5 else second
        top, bottom, left, right = (a * (1 - share) + b * share for a, b in zip(first, second, strict=True))
        return top, bottom, left, right

    def clock_fault(self, last_moment: float) -> str | None:
        """Frame numbers or milliseconds would pass for a target that hardly moves. A little overhang is harmless."""
        if self.times[-1] <= 2 * (last_moment + 1):
            return None
        return (
            f"the gold track runs to `time` {self.times[-1]:g}, but the video's last moment is at {last_moment:g} s; "
            "give times in seconds from the video's start"
        )


Target = DecisionTarget | BoxTarget | TrackTarget


def parse_target(question: Question, gold: Any) -> Target:
    if isinstance(gold, dict) and gold.get("type") == question.type:  # a whole answer, such as a larger model's
        gold = gold.get("probabilities", gold.get(question.type))
    if isinstance(question, Decision):
        return DecisionTarget(_distribution(question, gold))
    return BoxTarget(_edges(gold)) if question.type == "box" else _track(gold)


def _distribution(question: Decision, gold: Any) -> tuple[float, ...]:
    count = len(question.options)
    if isinstance(gold, dict):  # keyed like an answer's `probabilities`
        keys = {"choice": question.labels, "noul": list(NOUL_SIDES)}.get(question.type, list(map(str, range(count))))
        if unknown := gold.keys() - keys:
            raise _no_such_option(min(unknown), keys)
        gold = [gold.get(key, 0) for key in keys]
    if isinstance(gold, list):
        if len(gold) != count or not all(map(_is_fraction, gold)) or abs(sum(gold) - 1) > SUM_TOLERANCE:
            raise OnepassError(f"a distribution needs {count} shares that add up to 1, not {_shown(gold)}")
        total = sum(gold)
        return tuple(share / total for share in gold)
    position = _position(question, gold)
    return tuple(max(0.0, 1.0 - abs(option - position)) for option in range(count))


def _position(question: Decision, gold: Any) -> float:
    """An option's index. A fraction lies between two levels, or between no and yes."""
    if question.type == "noul":
        position = NOUL_WORDS.get(gold.lower()) if isinstance(gold, str) else gold
        if not (isinstance(position, bool) or _is_fraction(position)):
            raise OnepassError(f"a noul takes true, false or a probability from 0 to 1, not {_shown(gold)}")
        return float(position)
    if question.type == "score" and not isinstance(gold, str):
        top = len(question.options) - 1
        if not _is_number(gold) or not 0 <= gold <= top:
            raise OnepassError(f"levels count from 0, so this score takes 0 to {top}, not {_shown(gold)}")
        return gold
    name = gold if isinstance(gold, str) else json.dumps(gold)  # option names are JSON keys, so 3 can only mean "3"
    if name not in question.labels:
        raise _no_such_option(gold, question.labels)
    return question.labels.index(name)


def _edges(box: Any) -> Edges:
    if isinstance(box, dict) and "box" in box:
        box = box["box"]
    if not isinstance(box, dict) or not all(_is_fraction(box.get(edge)) for edge in EDGES):
        raise OnepassError(f"a box needs {', '.join(EDGES)} as fractions of the picture from 0 to 1, not {_shown(box)}")
    top, bottom, left, right = (float(box[edge]) for edge in EDGES)
    if top >= bottom or left >= right:
        raise OnepassError(f"a box needs top < bottom and left < right, not {_shown(box)}")
    return top, bottom, left, right


def _track(points: Any) -> TrackTarget:
    if not isinstance(points, list) or not points:
        raise OnepassError(f"a track needs a list of points with `time`, `box` and `visible`, not {_shown(points)}")
    times, boxes = zip(*sorted(map(_point, points), key=lambda point: point[0]), strict=True)
    return TrackTarget(times, boxes)


def _point(point: Any) -> tuple[float, Edges | None]:
    if not isinstance(point, dict) or not _is_number(point.get("time")) or point["time"] < 0:
        raise OnepassError(f"a track's point needs a `time` in seconds from 0 up, not {_shown(point)}")
    visible = point.get("visible", point["box"] is not None if "box" in point else None)
    if not (isinstance(visible, bool) or _is_fraction(visible)):
        raise OnepassError(f"a track's point needs a `box`, or `visible` as true or false, not {_shown(point)}")
    return point["time"], _edges(point.get("box")) if visible >= 0.5 else None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= LARGEST_NUMBER


def _is_fraction(value: object) -> TypeGuard[float]:
    return _is_number(value) and 0 <= value <= 1


def _no_such_option(gold: object, options: Sequence[Any]) -> OnepassError:
    return OnepassError(f"{_shown(gold)} is none of the options {_shown(options)}")


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 160 else f"{text[:160]}..."
