"""Optimizer steps, in one process or in several."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.optim import Optimizer

from onepass.training.batch import Batch
from onepass.training.learner import Learner

MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Each process adds up the gradients of its own passes, however many they are, and all meet once a step."""

    def __init__(self, learner: Learner, optimizers: Sequence[Optimizer]) -> None:
        self.learner, self.optimizers = learner, optimizers
        self.weights = {name: weight for name, weight in learner.named_parameters() if weight.requires_grad}
        self._peak_rates = [group["lr"] for group in self._groups()]
        # The gradients are views of one tensor, so that sharing, scaling and clearing them are one operation each.
        sizes = [weight.numel() for weight in self.weights.values()]
        self._gradients = torch.zeros(sum(sizes), device=learner.network.device)
        for weight, own in zip(self.weights.values(), self._gradients.split(sizes), strict=True):
            weight.grad = own.as_strided(weight.shape, weight.stride())

    def step(self, batches: Iterable[Batch], rate: float) -> Tensor:
        """One update at `rate` times the peak learning rates. Returns the mean loss, without waiting for the device."""
        self._gradients.zero_()
        loss, prompts = self._run(batches)
        _sum_over_processes(self._gradients)
        norm = self._gradients.norm() / prompts
        self._gradients.mul_((MAX_GRADIENT_NORM / norm).clamp(max=1) / prompts)
        for group, peak in zip(self._groups(), self._peak_rates, strict=True):
            group["lr"] = peak * rate
        for optimizer in self.optimizers:
            optimizer.step()
        return torch.where(norm.isfinite(), loss / prompts, torch.nan)

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        loss, prompts = self._run(batches)
        return float(loss / prompts)

    def copy_weights(self) -> dict[str, Tensor]:
        """The trainable weights, on the host."""
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def state_dict(self) -> dict[str, Any]:
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        return {"weights": weights, "optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_weights(state["weights"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def _run(self, batches: Iterable[Batch]) -> Tensor:
        """The summed loss and the number of prompts, of all processes."""
        totals = self._gradients.new_zeros(2)
        for batch in batches:
            loss = self.learner(batch)
            if torch.is_grad_enabled():
                loss.backward()
            totals[0] += loss.detach()
            totals[1] += batch.prompts
        _sum_over_processes(totals)
        return totals

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]


def _sum_over_processes(tensor: Tensor) -> None:
    if distributed.is_initialized():
        distributed.all_reduce(tensor)
