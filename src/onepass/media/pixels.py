"""Operations on uint8 RGB pixels, [H, W, 3].

Copies go through NumPy: one through PyTorch would start a team of OpenMP threads under every decoding thread.
"""

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from PIL.Image import Transpose

from onepass.kernels import PLAIN
from onepass.media.geometry import Size

Pixels = NDArray[np.uint8]

_SWAPS_SIDES = (Transpose.TRANSPOSE, Transpose.TRANSVERSE, Transpose.ROTATE_90, Transpose.ROTATE_270)


def resize(pixels: Pixels, size: Size) -> Pixels:
    """Returns `pixels` itself when it has that size."""
    if pixels.shape[:2] == size:
        return pixels
    # DLPack shares a read-only array, as Pillow's are, without a warning.
    return PLAIN.resize(torch.from_dlpack(np.ascontiguousarray(pixels)), *size).numpy()


def turned_size(size: Size, turn: Transpose | None) -> Size:
    return Size(size.width, size.height) if turn in _SWAPS_SIDES else size


def visible_pixels(image: PIL.Image.Image, turn: Transpose | None) -> Pixels:
    """What a person sees: upright, 8 bits deep, with transparency laid on white."""
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip; it scales 16-bit colour itself
        image = PIL.Image.fromarray(((np.asarray(image, np.int32).clip(0, 65535) + 128) // 257).astype(np.uint8))
    if image.mode == "F" and np.asarray(image).max() <= 1:  # floats run to 1 or to 255, and nothing says which
        image = image.point(lambda value: value * 255 + 0.5)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = PIL.Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.asarray(image if turn is None else image.transpose(turn))
