"""One input of the vision tower, described without its pixels."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property

from onepass.media.clips import Clip
from onepass.media.geometry import TOKEN_SIDE, Size
from onepass.media.pictures import Picture


@dataclass(frozen=True, eq=False)
class Visual:
    """An image, its letterbox, a video's plain sample or one of its windows."""

    origin: Picture | Clip = field(repr=False)
    digest: bytes = field(repr=False)  # of the origin's content
    size: Size  # of the pixels that `decode` gives
    frames: tuple[int, ...] = ()  # a video's source frames, in rising order
    times: tuple[float, ...] | None = None  # the second of each frame pair; None for an image

    @cached_property
    def key(self) -> bytes:
        """Equal only for visuals with equal pixels and times. A letterbox differs from its picture in size."""
        return hashlib.sha256(repr((self.digest, self.size, self.frames, self.times)).encode()).digest()

    @property
    def rows(self) -> int:
        return self.size.height // TOKEN_SIDE

    @property
    def columns(self) -> int:
        return self.size.width // TOKEN_SIDE

    @property
    def tokens(self) -> int:
        return self.rows * self.columns * (len(self.times) if self.times else 1)
