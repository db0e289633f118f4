"""Fitting the temperatures of choice, noul and score questions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from onepass.evaluation.outcomes import DecisionOutcome

# Priors on the logarithm of the factor that a temperature is changed by. They keep a small sample with no mistake
# in it from driving the temperature to zero, and let an entry with few requests follow the others.
COMMON_SPREAD = 1.0
ENTRY_SPREAD = 0.5
MOST_CHANGE = math.log(1000)


@dataclass(frozen=True, slots=True)
class DecisionSample:
    outcome: DecisionOutcome
    logits: np.ndarray  # [orders, options], in the question's order; two rows under `permutation_average`
    entry: int  # of the temperature table

    def under(self, temperatures: Sequence[float]) -> DecisionOutcome:
        probabilities = softmax(self.logits / temperatures[self.entry], axis=1).mean(axis=0)
        return replace(self.outcome, probabilities=probabilities)


def fit_temperatures(samples: Sequence[DecisionSample], current: Sequence[float]) -> list[float]:
    """One factor for the whole table first, and from there one for each entry."""
    common = _fit_change(samples, current, 0.0, COMMON_SPREAD)
    fitted = []
    for entry, temperature in enumerate(current):
        own = [sample for sample in samples if sample.entry == entry]
        change = _fit_change(own, current, common, ENTRY_SPREAD) if own else common
        fitted.append(float(f"{temperature * math.exp(change):.4g}"))
    return fitted


def _fit_change(samples: Sequence[DecisionSample], current: Sequence[float], centre: float, spread: float) -> float:
    """The log factor with the least log loss. Each request weighs 1, however many questions it has."""
    sizes = [len(sample.outcome.gold) for sample in samples]
    starts = np.cumsum([0, *sizes[:-1]])
    # [2, all options of all samples]: both orders, or the only one twice.
    logits = np.concatenate([sample.logits[[0, -1]] / current[sample.entry] for sample in samples], axis=1)
    logits -= np.maximum.reduceat(logits, starts, axis=1).repeat(sizes, axis=1)
    _, request, questions = np.unique([s.outcome.line for s in samples], return_inverse=True, return_counts=True)
    weights = np.concatenate([sample.outcome.gold for sample in samples]) / questions[request].repeat(sizes)

    def loss(change: float) -> float:
        scaled = logits / math.exp(change)
        log_p = scaled - np.log(np.add.reduceat(np.exp(scaled), starts, axis=1)).repeat(sizes, axis=1)
        return -weights @ (np.logaddexp(*log_p) - math.log(2)) + ((change - centre) / spread) ** 2 / 2

    return float(minimize_scalar(loss, bounds=(-MOST_CHANGE, MOST_CHANGE), method="bounded").x)
