"""A model's outcomes on a data file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING

from onepass.data import Row
from onepass.errors import RequestError
from onepass.evaluation.outcomes import DecisionOutcome, Outcome, read_outcomes
from onepass.evaluation.running import run_rows

if TYPE_CHECKING:
    from onepass.api import Model


def collect(model: "Model", rows: Iterable[Row], flips: bool) -> list[Outcome]:
    """With `flips`, a row that has labelled choices is asked again with their options reversed."""

    def both_orders() -> Iterator[Row]:
        for row in rows:
            yield row
            if flips and (mirror := _reversed(row, whole=model.config.decision.lists_questions)):
                yield mirror  # straight after it, while its media are in the caches

    outcomes: list[Outcome] = []
    for _, runs in groupby(run_rows(model, both_orders()), key=lambda run: run[0].line):
        forward, *backward = (
            list(read_outcomes(row, result if isinstance(result, RequestError) else model.respond(*result)))
            for row, result in runs
        )
        if backward:
            _mark_flips(forward, {outcome.name: outcome for outcome in backward[0]})
        outcomes += forward
    return outcomes


def _reversed(row: Row, whole: bool) -> Row | None:
    """The other questions are left out, unless the model lists them all in every prompt."""
    questions = row.request["questions"]
    choices = {
        name: question | {"criteria": dict(reversed(question["criteria"].items()))}
        for name, question in questions.items()
        if name in row.targets and question["type"] == "choice" and len(question["criteria"]) > 1
    }
    request = row.request | {"questions": questions | choices if whole else choices}
    return replace(row, request=request, targets={}) if choices else None


def _mark_flips(forward: Iterable[Outcome], backward: dict[str, Outcome]) -> None:
    for outcome in forward:
        mirror = backward.get(outcome.name)
        if isinstance(outcome, DecisionOutcome) and isinstance(mirror, DecisionOutcome) and outcome.type == "choice":
            last = len(outcome.probabilities) - 1
            if last > 0 and not mirror.failure:
                outcome.flipped = outcome.top != last - mirror.top
