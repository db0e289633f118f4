"""Fitting the curve from a box's raw confidence to the chance that the box is a hit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.isotonic import IsotonicRegression

from onepass.evaluation.metrics import Claims
from onepass.evaluation.outcomes import LocationOutcome

Knots = Sequence[tuple[float, float]]

# The current curve counts as one request at each of these points, so it stands wherever the data say little.
ANCHORS = np.linspace(0, 1, 11)


@dataclass(frozen=True, slots=True)
class BoxSample:
    outcome: LocationOutcome  # with raw confidences

    def under(self, knots: Knots) -> LocationOutcome:
        confidences = _follow(knots, np.array([moment.confidence for moment in self.outcome.moments]))
        moments = [replace(m, confidence=c) for m, c in zip(self.outcome.moments, confidences, strict=True)]
        return replace(self.outcome, moments=moments)


def fit_knots(samples: Sequence[BoxSample], current: Knots) -> Knots:
    """Isotonic regression. Each request weighs 1, however many boxes it has."""
    claims = Claims.of(sample.outcome for sample in samples)
    _, request, boxes = np.unique(claims.requests, return_inverse=True, return_counts=True)
    curve = IsotonicRegression(y_min=0, y_max=1).fit(
        np.append(claims.stated, ANCHORS),
        np.append(claims.credit, _follow(current, ANCHORS)),
        np.append(1 / boxes[request], np.ones_like(ANCHORS)),
    )
    return list(zip(curve.X_thresholds_.round(6).tolist(), curve.y_thresholds_.round(6).tolist(), strict=True))


def _follow(knots: Knots, raw: np.ndarray) -> np.ndarray:
    return np.interp(raw, *np.array(knots).T)
