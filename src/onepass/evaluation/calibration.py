"""Calibrating a model: gather its raw outputs, fit, and keep each fit that helps on rows that it did not see."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from onepass.answers import respond
from onepass.api import Model
from onepass.data import Row
from onepass.errors import OnepassError, RequestError
from onepass.evaluation.box_confidence import BoxSample, fit_knots
from onepass.evaluation.metrics import Metrics, by_type, probability_metrics
from onepass.evaluation.outcomes import DecisionOutcome, Outcome, read_outcomes
from onepass.evaluation.running import run_rows
from onepass.evaluation.temperatures import DecisionSample, fit_temperatures
from onepass.prompt.planner import Asked

FOLDS = 5
LEAST_REQUESTS = 10
TABLE_BOUNDS = [1, 4, 16]  # d3-ultra's, for a model that has no table

Setting = TypeVar("Setting")


@dataclass
class Calibration:
    changes: dict[str, Any] = field(default_factory=dict)  # fields of decision_config.json
    before: dict[str, Metrics] = field(default_factory=dict)
    after: dict[str, Metrics] = field(default_factory=dict)  # each row under a fit that did not see it
    notes: list[str] = field(default_factory=list)
    failed: list[Outcome] = field(default_factory=list)


def calibrate(model: Model, rows: Iterable[Row], fields: Mapping[str, Any]) -> Calibration:
    """`fields` is the model's decision_config.json."""
    config, result = model.config.decision, Calibration()
    # Box and Track read `temperature`, which moves their edges, so their models get a table even if they had none.
    # The other models keep the form they have, since not every runtime knows the table.
    bounds = config.max_questions or (TABLE_BOUNDS if config.question_types else [])
    current = [config.temperature_for(questions) for questions in (*bounds, max(bounds, default=0) + 1)]
    decisions, boxes, result.failed = _gather(model, rows, bounds)

    if temperatures := _fit(result, "The temperatures", decisions, fit_temperatures, current, "log_loss"):
        if bounds or fields.get("temperature_by_questions"):
            result.changes["temperature_by_questions"] = {"max_questions": bounds, "temperature": temperatures}
        else:
            result.changes["temperature"] = temperatures[0]
    if knots := _fit(result, "The box confidences", boxes, fit_knots, config.box_calibration, "brier"):
        result.changes["systemone"] = fields["systemone"] | {"box_calibration": knots}
    if not result.before:
        cause = "".join(f"; line {failure.line} failed: {failure.failure}" for failure in result.failed[:1])
        raise OnepassError(f"calibration needs answers to {LEAST_REQUESTS} requests with decisions or boxes{cause}")
    return result


def _gather(
    model: Model, rows: Iterable[Row], bounds: list[int]
) -> tuple[list[DecisionSample], list[BoxSample], list[Outcome]]:
    raw = replace(model.config.decision, box_calibration=[(0, 0), (1, 1)])
    decisions, boxes, failed = [], [], list[Outcome]()
    for row, result in run_rows(model, rows):
        if isinstance(result, RequestError):
            failed += [outcome for outcome in read_outcomes(row, result) if outcome.labelled]
            continue
        plan, logits = result
        for outcome in read_outcomes(row, respond(plan, logits, raw, "system-one", model.name)):
            asked = plan.questions[outcome.name]
            if not outcome.labelled:
                continue
            if outcome.failure or not isinstance(asked, Asked):
                failed.append(outcome)
            elif isinstance(outcome, DecisionOutcome):
                orders = np.array([logits[branch][0, : len(outcome.gold)] for branch in asked.branches], float)
                orders[1:] = orders[1:, ::-1]
                decisions.append(DecisionSample(outcome, orders, bisect_left(bounds, plan.request.decisions)))
            elif any(moment.gold for moment in outcome.moments):
                boxes.append(BoxSample(outcome))
    return decisions, boxes, failed


def _fit(
    result: Calibration,
    subject: str,
    samples: Sequence[DecisionSample] | Sequence[BoxSample],
    fit: Callable[[Any, Setting], Setting],
    current: Any,
    criterion: str,
) -> Setting | None:
    """The setting fitted on all samples, if cross-validation over requests finds that fitting lowers `criterion`."""
    lines = sorted({sample.outcome.line for sample in samples})
    if len(lines) < LEAST_REQUESTS:
        if lines:
            result.notes.append(f"{subject} stay as they are: {len(lines)} requests are too few to fit them.")
        return None
    fold = dict(zip(lines, np.random.default_rng(0).permutation(len(lines)) % FOLDS, strict=True))
    fits: list[Any] = [fit([s for s in samples if fold[s.outcome.line] != k], current) for k in range(FOLDS)]
    before = by_type([sample.under(current) for sample in samples])
    after = by_type([sample.under(fits[fold[sample.outcome.line]]) for sample in samples])
    gain = 0.0
    for kind, group in before.items():
        result.before[kind], result.after[kind] = probability_metrics(group), probability_metrics(after[kind])
        old, new = result.before[kind][criterion].value or 0, result.after[kind][criterion].value or 0
        gain += (old - new) * len({outcome.line for outcome in group})
    if gain <= 0:
        result.after |= {kind: result.before[kind] for kind in before}
        result.notes.append(f"{subject} stay as they are: a fit did no better on the rows that it had not seen.")
        return None
    result.notes.append(f"{subject} are fitted on {len(lines):,} requests.")
    return fit(samples, current)
