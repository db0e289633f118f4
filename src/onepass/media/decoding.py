"""From visuals to their pixels, decoding each medium once."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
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
_STAGED_PIXELS = 16_000_000  # of one request: a 12 MP phone photo, in 64 MB of pinned memory

Decoded = tuple[Visual, torch.Tensor]
Stage = Callable[..., torch.Tensor]  # a shape to an empty uint8 tensor on the host


def decode(
    visuals: Sequence[Visual], stage: Stage | None = None, checkpoint: Callable[[], None] = lambda: None
) -> Generator[Decoded]:
    """Yields each visual once with its pixels, uint8 [frames, H, W, 3]: the images, then one video after another.

    A caller that resizes on a GPU gives `stage`, and gets the pixels in its tensors. A picture then comes as it was
    stored, for `Kernels.resize`, unless it is letterboxed or the pictures are large together. `checkpoint` is
    called for each frame of a video, and may raise to stop.
    """
    pictures: dict[Picture, list[Visual]] = defaultdict(list)
    clips: dict[Clip, list[Visual]] = defaultdict(list)
    for visual in dict.fromkeys(visuals):
        if isinstance(visual.origin, Picture):
            pictures[visual.origin].append(visual)
        else:
            clips[visual.origin].append(visual)
    lanes = lanes_for(len(pictures), max((picture.size.pixels for picture in pictures), default=1))
    unresized = stage is not None and sum(picture.size.pixels for picture in pictures) <= _STAGED_PIXELS
    allocate = stage or _allocate
    for decoded in map_ahead(lambda item: _decode_picture(*item, allocate, unresized), pictures.items(), lanes):
        yield from decoded
    for clip, of_clip in clips.items():
        yield from _decode_clip(clip, of_clip, allocate, checkpoint)


def _allocate(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def _decode_picture(picture: Picture, visuals: list[Visual], allocate: Stage, unresized: bool) -> list[Decoded]:
    fitted = fit_image(picture.size)
    as_stored = unresized and [visual.size for visual in visuals] == [fitted]
    if as_stored and picture.read_into:
        out = allocate(1, *picture.size, 4)
        picture.read_into(out.numpy()[0])
        return [(visuals[0], out)]
    pixels = picture.read() if as_stored else resize(picture.read(), fitted)
    decoded = []
    for visual in visuals:
        shown = pixels if visual.size == fitted else _centred(pixels, visual.size)
        out = allocate(1, *shown.shape)
        out.numpy()[0] = shown
        decoded.append((visual, out))
    return decoded


def _centred(pixels: Pixels, size: Size) -> Pixels:
    margins = [((outer - inner) // 2,) * 2 for outer, inner in zip((*size, 3), pixels.shape, strict=True)]
    return np.pad(pixels, margins, constant_values=_LETTERBOX_GREY)


def _decode_clip(
    clip: Clip, visuals: list[Visual], allocate: Stage, checkpoint: Callable[[], None]
) -> Iterator[Decoded]:
    """One sweep. Each frame is copied into its slots as it arrives, so only unfinished visuals take memory."""
    slots: dict[int, list[tuple[Visual, int]]] = defaultdict(list)
    for visual in visuals:
        for slot, frame in enumerate(visual.frames):
            slots[frame].append((visual, slot))
    unfinished: dict[Visual, torch.Tensor] = {}
    with closing(clip.read({frame: {visual.size for visual, _ in uses} for frame, uses in slots.items()})) as frames:
        for frame, resized in frames:
            checkpoint()
            for visual, slot in slots[frame]:
                if slot == 0:
                    unfinished[visual] = allocate(len(visual.frames), *visual.size, 3)
                unfinished[visual].numpy()[slot] = resized[visual.size]
                if slot == len(visual.frames) - 1:
                    yield visual, unfinished.pop(visual)
