"""Requests paused between two layers. Their hidden states wait on the host, so the device holds one pass at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from onepass.data import Row
from onepass.engine.packing import Frame
from onepass.engine.runner import Launched, Logits
from onepass.errors import OnepassError, RequestError
from onepass.kernels import PLAIN
from onepass.kernels.layout import Bounds
from onepass.model.backbone import Context
from onepass.model.network import Network
from onepass.model.packed import Pass
from onepass.prompt.planner import Plan, Planner
from onepass.prompt.tokens import Segment
from onepass.request import parse_request
from onepass.training.batch import Batch
from onepass.training.examples import Example, fill_passes
from onepass.training.learner import Learner

PASS_TOKENS = 4096
PLANNED_ROWS = 64  # at a time, since a plan holds its media


@dataclass(frozen=True)
class Paused:
    frame: Frame
    numbers: Tensor
    bounds: list[Bounds]
    branches: list[Segment]  # empty if its answers are not wanted
    hidden: Tensor  # [tokens, hidden], and after the last layer [readouts, hidden]

    def upload(self, device: torch.device) -> tuple[Tensor, Pass]:
        return self.hidden.to(device), self.frame.view(self.numbers.to(device), self.bounds)


class _Reached(Exception):
    """Ends a layer's run early."""


class Stream:
    """`ends` is the network without its layers: the tower, the embeddings, the final norm and the readout."""

    def __init__(self, ends: Network, passes: Iterable[Paused] = (), plans: Iterable[tuple[Row, Plan]] = ()) -> None:
        self.ends, self.passes, self.plans = ends, list(passes), list(plans)

    def add(self, rows: Sequence[Row], planner: Planner, answered: bool) -> None:
        """Take the rows as far as the first layer. Plans are kept only if they are to be `answered`."""
        plans = [(row, self._plan(row, planner)) for row in rows]
        lines = {branch: row.line for row, plan in plans for tree in plan.trees for branch in tree.branches}
        examples = [Example(plan, {branch: [] for tree in plan.trees for branch in tree.branches}) for _, plan in plans]
        for packing in fill_passes(examples, PASS_TOKENS):
            try:
                batch = Batch.pack(packing, examples, self.ends.config)
            except RequestError as error:  # a medium that could not be decoded
                first, last = lines[packing.branches[0]], lines[packing.branches[-1]]
                raise OnepassError(f"one of lines {first} to {last}: {error}") from None
            frame, branches = Frame(batch.capacity, self.ends.config), packing.branches if answered else []
            self.passes.append(Paused(frame, batch.numbers, packing.bounds, branches, self._embed(batch)))
        self.plans += plans if answered else []

    def fork(self) -> "Stream":
        return Stream(self.ends, self.passes, self.plans)

    def through(self, layer: nn.Module) -> Iterator[Tensor]:
        """Each pass's residual stream after the layer."""
        return (self._run(layer, paused) for paused in self.passes)

    def inputs(self, layer: nn.Module, projection: nn.Module) -> Iterator[Tensor]:
        """Each pass's input to one projection of the layer, in FP32. The rest of the layer is not run."""
        handed: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor]) -> None:
            handed.append(inputs[0])
            raise _Reached

        for paused in self.passes:
            with projection.register_forward_pre_hook(stop), suppress(_Reached):
                self._run(layer, paused)
            yield handed.pop().float()

    def advance(self, layer: nn.Module) -> None:
        for index, hidden in enumerate(self.through(layer)):
            self.passes[index] = replace(self.passes[index], hidden=hidden.cpu())

    def logits(self) -> Logits:
        """Once it has passed every layer."""
        logits: Logits = {}
        for paused in self.passes:
            logits |= Launched(paused.branches, self.ends(*paused.upload(self.ends.device), PLAIN).cpu(), None).wait()
        return logits

    def _run(self, layer: nn.Module, paused: Paused) -> Tensor:
        x, batch = paused.upload(self.ends.device)
        x, update = layer(x, None, Context(batch, PLAIN, *self.ends.language_model.rotary(batch.positions)))
        return x + update

    def _plan(self, row: Row, planner: Planner) -> Plan:
        try:
            plan = planner.plan(parse_request(self.ends.config, **row.request))
        except RequestError as error:
            raise OnepassError(f"line {row.line}: {error}") from None
        for name, fault in plan.errors.items():
            raise OnepassError(f"line {row.line}: question {name!r}: {fault}")
        return plan

    def _embed(self, batch: Batch) -> Tensor:
        """What the backbone is handed: token embeddings, with the tower's outputs in the places of media."""
        handed: list[Tensor] = []
        with self.ends.language_model.register_forward_pre_hook(lambda _, inputs: handed.append(inputs[0])):
            Learner(self.ends, PLAIN, self.ends.dtype).logits(batch)
        return handed[0].cpu()
