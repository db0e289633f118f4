"""An opened video, and what the tower sees of it."""

import numpy as np

from onepass.media.clips import Clip
from onepass.media.files import FileClip
from onepass.media.frames import FrameClip, Frames, VideoInput
from onepass.media.geometry import fit_frames
from onepass.media.limits import Gate, MediaLimits
from onepass.media.sampling import pair_times, sample_frames, window_frames
from onepass.media.sources import ENCODED_TYPES, open_source
from onepass.media.visual import Visual

_CLOCK_SLACK = 0.005  # seconds that a frame may be late: containers round timestamps, and cameras jitter


class Video:
    def __init__(self, clip: Clip) -> None:
        self.clip = clip
        self.seconds = len(clip.starts) / clip.fps
        self._sample: Visual | None = None
        self._windows: dict[int, list[Visual]] = {}

    def sample(self) -> Visual:
        """The frames that decision questions see."""
        if self._sample is None:
            frames = sample_frames(len(self.clip.starts), self.clip.fps)
            self._sample = self._visual(frames, pair_times(frames, self.clip.fps))
        return self._sample

    def windows(self, rate: int) -> list[Visual]:
        """The windows that Track and Box `at` see, with `rate` moments a second."""
        if rate not in self._windows:
            self._windows[rate] = [
                self._visual(self._on_screen(frames), pair_times(frames, self.clip.fps))
                for frames in window_frames(len(self.clip.starts), self.clip.fps, rate)
            ]
        return self._windows[rate]

    def _on_screen(self, frames: list[int]) -> list[int]:
        """The frames showing at the times frame / fps. They are the same frames unless the rate varies."""
        times = np.array(frames) / self.clip.fps + min(_CLOCK_SLACK, 0.5 / self.clip.fps)
        return (np.searchsorted(self.clip.starts, times, side="right") - 1).tolist()

    def _visual(self, frames: list[int], times: tuple[float, ...]) -> Visual:
        size = fit_frames(self.clip.size, len(frames))
        return Visual(self.clip, self.clip.digest(frames), size, tuple(frames), times)


def open_video(medium: VideoInput, name: str, limits: MediaLimits) -> Video:
    """Checks, indexes and hashes a video. `name` is what errors call it, such as `videos[0]`."""
    gate = Gate("video", name, limits)
    with gate.reading():
        if isinstance(medium, ENCODED_TYPES):
            return Video(FileClip(open_source(medium, gate), gate))
        return Video(FrameClip(medium if isinstance(medium, Frames) else Frames(medium), gate))
