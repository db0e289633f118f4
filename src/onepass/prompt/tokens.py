"""Tokenized prompts, as the scheduler and the engine take them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onepass.media import Visual
from onepass.prompt.vocabulary import Ids


@dataclass(eq=False, slots=True)
class Span:
    """A run of tokens. Prompts share spans, so a state is held once however many questions read it."""

    ids: Ids

    @property
    def advance(self) -> int:
        """How far it moves the position counter."""
        return len(self.ids)


@dataclass(eq=False, slots=True)
class MediaSpan(Span):
    visual: Visual
    pads: Ids  # the indices of the tokens that the tower's output replaces
    positions: Ids  # [tokens, 3], from the span's start

    @property
    def advance(self) -> int:
        return int(self.positions[-1, 0]) + 1  # it ends with a text token


class Segment:
    """A prefix, a branch on a prefix, or a whole prompt."""

    __slots__ = ("length", "position", "readouts", "spans")

    def __init__(self, spans: Sequence[Span], position: int = 0, readouts: Sequence[int] = ()) -> None:
        self.spans = spans
        self.position = position  # of its first token
        self.readouts = readouts  # the tokens to read, as negative indices
        self.length = sum([len(span.ids) for span in spans])

    def media(self) -> Iterator[MediaSpan]:
        return (span for span in self.spans if isinstance(span, MediaSpan))

    def digest(self) -> bytes:
        """Equal only for segments with the same tokens and the same media."""
        ids = np.concatenate([span.ids for span in self.spans])
        keys = [span.visual.key for span in self.media()]
        return hashlib.sha256(b"".join([self.length.to_bytes(8), ids.tobytes(), *keys])).digest()


@dataclass(eq=False, slots=True)
class Tree:
    """Branches that read one prefix. A model that does not read once has no prefix: each branch is a whole prompt."""

    prefix: Segment | None
    branches: list[Segment]
    started: float | None = None  # `time.monotonic()` when the scheduler first put it in a pass

    @property
    def tokens(self) -> int:
        return sum([branch.length for branch in self.branches], self.prefix.length if self.prefix else 0)
