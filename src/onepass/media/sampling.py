"""Which frames of a clip the checkpoints read."""

from collections.abc import Sequence

import numpy as np

MAX_FRAMES = 32  # in the plain sample, and in a window
MIN_FRAMES = 4
SAMPLE_FPS = 2
MIN_FPS, MAX_FPS = 0.1, 1000


def sample_frames(total: int, fps: float) -> list[int]:
    """The plain sample: frames spread evenly from the first to the last."""
    count = min(max(int(total / fps * SAMPLE_FPS), MIN_FRAMES), MAX_FRAMES, total)
    return _padded(np.linspace(0, total - 1, count).round().astype(int).tolist(), least=2)


def window_frames(total: int, fps: float, rate: int) -> list[list[int]]:
    """The frames of each window, for `rate` moments a second."""
    step = fps / (2 * rate)
    frames = [min(total - 1, round(k * step)) for k in range(max(1, int(total / step)))]
    return [_padded(frames[start : start + MAX_FRAMES], MIN_FRAMES) for start in range(0, len(frames), MAX_FRAMES)]


def pair_times(frames: Sequence[int], fps: float) -> tuple[float, ...]:
    return tuple((first / fps + second / fps) / 2 for first, second in zip(frames[::2], frames[1::2], strict=True))


def _padded(frames: list[int], least: int) -> list[int]:
    """Repeats the last frame up to an even count of at least `least`."""
    return frames + frames[-1:] * max(least - len(frames), len(frames) % 2)
