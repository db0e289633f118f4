"""The sizes at which the checkpoints read pictures and frames."""

import math
from fractions import Fraction
from typing import NamedTuple

TOKEN_SIDE = 32  # pixels: 2 x 2 patches of 16
MAX_ASPECT_RATIO = 200


class Size(NamedTuple):
    height: int
    width: int

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def aspect_ratio(self) -> float:
        return max(self) / min(self)


def fit(size: Size, least: int | Fraction, most: int) -> Size:
    """The nearest size in whole tokens whose area is about within the bounds."""
    rounded = Size(*(round(side / TOKEN_SIDE) * TOKEN_SIDE for side in size))
    if rounded.pixels > most:
        shrink = math.sqrt(size.pixels / most)
        return Size(*(max(1, math.floor(side / shrink / TOKEN_SIDE)) * TOKEN_SIDE for side in size))
    if rounded.pixels < least:
        grow = math.sqrt(least / size.pixels)
        return Size(*(math.ceil(side * grow / TOKEN_SIDE) * TOKEN_SIDE for side in size))
    return rounded


def fit_image(size: Size) -> Size:
    return fit(size, 65_536, 1_638_400)


def fit_frames(size: Size, count: int) -> Size:
    """The size of each of `count` frames. The lower bound is on all of them together."""
    if min(size) < TOKEN_SIDE:
        scale = TOKEN_SIDE / min(size)
        size = Size(*(int(side * scale) for side in size))
    return fit(size, Fraction(4096, count), 200_704)


def fit_letterbox(size: Size) -> Size:
    """`fit_image`, with the short side of a strip brought to 8 tokens: boxes on fewer are confidently wrong."""
    fitted = fit_image(size)
    return Size(*(max(side, 8 * TOKEN_SIDE) for side in fitted)) if size.aspect_ratio >= 4 else fitted
