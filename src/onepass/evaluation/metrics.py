"""The metrics of each question type."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score

from onepass.evaluation.confidence import automation, calibration_error
from onepass.evaluation.intervals import Estimate, bootstrap, share
from onepass.evaluation.outcomes import HIT_IOU, LEAST_PROBABILITY, DecisionOutcome, LocationOutcome, Outcome
from onepass.request.questions import BOX_TYPES, DECISION_TYPES

Metrics = dict[str, Estimate]

SUCCESS_THRESHOLDS = np.linspace(0, 1, 21)


@dataclass(frozen=True)
class Claims:
    """Probabilities that the model stated, and how far each came true."""

    requests: np.ndarray
    stated: np.ndarray
    credit: np.ndarray  # 0 or 1 against a hard label; against a soft one, the gold share of the answer

    @classmethod
    def of(cls, outcomes: Iterable[Outcome]) -> "Claims":
        claims: list[tuple[int, float, float]] = []
        for outcome in outcomes:
            if outcome.failure:
                continue
            if isinstance(outcome, DecisionOutcome):
                claims.append((outcome.line, outcome.probabilities[outcome.top], outcome.gold[outcome.top]))
            elif isinstance(outcome, LocationOutcome):
                claims += [(outcome.line, m.confidence, m.iou >= HIT_IOU) for m in outcome.moments if m.gold]
        return cls(*np.array(claims, float).reshape(-1, 3).T)


def by_type(outcomes: Sequence[Outcome]) -> dict[str, list[Any]]:
    """The labelled outcomes of each type that has any."""
    groups = {kind: [o for o in outcomes if o.labelled and o.type == kind] for kind in (*DECISION_TYPES, *BOX_TYPES)}
    return {kind: group for kind, group in groups.items() if group}


def measure(outcomes: Sequence[Outcome], error_rate: float) -> dict[str, Metrics]:
    sections = {}
    for kind, group in by_type(outcomes).items():
        metrics = {"questions": Estimate(len(group)), "failed": Estimate(sum(bool(o.failure) for o in group))}
        metrics |= _track(group) if kind == "track" else _box(group) if kind == "box" else _decision(group)
        metrics |= probability_metrics(group)
        if kind != "track":
            metrics |= automation(_requests(group), *confidence_and_correctness(group), error_rate)
        sections[kind] = metrics
    return sections


def confidence_and_correctness(group: Sequence[DecisionOutcome | LocationOutcome]) -> tuple[np.ndarray, np.ndarray]:
    correct = [o.correct if isinstance(o, DecisionOutcome) else o.moments[0].iou >= HIT_IOU for o in group]
    return np.array([outcome.confidence for outcome in group]), np.array(correct)


def probability_metrics(group: Sequence[Any]) -> Metrics:
    """The ones that calibration moves. A failed question has no probabilities, and so no part in them."""
    claims = Claims.of(group)
    if group[0].type in BOX_TYPES:
        metrics = {"brier": bootstrap(np.mean, claims.requests, (claims.stated - claims.credit) ** 2)}
    else:
        answered = [outcome for outcome in group if not outcome.failure]
        halve = 2 if group[0].type == "noul" else 1  # the usual score of a yes or no counts one side
        squares = [((o.probabilities - o.gold) ** 2).sum() / halve for o in answered]
        losses = [-o.gold @ np.log(np.maximum(o.probabilities, LEAST_PROBABILITY)) for o in answered]
        metrics = {
            "brier": bootstrap(np.mean, claims.requests, squares, most=2 / halve),
            "log_loss": bootstrap(np.mean, claims.requests, losses, most=math.inf),
        }
    return metrics | {"ece": bootstrap(calibration_error, claims.requests, claims.stated, claims.credit)}


def _decision(group: Sequence[DecisionOutcome]) -> Metrics:
    requests, correct = _requests(group), np.array([outcome.correct for outcome in group])
    answered = [outcome for outcome in group if not outcome.failure]
    metrics = {"accuracy": share(requests, correct)}
    if group[0].type == "choice":
        numbers: dict[tuple[str, str | None], int] = {}  # a class is an option of a question
        classes = [numbers.setdefault((o.name, option), len(numbers)) for o in group for option in o.classes or ()]
        if 2 * len(set(classes[::2])) <= len(group):  # else the options are not a fixed set of labels
            metrics["macro_f1"] = bootstrap(_macro_f1, requests, classes[::2], classes[1::2])
        if mirrored := [outcome for outcome in group if outcome.flipped is not None]:
            metrics["flip_rate"] = share(_requests(mirrored), [bool(outcome.flipped) for outcome in mirrored])
    elif group[0].type == "noul":
        truth = np.array([bool(o.top) if o.correct else o.gold[1] >= 0.5 for o in group])
        metrics["f1"] = bootstrap(_f1, requests, truth, truth == correct)
        scores = [outcome.probabilities[1] for outcome in answered]
        metrics["auroc"] = bootstrap(_auroc, _requests(answered), [o.gold[1] >= 0.5 for o in answered], scores)
    else:
        errors = [abs((o.probabilities - o.gold) @ np.arange(len(o.gold))) for o in answered]
        metrics["mean_absolute_error"] = bootstrap(np.mean, _requests(answered), errors, most=math.inf)
    return metrics


def _box(group: Sequence[LocationOutcome]) -> Metrics:
    requests, overlaps, claims = _requests(group), np.array([o.moments[0].iou for o in group]), Claims.of(group)
    return {
        "accuracy": share(requests, overlaps >= HIT_IOU),
        "accuracy_at_75": share(requests, overlaps >= 0.75),
        "mean_iou": bootstrap(np.mean, requests, overlaps),
        "confidence_auroc": bootstrap(_auroc, claims.requests, claims.credit > 0, claims.stated),
    }


def _track(group: Sequence[LocationOutcome]) -> Metrics:
    moments = [moment for outcome in group for moment in outcome.moments]
    requests = _requests(group).repeat([len(outcome.moments) for outcome in group])
    present = np.array([moment.gold is not None for moment in moments])
    said_present = [m.visible >= 0.5 if m.edges else m.gold is None for m in moments]  # a failure says the wrong thing
    overlaps = np.array([moment.iou for moment in moments])[present]
    return {
        "moments": Estimate(len(moments)),
        "success_auc": bootstrap(np.mean, requests[present], (overlaps[:, None] > SUCCESS_THRESHOLDS).mean(axis=1)),
        "at_time_accuracy": share(requests[present], overlaps >= HIT_IOU),
        "presence_f1": bootstrap(_f1, requests, present, said_present),
    }


def _requests(group: Sequence[Outcome]) -> np.ndarray:
    return np.array([outcome.line for outcome in group], int)


_f1 = partial(f1_score, zero_division=np.nan)


def _macro_f1(truth: np.ndarray, chosen: np.ndarray) -> float:
    return f1_score(truth, chosen, labels=np.unique(truth), average="macro")


def _auroc(truth: np.ndarray, scores: np.ndarray) -> float:
    return roc_auc_score(truth, scores) if truth.any() and not truth.all() else math.nan
