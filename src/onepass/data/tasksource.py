"""Rows of the tasksource-jev-typed-decisions data set, which hold one question each."""

from typing import Any

from onepass.errors import OnepassError

COLUMNS = frozenset({"question", "kind", "options", "target"})


def is_tasksource(fields: dict[str, Any]) -> bool:
    return "kind" in fields and "questions" not in fields


def to_labelled_request(fields: dict[str, Any]) -> dict[str, Any]:
    if missing := COLUMNS - fields.keys():
        raise OnepassError(f"a row with `kind` is read as a tasksource row, but this one lacks `{min(missing)}`")
    kind, options, target = fields["kind"], fields["options"], fields["target"]
    if not isinstance(options, list) or not all(isinstance(option, str) for option in options):
        raise OnepassError("`options` must be a list of strings")
    count = 1 if kind == "noul" else len(options)
    if not isinstance(target, list) or len(target) != count or not all(map(_is_probability, target)):
        raise OnepassError(f"`target` must be a list of {count} probabilities")

    question = {"type": kind, "instructions": fields["question"]}
    gold: Any = target
    if kind == "noul":
        gold = target[0]
    elif kind == "choice":
        question["criteria"], gold = dict.fromkeys(options), dict.fromkeys(options, 0.0)
        for option, share in zip(options, target, strict=True):  # some rows list an option twice
            gold[option] += share
    else:
        question["criteria"] = options
    name = str(fields.get("question_id") or "question")
    others = {field: value for field, value in fields.items() if field not in COLUMNS | {"question_id"}}
    return others | {"questions": {name: question}, "expected": {name: gold}}


def _is_probability(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1
