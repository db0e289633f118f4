"""The packed pass: the one input record of the backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from onepass.kernels.layout import Layout


@dataclass(eq=False)
class PrefixMemory:
    """What a parent hands its children, kept so that they can run in a later pass."""

    length: int
    # By layer: keys and values [length, heads, size], or a tail [1, taps - 1, channels] and a state [1, heads, ...].
    layers: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.layers for tensor in pair)


@dataclass(frozen=True)
class Pass:
    ids: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens, 3]: time, height, width
    tail_rows: Tensor  # int32 [roots * (taps - 1)]: the last rows of each root
    layout: Layout
    recalled: Sequence[PrefixMemory] = ()  # parents from earlier passes, in slot order
    kept: Mapping[int, PrefixMemory] = field(default_factory=dict)  # by root: blank memories for this pass to fill
