"""The five question types, validated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from onepass.checkpoint.config import READOUT_ROWS, DecisionConfig
from onepass.errors import QuestionError
from onepass.request.text import OPEN, References, show

DECISION_TYPES = ("choice", "noul", "score")
BOX_TYPES = ("box", "track")
MAX_LEVELS = 10
TRACK_RATES = (1, 2)
DEFAULT_INSTRUCTIONS = "Choose the best matching option."
NOUL_SIDES = {"false": "No / false", "true": "Yes / true"}  # in code order
CAPABLE_MODELS = "vllm-sr/d3-turbo and vllm-sr/d3-ultra do"


@dataclass(slots=True)
class Decision:
    """A choice, noul or score."""

    type: str
    instructions: str
    options: list[str]  # as the prompt shows them
    labels: Sequence[Any]  # as the answer shows them: a choice's keys, or a score's legend

    @property
    def characters(self) -> int:
        return len(self.instructions) + sum(map(len, self.options))


@dataclass(slots=True)
class Location:
    """A box or track."""

    type: str
    instructions: str
    at: float | None
    rate: int

    @property
    def characters(self) -> int:
        return len(self.instructions)

    @property
    def in_video(self) -> bool:
        return self.type == "track" or self.at is not None


Question = Decision | Location


@dataclass(frozen=True, slots=True)
class QuestionParser:
    config: DecisionConfig
    references: References | None

    def parse(self, question: object) -> Question:
        if not isinstance(question, Mapping):
            raise QuestionError("a question must be an object with a `type`")
        kind, criteria = question.get("type"), question.get("criteria")
        if kind == "choice":
            options, labels = self._choice(criteria)
        elif kind == "noul":
            options, labels = self._noul(criteria), []
        elif kind == "score":
            options, labels = self._score(criteria)
        elif kind in BOX_TYPES:
            return self._location(kind, question)
        else:
            known = ", ".join([*DECISION_TYPES, *self.config.question_types])
            raise QuestionError(f"`type` must be one of {known}, not {kind!r:.80}")
        return Decision(
            kind, self._text(question.get("instructions"), "instructions", DEFAULT_INSTRUCTIONS), options, labels
        )

    def _text(self, value: Any, field: str, if_empty: str | None = None) -> str:
        text = self.references.mark(value, field) if self.references else show(value, field)
        if self.references and OPEN in text and field not in self.config.image_placements:
            raise QuestionError(
                f"this model takes no images in a question's {field}; {CAPABLE_MODELS}", "question_images_unsupported"
            )
        return text if value or if_empty is None else if_empty

    def _choice(self, criteria: object) -> tuple[list[str], list[Any]]:
        if not isinstance(criteria, Mapping) or not 1 <= len(criteria) <= READOUT_ROWS:
            raise QuestionError(f"a choice's `criteria` must map 1 to {READOUT_ROWS} options to descriptions or null")
        options = []
        for key, description in criteria.items():
            if not isinstance(key, str) or not key:
                raise QuestionError(f"an option's name must be a non-empty string, not {key!r:.80}")
            name = show(key, "criteria")
            options.append(name if description is None else f"{name}: {self._text(description, 'criteria')}")
        return options, list(criteria)

    def _noul(self, criteria: object) -> list[str]:
        if criteria is None:
            return list(NOUL_SIDES.values())
        if not isinstance(criteria, Mapping) or not criteria.keys() <= NOUL_SIDES.keys():
            raise QuestionError('a noul\'s `criteria` must be null, or an object with only the keys "false" and "true"')
        return [self._text(criteria.get(side), "criteria", default) for side, default in NOUL_SIDES.items()]

    def _score(self, criteria: object) -> tuple[list[str], list[Any]]:
        if not isinstance(criteria, list | tuple) or not 2 <= len(criteria) <= MAX_LEVELS:
            raise QuestionError(f"a score's `criteria` must be a list of 2 to {MAX_LEVELS} levels, lowest first")
        levels = [self._text(level, "criteria") for level in criteria]
        if not all(levels) or len(set(levels)) < len(levels):
            raise QuestionError("a score's levels must be distinct and not empty")
        return levels, [
            level if isinstance(level, str | dict | list | tuple) else json.dumps(level) for level in criteria
        ]

    def _location(self, kind: str, question: Mapping[str, Any]) -> Location:
        if kind not in self.config.question_types:
            raise QuestionError(f"this model does not answer {kind} questions; {CAPABLE_MODELS}", f"{kind}_unsupported")
        option = "at" if kind == "box" else "rate"
        if not isinstance(question.get("instructions"), str) or not question.keys() <= {"type", "instructions", option}:
            raise QuestionError(f"a {kind} takes `instructions` as a string, optionally `{option}`, and nothing else")
        at, rate = question.get("at"), question.get("rate", 1)
        if "at" in question and (isinstance(at, bool) or not isinstance(at, Real) or at < 0 or at != at):
            raise QuestionError(f"`at` must be a number of seconds from 0 up, not {at!r:.80}")
        if isinstance(rate, bool) or rate not in TRACK_RATES:
            raise QuestionError(f"`rate` must be 1 or 2 boxes a second, not {rate!r:.80}")
        location = Location(
            kind, self._text(question["instructions"], "instructions", DEFAULT_INSTRUCTIONS), at, int(rate)
        )
        if location.in_video and OPEN in location.instructions:
            raise QuestionError(f"a {kind} in a video takes no image in its instructions; put the image in the state")
        return location
