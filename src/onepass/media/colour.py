"""From a decoded frame to 8-bit colour, as OpenCV does it for the checkpoints' runtime."""

import threading
from functools import lru_cache
from typing import cast

import av
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from onepass.media.pixels import Pixels

_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE_GAMUTS = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)


def to_bgr(frame: av.VideoFrame) -> Pixels:
    """[H, W, 3]. BGR and bicubic are OpenCV's choices; beyond 8 bits or at odd sizes, others give other values."""
    curve = ColorTrc.BT709 if frame.color_trc in _HDR_CURVES else None
    gamut = ColorPrimaries.BT709 if frame.color_primaries in _WIDE_GAMUTS else None
    if curve is None and gamut is None:
        return cast(Pixels, frame.to_ndarray(format="bgr24", interpolation="BICUBIC", threads=1))
    colours = frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range
    lock, mapper = _tone_mapper(frame.format.name, frame.width, frame.height, colours)
    with lock:
        mapped = mapper.reformat(
            frame, format="bgr24", interpolation="BICUBIC", dst_color_trc=curve, dst_color_primaries=gamut
        )
    return cast(Pixels, mapped.to_ndarray())


@lru_cache(maxsize=4)
def _tone_mapper(*kind_of_frame: object) -> tuple[threading.Lock, VideoReformatter]:
    """Kept between frames and clips, because its colour table takes seconds of CPU time to build."""
    return threading.Lock(), VideoReformatter()
