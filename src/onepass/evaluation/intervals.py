"""Confidence intervals. The questions of a request tend to be right or wrong together, so the unit is the request."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

TAIL = 0.025  # on each side of a 95 % interval
RESAMPLES = 200  # enough for a standard error


@dataclass(frozen=True)
class Estimate:
    value: float | None  # None where the data do not define it
    interval: tuple[float, float] | None = None


def share(requests: ArrayLike, events: ArrayLike, tail: float = TAIL) -> Estimate:
    """The share of true `events`, with a Clopper-Pearson interval on the effective number of them."""
    members = np.unique(requests, return_inverse=True)[1]
    if not len(members):
        return Estimate(None)
    sizes, hits = np.bincount(members), np.bincount(members, np.asarray(events, float))
    value = hits.sum() / sizes.sum()
    count = sizes.sum() / _design_effect(sizes, hits)
    low = stats.beta.ppf(tail, value * count, (1 - value) * count + 1) if value > 0 else 0
    high = stats.beta.isf(tail, value * count + 1, (1 - value) * count) if value < 1 else 1
    return Estimate(float(value), (float(low), float(high)))


def _design_effect(sizes: np.ndarray, hits: np.ndarray) -> float:
    """The variance of the share, relative to that of independent questions.

    Two imagined requests are added, one all hits and one all misses. Without them, a sample with few misses
    would pass as proof that requests never go wrong as a whole.
    """
    typical = (sizes**2).sum() / sizes.sum()
    sizes, hits = np.append(sizes, [typical, typical]), np.append(hits, [typical, 0])
    rate = hits.sum() / sizes.sum()
    return max(1.0, ((hits - rate * sizes) ** 2).sum() / (sizes.sum() * rate * (1 - rate)))


def bootstrap(statistic: Callable[..., Any], requests: ArrayLike, *columns: ArrayLike, most: float = 1) -> Estimate:
    """`statistic(*columns)`, which lies from 0 to `most` or is NaN, with its spread over resampled requests.

    The interval is centred on the value, since resampling shifts such statistics as ECE and macro F1.
    """
    members, arrays = np.unique(requests, return_inverse=True)[1], list(map(np.asarray, columns))
    if not len(members) or math.isnan(value := float(statistic(*arrays))):
        return Estimate(None)
    count, generator = members.max() + 1, np.random.default_rng(0)
    values = []
    for _ in range(RESAMPLES):
        draws = np.bincount(generator.integers(count, size=count), minlength=count)
        values.append(statistic(*(array.repeat(draws[members]) for array in arrays)))
    spread = np.nanstd(values)
    if not spread > 1e-12 * value:  # one request, or no miss among them: resampling knows nothing of the error
        return Estimate(value)
    margin = float(stats.t.isf(TAIL, count - 1) * spread * math.sqrt(count / (count - 1)))
    return Estimate(value, (max(0.0, value - margin), min(most, value + margin)))
