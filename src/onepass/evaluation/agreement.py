"""How closely a model follows a reference model. It needs no gold answers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.special import rel_entr

from onepass.evaluation.intervals import Estimate, bootstrap, share
from onepass.evaluation.metrics import Metrics
from onepass.evaluation.outcomes import LEAST_PROBABILITY, DecisionOutcome, LocationOutcome, Outcome, iou

PERCENTILES = (50, 90, 99)


def compare(outcomes: Sequence[Outcome], reference: Sequence[Outcome]) -> Metrics:
    """Both hold the same questions in the same order. One that either model fails is a disagreement."""
    pairs = list(zip(outcomes, reference, strict=True))
    metrics = {
        "questions": Estimate(len(pairs)),
        "failed": Estimate(sum(bool(a.failure or b.failure) for a, b in pairs)),
    }
    if decisions := [(a, b) for a, b in pairs if isinstance(a, DecisionOutcome) and isinstance(b, DecisionOutcome)]:
        metrics |= _decisions(decisions)
    if locations := [(a, b) for a, b in pairs if isinstance(a, LocationOutcome) and isinstance(b, LocationOutcome)]:
        overlaps = [_mean_iou(a, b) for a, b in locations]
        metrics["box_iou"] = bootstrap(np.mean, [a.line for a, _ in locations], overlaps)
    return metrics


def _decisions(pairs: Sequence[tuple[DecisionOutcome, DecisionOutcome]]) -> Metrics:
    same = [not (a.failure or b.failure) and a.top == b.top for a, b in pairs]
    metrics = {"top_answer": share([a.line for a, _ in pairs], same)}
    answered = [(a.line, a.probabilities, b.probabilities) for a, b in pairs if not (a.failure or b.failure)]
    requests = [line for line, _, _ in answered]
    gaps = [abs(ours - theirs).max() for _, ours, theirs in answered]
    divergences = [max(0, rel_entr(theirs, np.maximum(ours, LEAST_PROBABILITY)).sum()) for _, ours, theirs in answered]
    for name, values, most in (("gap", gaps, 1), ("kl", divergences, math.inf)):
        metrics[f"{name}_mean"] = bootstrap(np.mean, requests, values, most=most)
        for rank in PERCENTILES:
            metrics[f"{name}_p{rank}"] = bootstrap(partial(np.percentile, q=rank), requests, values, most=most)
        metrics[f"{name}_max"] = Estimate(float(max(values)) if values else None)
    return metrics


def _mean_iou(first: LocationOutcome, second: LocationOutcome) -> float:
    if first.failure or second.failure:
        return 0.0
    return float(np.mean([iou(a.edges, b.edges) for a, b in zip(first.moments, second.moments, strict=True)]))
