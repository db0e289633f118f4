"""From a labelled row to its prompts, and to what each of their readouts should say."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np

from onepass.answers.boxes import CENTRES, WHOLE_IMAGE
from onepass.checkpoint.config import Config
from onepass.data import BoxTarget, DecisionTarget, Edges, Row, TrackTarget
from onepass.engine.packing import Packing
from onepass.engine.work import Part, Shared, Sight
from onepass.errors import OnepassError
from onepass.prompt.planner import Asked, Plan, Planner
from onepass.prompt.scene import View
from onepass.prompt.tokens import Segment
from onepass.prompt.wording import EDGE_STEPS, EDGES
from onepass.request import parse_request

# The answer is the mean of an edge's distribution, so a target spread over nearby steps keeps what rounding would lose.
EDGE_SPREAD = 1 / EDGE_STEPS


class Goal(NamedTuple):
    """What one readout should say."""

    probabilities: Sequence[float] | np.ndarray  # over the first rows of the readout; the others take no part
    temperature: float  # the one that serving would use
    weight: float = 1.0


@dataclass(frozen=True)
class Example:
    plan: Plan
    goals: dict[Segment, list[Goal]]  # by branch, one per readout. A question without a gold answer has no branch here

    @classmethod
    def of(cls, row: Row, planner: Planner, config: Config) -> "Example":
        if not row.targets:
            raise OnepassError("it has no gold answer in `expected`")
        plan = planner.plan(replace(parse_request(config, **row.request), permutation_average=False))
        goals, decision = {}, config.decision
        for name, target in row.targets.items():
            if not isinstance(asked := plan.questions[name], Asked):
                raise OnepassError(f"question {name!r}: {asked}")
            if isinstance(target, TrackTarget) and (fault := target.clock_fault(asked.views[-1].moment or 0)):
                raise OnepassError(f"question {name!r}: {fault}")
            for view, branch in zip(asked.views, asked.branches, strict=True):
                if isinstance(target, DecisionTarget):
                    goals[branch] = [Goal(target.probabilities, decision.temperature_for(plan.request.decisions))]
                else:
                    goals[branch] = _location_goals(target, view, decision.temperature)
        return cls(plan, goals)

    def parts(self, pass_tokens: int) -> Iterator[Part]:
        """A tree that is too large for one pass is cut, and each piece reads the prefix again."""
        for tree in self.plan.trees:
            branches = [branch for branch in tree.branches if branch in self.goals]
            segments = [tree.prefix, *branches] if tree.prefix else branches
            visuals = [span.visual for segment in segments for span in segment.media()]
            shared = Shared(tree.prefix, {visual: Sight(visual.key, visual.size) for visual in visuals})
            room = max(pass_tokens - shared.unread, pass_tokens // 2)
            for run in _runs([branch.length for branch in branches], room):
                yield Part(shared, branches[run])


def fill_passes(examples: Iterable[Example], pass_tokens: int) -> list[Packing]:
    parts = [part for example in examples for part in example.parts(pass_tokens)]
    sizes = [sum([branch.length for branch in part.branches], part.shared.unread) for part in parts]
    return [Packing(parts[run]) for run in _runs(sizes, pass_tokens)]


def shuffle_options(row: Row, random: Random) -> Row:
    """Each choice with its options in a new order, so that the model learns the option and not its code."""
    questions, targets = dict(row.request["questions"]), dict(row.targets)
    for name, target in row.targets.items():
        if questions[name]["type"] == "choice" and isinstance(target, DecisionTarget):
            options = list(zip(questions[name]["criteria"].items(), target.probabilities, strict=True))
            random.shuffle(options)
            questions[name] = questions[name] | {"criteria": dict(option for option, _ in options)}
            targets[name] = DecisionTarget(tuple(share for _, share in options))
    return replace(row, request=row.request | {"questions": questions}, targets=targets)


def _location_goals(target: BoxTarget | TrackTarget, view: View, temperature: float) -> list[Goal]:
    if isinstance(target, BoxTarget):
        return _edge_goals(target.edges, view, temperature)
    assert view.moment is not None
    if edges := target.at(view.moment):
        return [Goal((0, 1), temperature), *_edge_goals(edges, view, temperature)]
    return [Goal((1, 0), temperature), *[Goal((1,), temperature, weight=0)] * len(EDGES)]


def _edge_goals(edges: Edges, view: View, temperature: float) -> list[Goal]:
    top, bottom, left, right = view.letterbox.content if view.letterbox else WHOLE_IMAGE
    low, high = np.array([[top, top, left, left], [bottom, bottom, right, right]])
    shown = low + (high - low) * edges
    bells = np.exp(-0.5 * ((CENTRES - shown[:, None]) / EDGE_SPREAD) ** 2)
    return [Goal(bell, temperature, 1 / len(EDGES)) for bell in bells / bells.sum(axis=1, keepdims=True)]


def _runs(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Consecutive items whose sizes add up to at most `room`. A larger item goes alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > room:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if total:
        yield slice(start, len(sizes))
