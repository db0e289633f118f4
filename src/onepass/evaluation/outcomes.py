"""What is kept of each question: a few numbers from its answer, beside its gold answer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onepass.data import BoxTarget, DecisionTarget, Edges, Row, TrackTarget
from onepass.errors import RequestError
from onepass.prompt.wording import EDGES
from onepass.request.questions import DECISION_TYPES

HIT_IOU = 0.5
LEAST_PROBABILITY = float(np.finfo(float).eps)  # where logarithms are cut off, as in scikit-learn


@dataclass(slots=True, kw_only=True)
class Outcome:
    line: int  # which also names the request
    name: str
    type: str
    labelled: bool
    failure: str | None = None
    confidence: float = math.nan  # the number in the answer that a threshold applies to


@dataclass(slots=True, kw_only=True)
class DecisionOutcome(Outcome):
    gold: np.ndarray  # [options]; empty if it is not labelled
    probabilities: np.ndarray  # [options]; empty if it failed
    classes: tuple[str, str | None] | None = None  # a choice's gold and chosen options, by name
    flipped: bool | None = None  # whether reversing a choice's options changed the answer

    @property
    def top(self) -> int:
        return int(self.probabilities[1] >= 0.5 if self.type == "noul" else self.probabilities.argmax())

    @property
    def correct(self) -> bool:
        """Where gold options tie, any of them is right."""
        return not self.failure and self.labelled and bool(self.gold[self.top] >= self.gold.max() - 1e-9)


@dataclass(slots=True)
class Moment:
    time: float | None
    gold: Edges | None  # None while the target is not visible
    edges: Edges | None = None  # None if the question failed
    confidence: float = math.nan
    visible: float = math.nan

    @property
    def iou(self) -> float:
        return iou(self.edges, self.gold)


@dataclass(slots=True, kw_only=True)
class LocationOutcome(Outcome):
    moments: list[Moment]  # a Box has one


def iou(first: Edges | None, second: Edges | None) -> float:
    if first is None or second is None:
        return 0.0
    height = max(0.0, min(first[1], second[1]) - max(first[0], second[0]))
    width = max(0.0, min(first[3], second[3]) - max(first[2], second[2]))
    areas = sum((bottom - top) * (right - left) for top, bottom, left, right in (first, second))
    return height * width / (areas - height * width)


def read_outcomes(row: Row, response: Mapping[str, Any] | RequestError) -> Iterator[DecisionOutcome | LocationOutcome]:
    """One for each question of the row. A fault of the request is a failure of them all."""
    for name, question in row.request["questions"].items():
        answer = {"message": str(response)} if isinstance(response, RequestError) else response["answers"][name]
        read = _decision if question["type"] in DECISION_TYPES else _location
        common = {"line": row.line, "name": name, "type": question["type"], "failure": answer.get("message")}
        yield read(question, row.targets.get(name), answer, common | {"labelled": name in row.targets})


def _decision(question: dict[str, Any], target: object, answer: dict[str, Any], common: Any) -> DecisionOutcome:
    gold = np.array(target.probabilities if isinstance(target, DecisionTarget) else ())
    if "noul" in answer:
        probabilities = [1 - answer["noul"], answer["noul"]]
        confidence = max(probabilities)
    else:
        probabilities, confidence = list(answer.get("probabilities", {}).values()), answer.get("confidence", math.nan)
    outcome = DecisionOutcome(**common, confidence=confidence, gold=gold, probabilities=np.array(probabilities))
    if outcome.type == "choice" and outcome.labelled:
        right = answer["choice"] if outcome.correct else list(question["criteria"])[gold.argmax()]
        outcome.classes = right, answer.get("choice")
    return outcome


def _location(question: dict[str, Any], target: object, answer: dict[str, Any], common: Any) -> LocationOutcome:
    def gold_at(time: Any) -> Edges | None:
        if isinstance(target, TrackTarget):
            return target.at(time)
        return target.edges if isinstance(target, BoxTarget) else None

    if not common["failure"] and isinstance(target, TrackTarget):
        common = common | {"failure": target.clock_fault(answer["track"][-1]["time"])}
    if not common["failure"]:
        moments = [
            Moment(
                point.get("time"), gold_at(point.get("time")), tuple(point["box"][edge] for edge in EDGES),
                point["confidence"], point.get("visible", math.nan),
            )
            for point in answer.get("track", [answer])
        ]  # fmt: skip
    elif isinstance(target, TrackTarget):  # about as many moments as an answer would have had, however dense the gold
        rate = question.get("rate", 1)
        times = {math.floor(time * rate): time for time in target.times}.values()
        moments = [Moment(time, gold_at(time)) for time in times]
    else:
        moments = [Moment(None, gold_at(None))]
    confidence = answer.get("confidence", math.nan)
    return LocationOutcome(**common, confidence=confidence, moments=moments)
