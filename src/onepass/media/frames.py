"""A video given as frames."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
import torch

from onepass.media.clips import Resized, Wanted
from onepass.media.limits import Gate
from onepass.media.pictures import ImageInput, Picture, open_picture
from onepass.media.pixels import resize
from onepass.media.sampling import MAX_FPS, MIN_FPS, SAMPLE_FPS
from onepass.media.sources import Encoded
from onepass.media.workers import lanes_for, map_ahead

FrameSequence = np.ndarray | torch.Tensor | Sequence[ImageInput]


@dataclass(frozen=True, eq=False)
class Frames:
    """Frames with their rate: a uint8 RGB array [frames, height, width, 3], or a list of images of one size."""

    frames: FrameSequence
    fps: float = SAMPLE_FPS


VideoInput = Encoded | FrameSequence | Frames


class FrameClip:
    """A `Clip` of frames. Only those that get sampled are opened and hashed."""

    def __init__(self, medium: Frames, gate: Gate) -> None:
        frames, fps = medium.frames, medium.fps
        if not isinstance(frames, np.ndarray | torch.Tensor | list | tuple):
            raise gate.fault("format", f"must be a path, URL, bytes, array or list, not {type(frames).__name__}")
        if isinstance(frames, np.ndarray | torch.Tensor) and frames.ndim != 4:
            raise gate.fault("format", f"must be uint8 [frames, height, width, 3], not {list(frames.shape)}")
        if not len(frames):
            raise gate.fault("malformed", "has no frames")
        if not (issubclass(type(fps), Real) and MIN_FPS <= fps <= MAX_FPS):
            raise gate.fault("malformed", f"must have between {MIN_FPS} and {MAX_FPS} frames a second, not {fps!r}")
        self.fps = float(fps)
        gate.check_length(len(frames) / self.fps, len(frames))
        self.starts = np.arange(len(frames)) / self.fps
        self._frames = frames
        self._gate = gate
        self._pictures = {0: self._open(0)}
        self.size = self._pictures[0].size

    def digest(self, frames: Sequence[int]) -> bytes:
        return b"".join(self._picture(frame).digest for frame in frames)

    def read(self, wanted: Wanted) -> Generator[Resized]:
        def read_frame(frame: int) -> Resized:
            pixels = self._picture(frame).read()
            return frame, {size: resize(pixels, size) for size in wanted[frame]}

        yield from map_ahead(read_frame, sorted(wanted), lanes_for(len(wanted), self.size.pixels))

    def _open(self, frame: int) -> Picture:
        return open_picture(self._frames[frame], replace(self._gate, name=f"{self._gate.name}[{frame}]"))

    def _picture(self, frame: int) -> Picture:
        picture = self._pictures.get(frame) or self._open(frame)
        if picture.size != self.size:
            raise self._gate.fault("malformed", f"has frames of different sizes: frame {frame} is not like the first")
        self._pictures[frame] = picture
        return picture
