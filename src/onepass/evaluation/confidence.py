"""What a confidence is worth: whether it means what it says, and from where up it can be trusted."""

import math

import numpy as np

from onepass.evaluation.intervals import Estimate, share

BINS = 10
CANDIDATES = 20  # thresholds, which accept 5 %, 10 %, ... 100 % of the answers
RISK = 0.05  # of naming a threshold whose true error rate is above the one asked for


def reliability(stated: np.ndarray, credit: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin of stated probability that is not empty: its size, its mean probability and its mean credit."""
    bins = np.minimum((stated * BINS).astype(int), BINS - 1)
    sizes = np.bincount(bins)
    used = sizes > 0
    return sizes[used], np.bincount(bins, stated)[used] / sizes[used], np.bincount(bins, credit)[used] / sizes[used]


def calibration_error(stated: np.ndarray, credit: np.ndarray) -> float:
    sizes, claimed, observed = reliability(stated, credit)
    return float(np.average(abs(claimed - observed), weights=sizes))


def coverage(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, from the highest: the share of all questions that it accepts, and their error rate."""
    answered = ~np.isnan(confidence)
    levels = np.unique(-confidence[answered], return_inverse=True)[1]
    accepted = np.bincount(levels).cumsum()
    return accepted / len(confidence), np.bincount(levels, ~correct[answered]).cumsum() / accepted


def automation(
    requests: np.ndarray, confidence: np.ndarray, correct: np.ndarray, error_rate: float
) -> dict[str, Estimate]:
    """The lowest threshold at which even the upper bound of the error rate is within `error_rate`.

    The observed rate would flatter, all the more for having picked the threshold by it. The candidates share RISK
    between them, so the bound holds for whichever is picked. A failed question's confidence is NaN: never accepted.
    """
    answered = confidence[~np.isnan(confidence)]
    levels = np.arange(CANDIDATES) / CANDIDATES
    for threshold in np.unique(np.quantile(answered, levels, method="lower")) if len(answered) else ():
        accepted = confidence >= threshold
        error = share(requests[accepted], ~correct[accepted], tail=RISK / CANDIDATES)
        if error.interval and error.interval[1] <= error_rate:
            return {
                "automated_share": share(requests, accepted),
                "threshold": Estimate(_shortest(float(threshold), answered[answered < threshold].max(initial=-1))),
                "automated_error": Estimate(error.value),
            }
    return {"automated_share": Estimate(0.0), "threshold": Estimate(None), "automated_error": Estimate(None)}


def _shortest(threshold: float, rejected: float) -> float:
    """The threshold in as few decimals, from three, as still keep out the highest `rejected` confidence."""
    floors = (math.floor(threshold * 10**digits) / 10**digits for digits in range(3, 16))
    return next((floor for floor in floors if rejected < floor <= threshold), threshold)
