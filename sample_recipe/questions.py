"""Questions with their gold answers, and rows made of them."""

from collections.abc import Sequence
from typing import Any

from onepass.data import DecisionTarget, Row, Target

Labelled = tuple[dict[str, Any], Target]


def choice(instructions: str, options: Sequence[str], answer: str) -> Labelled:
    question = {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
    return question, DecisionTarget(tuple(float(option == answer) for option in options))


def noul(instructions: str, answer: bool) -> Labelled:
    return {"type": "noul", "instructions": instructions}, DecisionTarget((float(not answer), float(answer)))


def score(instructions: str, levels: Sequence[str], answer: int) -> Labelled:
    question = {"type": "score", "instructions": instructions, "criteria": list(levels)}
    return question, DecisionTarget(tuple(float(level == answer) for level in range(len(levels))))


def row(state: str | None, labelled: Sequence[Labelled], **media: Any) -> Row:
    questions = {f"q{index}": question for index, (question, _) in enumerate(labelled)}
    targets = {f"q{index}": target for index, (_, target) in enumerate(labelled)}
    return Row(0, {"state": state, "questions": questions, **media}, targets)
