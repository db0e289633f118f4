"""Losses on the middle of the network, for training only.

Picking an option, or a shape's edges, is a look-up that rewards nothing until its keys, its values and its query all
exist, and from scratch that takes many steps. Linear probes teach each of those by itself; the upper layers are left
to learn the look-up.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onepass.engine.packing import Packing
from onepass.kernels import Kernels
from onepass.media import Visual
from onepass.model.network import Network
from onepass.prompt.planner import Asked
from onepass.prompt.tokens import Segment
from onepass.request.questions import Decision, Location
from onepass.training.batch import Batch
from onepass.training.examples import Example
from onepass.training.learner import Learner
from sample_recipe.blank import waves
from sample_recipe.shapes import CLIP_SECONDS, COLOURS, KINDS, Shape

PROBED_LAYER = 2
PROBE_WEIGHT = 0.25
EDGE_WAVES = 6
LEAST_COVER = 0.1  # of a token's square, for the token to stand for a shape
TASKS = ("choice", "noul", "score", "shape choice", "shape noul", "shape score", "box", "box at", "visible", "track")

Labels = dict[str, tuple[Tensor, Tensor]]  # by probe: rows of the pass, and what should be legible there


class Labeller:
    def __init__(self, intents: Sequence[str], listed_codes: Sequence[int]) -> None:
        names = [*intents, *COLOURS, *KINDS]
        self._concepts = {name.replace("_", gap): index for index, name in enumerate(names) for gap in "_ "}
        self._listed_codes = frozenset(listed_codes)
        self.widths = {"answer": len(names), "option": len(names), "colour": len(COLOURS) + 1, "kind": len(KINDS) + 1}
        self.widths |= {"time": 2 * CLIP_SECONDS[1], "edges": 4 * 2 * EDGE_WAVES}

    def label(self, packing: Packing, cases: Sequence[tuple[Example, list[Shape]]]) -> tuple[Labels, Tensor]:
        """Also each readout's index in `TASKS`, for the progress lines."""
        found: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        ends = dict(
            zip(packing.branches, (bounds.end for bounds in packing.bounds[len(packing.parents) :]), strict=True)
        )
        shown: dict[Visual, list[Shape]] = {}
        tasks: dict[Segment, list[str]] = {}
        for example, shapes in cases:
            for asked in example.plan.questions.values():
                assert isinstance(asked, Asked)
                question = asked.question
                for view, branch in zip(asked.views, asked.branches, strict=True):
                    shown |= dict.fromkeys(view.front, shapes)
                    tasks[branch] = _tasks(question, bool(shapes))
                    if isinstance(question, Location):
                        _label_search(found, question, view.moment, [ends[branch] + i for i in branch.readouts])
                    elif question.type == "choice":
                        answer = int(np.argmax(example.goals[branch][0].probabilities))
                        self._label_choice(found, question, answer, branch, ends[branch])
        for row, span, _ in packing.media:
            _label_sight(found, span.visual, row + span.pads, shown[span.visual])
        labels = {
            probe: (torch.from_numpy(np.concatenate(rows)).long(), torch.from_numpy(np.concatenate(values)))
            for probe, pairs in found.items()
            for rows, values in [zip(*pairs, strict=True)]
        }
        return labels, torch.tensor([TASKS.index(task) for branch in packing.branches for task in tasks[branch]])

    def _label_choice(self, found: dict, question: Decision, answer: int, branch: Segment, end: int) -> None:
        """Each option's last token should know its name and its code, and the readout should know the answer's name."""
        *_, body, ending = branch.spans
        starts = [index for index, token in enumerate(body.ids.tolist()) if token in self._listed_codes]
        lasts = end - len(ending.ids) - len(body.ids) + np.array([*starts[1:], len(body.ids) - 1]) - 1
        concepts = [self._concepts[label] for label in question.labels]
        found["option"].append((lasts, concepts))
        found["code"].append((lasts, np.arange(len(lasts))))
        found["answer"].append(([end - 1], [concepts[answer]]))


