"""A still picture from any input: its upright size and digest at once, its pixels on demand."""

import hashlib
import struct
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
import PIL.Image
import torch
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    IcoImagePlugin,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)
from PIL.Image import Transpose

from onepass.media.geometry import Size
from onepass.media.limits import Gate
from onepass.media.pixels import Pixels, turned_size, visible_pixels
from onepass.media.sources import ENCODED_TYPES, Encoded, Source, open_source

ImageInput = Encoded | PIL.Image.Image | np.ndarray | torch.Tensor

# Pillow's other formats are rarely wanted, and one of them (EPS) runs an outside program.
_READERS = (
    JpegImagePlugin.JpegImageFile,
    PngImagePlugin.PngImageFile,
    WebPImagePlugin.WebPImageFile,
    AvifImagePlugin.AvifImageFile,
    GifImagePlugin.GifImageFile,
    BmpImagePlugin.BmpImageFile,
    TiffImagePlugin.TiffImageFile,
    IcoImagePlugin.IcoImageFile,
)
_EXIF_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
# Concurrent requests may share a PIL image that has not read its file yet. Its address picks one of these.
_LOADING_LOCKS = [threading.Lock() for _ in range(61)]


@dataclass(frozen=True, eq=False)
class Picture:
    size: Size
    digest: bytes
    read: Callable[[], Pixels]
    read_into: Callable[[Pixels], None] | None = None  # fills [H, W, 4] with no copy, where the file allows


def open_picture(medium: ImageInput, gate: Gate) -> Picture:
    with gate.reading():
        if isinstance(medium, ENCODED_TYPES):
            return _from_source(open_source(medium, gate), gate)
        if isinstance(medium, PIL.Image.Image):
            gate.check_size(Size(medium.height, medium.width))
            with _LOADING_LOCKS[id(medium) % len(_LOADING_LOCKS)]:
                medium.load()
                turn = _exif_turn(medium)
            return _from_array(visible_pixels(medium, turn), gate)
        if isinstance(medium, torch.Tensor):
            return _from_array(medium.numpy(force=True), gate)
        if isinstance(medium, np.ndarray):
            return _from_array(medium, gate)
    raise gate.fault("format", f"must be a path, URL, bytes, PIL image or array, not {type(medium).__name__}")


def _from_array(array: np.ndarray, gate: Gate) -> Picture:
    if array.dtype != np.uint8 or array.shape[2:] != (3,):
        raise gate.fault("format", f"must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}")
    size = Size(*array.shape[:2])
    gate.check_size(size)
    pixels = np.array(array, order="C")  # a copy: the caller may refill its buffer before the pixels are read
    # Hashed twice, so that no file has the digest of an array.
    digest = hashlib.blake2s(repr(size).encode() + hashlib.sha256(pixels.data).digest()).digest()
    return Picture(size, digest, lambda: pixels)


def _from_source(source: Source, gate: Gate) -> Picture:
    with source.open() as file:
        image = _read_header(file, gate)
        turn = _exif_turn(image)
    size = turned_size(Size(image.height, image.width), turn)
    gate.check_size(size)
    as_stored = image.format == "JPEG" and image.mode == "RGB" and turn is None
    read_into = partial(_read_into, source, gate) if as_stored else None
    return Picture(size, source.digest(), partial(_read_pixels, source, turn, gate), read_into)


def _read_pixels(source: Source, turn: Transpose | None, gate: Gate) -> Pixels:
    with gate.reading(), source.open() as file:
        return visible_pixels(_read_header(file, gate), turn)


def _read_into(source: Source, gate: Gate, out: Pixels) -> None:
    """Pillow keeps RGB in four bytes a pixel, and decodes into the memory that an image already has."""
    with gate.reading(), source.open() as file:
        image = _read_header(file, gate)
        image.im = memory = PIL.Image.frombuffer("RGBX", image.size, out, "raw", "RGBX", 0, 1).im
        image.load()
    assert image.im is memory, "Pillow decoded the picture somewhere else"


def _read_header(file: BinaryIO, gate: Gate) -> PIL.Image.Image:
    """`PIL.Image.open` without its process-wide pixel limit, which would refuse a 200 MP photo."""
    signature = file.read(16)
    file.seek(0)
    for reader in _READERS:
        _, accepts = PIL.Image.OPEN[reader.format]
        if accepts and accepts(signature) is True:
            return reader(file)
    raise gate.fault("format", f"is in none of the formats {', '.join(reader.format for reader in _READERS)}")


def _exif_turn(image: PIL.Image.Image) -> Transpose | None:
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    try:
        # The base method reads the header alone; PNG's own decodes every pixel to look behind them.
        return _EXIF_TURNS.get(PIL.Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # viewers show a photo with broken EXIF as it is stored
        return None
