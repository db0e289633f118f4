"""The columns that a response adds to its row. Each is named by its path in the answer, such as `team.choice`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from onepass.batch.sources.source import to_array
from onepass.errors import OnepassError, RequestError
from onepass.prompt.wording import EDGES
from onepass.request.questions import Decision, Question
from onepass.request.text import show

Outcome = dict[str, Any] | RequestError  # a response, or why the row has none
Keys = tuple[str, ...]  # a path into a response

TEXT_FIELDS = ("choice", "track")


def error_of(outcome: Outcome) -> str | None:
    if isinstance(outcome, RequestError):
        return str(outcome)
    failed = [f"{name}: {answer['message']}" for name, answer in outcome["answers"].items() if "error" in answer]
    return "; ".join(failed) or None


class AnswerColumns:
    def __init__(self, questions: Mapping[str, Question] | None, prefix: str = "") -> None:
        """Without questions that all rows share, the answers stay whole, in one column."""
        show(prefix, "--prefix")  # Arrow takes only valid Unicode
        self._paths: list[Keys] = [("answers",), ("usage",)]
        fields = [("answers", pa.string()), ("usage", pa.string())]
        if questions:
            paths = [(name, *path) for name, question in questions.items() for path in _paths(question)]
            self._paths = [("answers", *path) for path in paths]
            fields = [(".".join(path), pa.string() if path[1] in TEXT_FIELDS else pa.float64()) for path in paths]
        self.schema = pa.schema([(prefix + name, kind) for name, kind in [*fields, ("error", pa.string())]])

    def check(self, columns: Sequence[str]) -> None:
        [(name, uses)] = Counter(self.schema.names).most_common(1)
        if uses > 1:
            raise OnepassError(f"two questions would both fill the column {name!r}. Rename one")
        if taken := [name for name in self.schema.names if name in columns]:
            raise OnepassError(
                f"the input already has a column {taken[0]!r}. Give the new columns a prefix, as in --prefix d3."
            )

    def values(self, outcome: Outcome) -> list[Any]:
        return [*(_follow(outcome, path) for path in self._paths), error_of(outcome)]

    def arrays(self, outcomes: Sequence[Outcome]) -> list[pa.Array]:
        rows = list(map(self.values, outcomes))
        return [to_array([row[index] for row in rows], field.type) for index, field in enumerate(self.schema)]


def _paths(question: Question) -> Iterator[Keys]:
    if question.type == "box":
        yield from (("box", edge) for edge in EDGES)
    else:
        yield (question.type,)
    if question.type not in ("noul", "track"):
        yield ("confidence",)
    if isinstance(question, Decision):
        labels = range(len(question.labels)) if question.type == "score" else question.labels
        yield from (("probabilities", str(label)) for label in labels)


def _follow(node: Any, path: Keys) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node
