"""What a video file and a sequence of frames have in common."""

from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from onepass.media.geometry import Size
from onepass.media.pixels import Pixels

Wanted = Mapping[int, Collection[Size]]  # frame number -> the sizes it is needed at
Resized = tuple[int, dict[Size, Pixels]]  # a frame's number, and its pixels at each of those sizes


class Clip(Protocol):
    size: Size  # upright
    fps: float
    starts: NDArray[np.float64]  # [frames]: the second at which each frame comes on screen

    def digest(self, frames: Sequence[int]) -> bytes:
        """Identifies the content that these frames are taken from."""

    def read(self, wanted: Wanted) -> Generator[Resized]:
        """The wanted frames in rising order, decoding only a bounded way ahead."""
