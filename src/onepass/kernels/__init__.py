"""The operations of the network: `plain` in PyTorch for any device, `fused` in Triton for GPUs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from onepass.kernels import plain
from onepass.kernels.operand import Operand
from onepass.kernels.resize import resize


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation. `plain` documents them, and is what any other is tested against."""

    look_up: Callable[..., Tensor]
    project: Callable[..., Tensor]
    add_norm: Callable[..., tuple[Tensor, Operand]]
    swiglu: Callable[..., Operand]
    rotate: Callable[..., Tensor]
    attend: Callable[..., Tensor]
    delta_rule: Callable[..., tuple[Tensor, Tensor]]
    resize: Callable[..., Tensor]


PLAIN = Kernels(
    plain.look_up, plain.project, plain.add_norm, plain.swiglu, plain.rotate, plain.attend, plain.delta_rule, resize
)
