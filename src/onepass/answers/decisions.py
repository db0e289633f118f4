"""Choice, noul and score answers. On a few options, Python's floats are quicker than arrays."""

import math
from typing import Any, Literal

from onepass.request.questions import Decision

Confidence = Literal["system-one", "entropy"]


def answer_decision(
    question: Decision, logits: list[list[float]], temperature: float, confidence: Confidence
) -> dict[str, Any] | None:
    """`logits` has a second row if the options were also asked in reverse. None if they are not finite."""
    if not math.isfinite(sum(map(sum, logits))):
        return None
    p = softmax(logits[0], temperature)
    if len(logits) == 2:
        p = [(a + b) / 2 for a, b in zip(p, reversed(softmax(logits[1], temperature)), strict=True)]
    if question.type == "noul":
        return {"type": "noul", "noul": p[1]}

    best = p.index(max(p))
    sureness = 1.0 if len(p) == 1 else min(1.0, max(0.0, _confidence(p, best, question.type, confidence)))
    if question.type == "choice":
        probabilities = dict(zip(question.labels, p, strict=True))
        return {
            "type": "choice",
            "choice": question.labels[best],
            "probabilities": probabilities,
            "confidence": sureness,
        }
    return {
        "type": "score",
        "score": sum([level * share for level, share in enumerate(p)]),
        "probabilities": {str(level): share for level, share in enumerate(p)},
        "confidence": sureness,
        "legend": {str(level): label for level, label in enumerate(question.labels)},
    }


def softmax(logits: list[float], temperature: float) -> list[float]:
    peak = max(logits)
    weights = [math.exp((logit - peak) / temperature) for logit in logits]
    total = sum(weights)
    return [weight / total for weight in weights]


def _confidence(p: list[float], best: int, kind: str, formula: Confidence) -> float:
    n = len(p)
    if formula == "entropy":
        return 1 + sum([share * math.log(share) for share in p if share > 0]) / math.log(n)
    if kind == "choice":
        return (p[best] - 1 / n) / (1 - 1 / n)
    uniform_spread = sum([abs(level - (n - 1) / 2) for level in range(n)]) / n
    return 1 - sum([share * abs(level - best) for level, share in enumerate(p)]) / uniform_spread