def _tasks(question: Decision | Location, on_shapes: bool) -> list[str]:
    if isinstance(question, Decision):
        return [f"shape {question.type}" if on_shapes else question.type]
    return ["visible", *["track"] * 4] if question.type == "track" else ["box at" if question.in_video else "box"] * 4


def _label_search(found: dict, question: Location, moment: float | None, rows: list[int]) -> None:
    """A Box's or a Track's readouts should know what they look for, and when."""
    for probe, names in (("colour", COLOURS), ("kind", KINDS)):
        named = next((index for index, name in enumerate(names, 1) if name in question.instructions), 0)
        found[probe].append((rows, [named] * len(rows)))
    if moment is not None:
        found["time"].append((rows, [int(2 * moment)] * len(rows)))


def _label_sight(found: dict, visual: Visual, rows: np.ndarray, shapes: list[Shape]) -> None:
    """A visual token should know its time, and the looks and the edges of the shape that covers most of it."""
    edges = np.array([[shape.edges(time) or (0, 0, 0, 0) for shape in shapes] for time in visual.times or [0]])

    def cover(low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:  # [moments, shapes, count]
        cells = np.arange(count)
        return (np.minimum(high[..., None] * count, cells + 1) - np.maximum(low[..., None] * count, cells)).clip(0)

    down, across = cover(edges[..., 0], edges[..., 1], visual.rows), cover(edges[..., 2], edges[..., 3], visual.columns)
    covers = (down[..., None] * across[..., None, :]).reshape(*edges.shape[:2], -1)
    owners, owned = covers.argmax(1), covers.max(1) > LEAST_COVER  # [moments, tokens]
    looks = np.array([(list(COLOURS).index(shape.colour) + 1, KINDS.index(shape.kind) + 1) for shape in shapes])
    found["colour"].append((rows, (looks[owners, 0] * owned).ravel()))
    found["kind"].append((rows, (looks[owners, 1] * owned).ravel()))
    found["edges"].append(
        (rows[owned.ravel()], np.take_along_axis(edges, owners[..., None], 1)[owned].astype(np.float32))
    )
    if visual.times:
        found["time"].append((rows, (2 * np.array(visual.times)).astype(np.int64).repeat(owners.shape[1])))


class ProbedLearner(Learner):
    """Set `labels` and `tasks` before each batch. `report` then holds its mean loss for each task and probe."""

    def __init__(self, network: Network, kernels: Kernels, dtype: torch.dtype, widths: dict[str, int]) -> None:
        super().__init__(network, kernels, dtype)
        hidden = network.config.text.hidden_size
        self.probes = nn.ModuleDict({name: nn.Linear(hidden, width) for name, width in widths.items()}).to(
            network.device
        )
        self.labels: Labels = {}
        self.tasks = torch.empty(0)
        self.report: dict[str, Tensor] = {}
        self._streams: list[Tensor] = []
        layer = network.language_model.layers[PROBED_LAYER]
        layer.register_forward_hook(lambda _, __, output: self._streams.append(output[0] + output[1]))

    def forward(self, batch: Batch) -> Tensor:
        losses, stream = self.losses(batch), self._streams.pop()
        rows = [self.upload(rows) for rows, _ in self.labels.values()]
        features = F.rms_norm(stream.index_select(0, torch.cat(rows)), stream.shape[1:]).split(list(map(len, rows)))
        probed = {}
        for (name, (_, labels)), x in zip(self.labels.items(), features, strict=True):
            guesses = self.network.readout(x) if name == "code" else self.probes[name](x)
            if name == "edges":
                probed[name] = 8 * F.mse_loss(guesses, waves(self.upload(labels), EDGE_WAVES).flatten(1))
            else:
                probed[name] = F.cross_entropy(guesses, self.upload(labels))

        sums = losses.new_zeros(2, len(TASKS))
        sums.index_add_(1, self.upload(self.tasks), torch.stack([losses.detach(), self.upload(batch.weights)]))
        self.report = dict(zip(TASKS, sums[0] / sums[1], strict=True))
        self.report |= {f"probe {name}": loss.detach() for name, loss in probed.items()}
        return losses.sum() + PROBE_WEIGHT * batch.prompts * torch.stack(list(probed.values())).sum()
