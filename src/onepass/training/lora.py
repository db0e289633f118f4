"""Low-rank updates to the backbone's projections, attached from outside and merged before saving."""

import torch
from torch import Tensor, nn


class LowRank(nn.Module):
    """Adds `up @ down` to one projection. Projections that are merged in the network share one update."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        bound, device = linear.in_features**-0.5, linear.weight.device
        self.down = nn.Parameter(torch.empty(rank, linear.in_features).uniform_(-bound, bound).to(device))
        self.up = nn.Parameter(torch.zeros(linear.out_features, rank, device=device))
        self.hook = linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.addmm(inputs[0] @ self.down.T, self.up.T)


def attach(backbone: nn.Module, rank: int) -> None:
    for linear in [module for module in backbone.modules() if isinstance(module, nn.Linear)]:
        linear.low_rank = LowRank(linear, rank)


@torch.no_grad()
def merge(backbone: nn.Module) -> None:
    for linear in [module for module in backbone.modules() if isinstance(module, nn.Linear)]:
        if isinstance(update := getattr(linear, "low_rank", None), LowRank):
            linear.weight.copy_(linear.weight.float().addmm(update.up, update.down))
            update.hook.remove()
            del linear.low_rank
