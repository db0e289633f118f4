"""Box and Track answers, computed for all boxes of a request at once. Edges are top, bottom, left, right."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from onepass.checkpoint.config import DecisionConfig
from onepass.prompt.planner import Asked
from onepass.prompt.tokens import Segment
from onepass.prompt.wording import EDGE_STEPS, EDGES

CENTRES = (np.arange(EDGE_STEPS) + 0.5) / EDGE_STEPS
HIT_IOU = 0.5
# The format's 512 fixed draws [4, 512]: a low-discrepancy sequence on the root of x^5 = x + 1.
STRIDES = np.array([0.8566748838545029, 0.733891856627126, 0.6287067210378086, 0.53859725722361])
DRAWS = (0.5 + STRIDES[:, None] * np.arange(1, 513)) % 1.0
BOXES_AT_ONCE = 1024  # bounds the draws' memory
WHOLE_IMAGE = (0.0, 1.0, 0.0, 1.0)


def answer_locations(
    questions: Mapping[str, Asked], logits: Mapping[Segment, np.ndarray], config: DecisionConfig
) -> dict[str, dict[str, Any] | None]:
    """None for a question whose logits are not finite."""
    rows = [logits[branch] for asked in questions.values() for branch in asked.branches]
    views = [view for asked in questions.values() for view in asked.views]
    # [boxes, 5, EDGE_STEPS]: a Track's first readout, which is `visible`, then the edges.
    scores = np.stack([row[[0, -4, -3, -2, -1], :EDGE_STEPS] for row in rows]).astype(np.float64) / config.temperature
    finite = np.isfinite(scores.sum(axis=(1, 2)))
    scores[~finite] = 0
    batches = [read_boxes(scores[i : i + BOXES_AT_ONCE, 1:]) for i in range(0, len(scores), BOXES_AT_ONCE)]
    edges, hit_rates = map(np.concatenate, zip(*batches, strict=True))
    edges = _crop(edges, np.array([view.letterbox.content if view.letterbox else WHOLE_IMAGE for view in views]))
    confidences = np.interp(hit_rates, *np.array(config.box_calibration).T)
    results = zip(finite, edges.tolist(), confidences.tolist(), _softmax(scores[:, 0, :2])[:, 1].tolist(), strict=True)

    answers: dict[str, dict[str, Any] | None] = {}
    for name, asked in questions.items():
        own = list(islice(results, len(asked.views)))
        points = []
        for view, (_, box, confidence, visible) in zip(asked.views, own, strict=True):
            point: dict[str, Any] = {} if view.moment is None else {"time": round(view.moment, 3)}
            point |= {"box": dict(zip(EDGES, box, strict=True)), "confidence": confidence}
            points.append(point | {"visible": visible} if asked.question.type == "track" else point)
        answer = {"track": points} if asked.question.type == "track" else points[0]
        answers[name] = {"type": asked.question.type, **answer} if all(result[0] for result in own) else None
    return answers


def read_boxes(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [boxes, 4, EDGE_STEPS] to the mean edges [boxes, 4], and the share of draws that hit each box."""
    p = _softmax(logits)
    edges = _uncross(p @ CENTRES / p.sum(axis=-1))
    cumulative = p.cumsum(axis=-1)
    draws = torch.from_numpy(np.tile(DRAWS, (len(p), 1, 1)))
    bins = torch.searchsorted(torch.from_numpy(cumulative / cumulative[..., -1:]), draws).numpy()
    drawn = CENTRES[np.minimum(bins, EDGE_STEPS - 1)]  # [boxes, 4, draws]

    low, high, box_low, box_high = drawn[:, ::2], drawn[:, 1::2], edges[:, ::2, None], edges[:, 1::2, None]
    overlap = (np.minimum(high, box_high) - np.maximum(low, box_low)).clip(min=0).prod(axis=1)
    union = (high - low).clip(min=0).prod(axis=1) + (box_high - box_low).prod(axis=1) - overlap
    return edges, (overlap / union >= HIT_IOU).mean(axis=-1)  # a crossed draw overlaps nothing


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _uncross(edges: np.ndarray) -> np.ndarray:
    """A pair of edges that meet or cross becomes one step around its midpoint."""
    pairs = edges.reshape(-1, 2, 2)
    sliver = (pairs.mean(axis=-1, keepdims=True) + np.array([-0.5, 0.5]) / EDGE_STEPS).clip(0, 1)
    return np.where(pairs[..., :1] >= pairs[..., 1:], sliver, pairs).reshape(-1, 4)


def _crop(edges: np.ndarray, content: np.ndarray) -> np.ndarray:
    """From fractions of a letterboxed image to fractions of the picture inside it."""
    low, high = content[:, ::2].repeat(2, axis=1), content[:, 1::2].repeat(2, axis=1)
    return _uncross(((edges - low) / (high - low)).clip(0, 1))
