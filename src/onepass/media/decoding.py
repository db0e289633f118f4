"""From visuals to their pixels, decoding each medium once."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch

from onepass.media.clips import Clip
from onepass.media.geometry import Size, fit_image
from onepass.media.pictures import Picture
from onepass.media.pixels import Pixels, resize
from onepass.media.visual import Visual
from onepass.media.workers import lanes_for, map_ahead

_LETTERBOX_GREY = 238

Decoded = tuple[Visual, torch.Tensor]


def decode(visuals: Sequence[Visual]) -> Generator[Decoded]:
    """Yields each visual once with its pixels, uint8 [frames, H, W, 3]: the images, then one video after another."""
    pictures: dict[Picture, list[Visual]] = defaultdict(list)
    clips: dict[Clip, list[Visual]] = defaultdict(list)
    for visual in dict.fromkeys(visuals):
        if isinstance(visual.origin, Picture):
            pictures[visual.origin].append(visual)
        else:
            clips[visual.origin].append(visual)
    lanes = lanes_for(len(pictures), max((picture.size.pixels for picture in pictures), default=1))
    for decoded in map_ahead(lambda picture: _decode_picture(picture, pictures[picture]), pictures, lanes):
        yield from decoded
    for clip, of_clip in clips.items():
        yield from _decode_clip(clip, of_clip)


def _decode_picture(picture: Picture, visuals: list[Visual]) -> list[Decoded]:
    original = picture.read()
    fitted = resize(original, fit_image(picture.size))
    decoded = []
    for visual in visuals:
        pixels = fitted
        if fitted is original or fitted.shape[:2] != visual.size:  # the original is read-only, or the caller's
            pixels = _centred(fitted, visual.size)
        decoded.append((visual, torch.from_numpy(np.ascontiguousarray(pixels))[None]))
    return decoded


def _centred(pixels: Pixels, size: Size) -> Pixels:
    margins = [((outer - inner) // 2,) * 2 for outer, inner in zip((*size, 3), pixels.shape, strict=True)]
    return np.pad(pixels, margins, constant_values=_LETTERBOX_GREY)


def _decode_clip(clip: Clip, visuals: list[Visual]) -> Iterator[Decoded]:
    """One sweep. Each frame is copied into its slots as it arrives, so only unfinished visuals take memory."""
    slots: dict[int, list[tuple[Visual, int]]] = defaultdict(list)
    for visual in visuals:
        for slot, frame in enumerate(visual.frames):
            slots[frame].append((visual, slot))
    unfinished: dict[Visual, Pixels] = {}
    with closing(clip.read({frame: {visual.size for visual, _ in uses} for frame, uses in slots.items()})) as frames:
        for frame, resized in frames:
            for visual, slot in slots[frame]:
                if slot == 0:
                    unfinished[visual] = np.empty((len(visual.frames), *visual.size, 3), np.uint8)
                unfinished[visual][slot] = resized[visual.size]
                if slot == len(visual.frames) - 1:
                    yield visual, torch.from_numpy(unfinished.pop(visual))
