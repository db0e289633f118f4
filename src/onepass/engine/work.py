"""What the scheduler hands the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from onepass.media import Visual
from onepass.model.packed import PrefixMemory
from onepass.prompt.tokens import Segment


@dataclass(eq=False, slots=True)
class Sight:
    """One medium on its way through the tower: first pixels, then embeddings, so that it is encoded once."""

    key: bytes
    size: tuple[int, int]  # the height and width that the tower sees
    pixels: Tensor | None = None  # on the host, as `media.decode` gives them
    embeddings: Tensor | None = None  # [tokens, hidden], on the device

    @property
    def unseen_pixels(self) -> int:
        return 0 if self.pixels is None else len(self.pixels) * self.size[0] * self.size[1]


@dataclass(eq=False, slots=True)
class Shared:
    """What the branches of one tree share, across however many passes they take."""

    prefix: Segment | None
    sights: Mapping[Visual, Sight] = field(default_factory=dict)
    cache_key: bytes | None = None  # set if the prefix is worth caching
    memory: PrefixMemory | None = None  # set once the prefix has been run and kept

    def unseen(self) -> list[Sight]:
        """What the tower must encode before a branch can run."""
        return [sight for sight in self.sights.values() if sight.pixels is not None]

    @property
    def unread(self) -> int:
        """The tokens that a pass must spend before it can run a branch."""
        return self.prefix.length if self.prefix and not self.memory else 0


class Part(NamedTuple):
    """The branches of one tree that go in one pass."""

    shared: Shared
    branches: list[Segment]
    more: bool = False  # others follow in a later pass, so the prefix must be kept
