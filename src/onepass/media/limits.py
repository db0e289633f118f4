"""How large a medium may be, and how one is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from PIL.Image import DecompressionBombError

from onepass.errors import RequestError
from onepass.media.geometry import MAX_ASPECT_RATIO, Size


@dataclass(frozen=True)
class MediaLimits:
    """Bounds on one medium. The defaults admit a 200 MP photo and minutes of 8K video."""

    image_bytes: int = 512 << 20
    image_pixels: int = 256_000_000
    video_bytes: int = 16 << 30
    video_seconds: float = 3600.0
    video_frames: int = 1_000_000
    frame_pixels: int = 40_000_000


@dataclass(frozen=True)
class Gate:
    """Holds one named medium to its limits, and words its faults."""

    kind: Literal["image", "video"]
    name: str
    limits: MediaLimits

    @property
    def max_pixels(self) -> int:
        return self.limits.image_pixels if self.kind == "image" else self.limits.frame_pixels

    def fault(self, reason: str, cause: str) -> RequestError:
        return RequestError(f"{self.name} {cause}", f"{self.kind}_{reason}")

    def check_bytes(self, count: int) -> None:
        limit = self.limits.image_bytes if self.kind == "image" else self.limits.video_bytes
        if count > limit:
            raise self.fault("too_large", f"is larger than the limit of {limit:,} bytes")

    def check_size(self, size: Size) -> None:
        sides = f"is {size.width} x {size.height} pixels"
        if min(size) < 1:
            raise self.fault("malformed", sides)
        if size.pixels > self.max_pixels:
            raise self.fault("pixels", f"{sides}; the limit is {self.max_pixels:,} in all")
        if size.aspect_ratio > MAX_ASPECT_RATIO:
            raise self.fault("aspect_ratio", f"{sides}; one side may be at most {MAX_ASPECT_RATIO} times the other")

    def check_length(self, seconds: float = 0.0, frames: int = 0) -> None:
        if seconds > self.limits.video_seconds:
            raise self.fault("too_long", f"lasts {seconds:g} s; the limit is {self.limits.video_seconds:g} s")
        if frames > self.limits.video_frames:
            raise self.fault("too_long", f"has more than the limit of {self.limits.video_frames:,} frames")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Blames the medium for what a decoder raises. Pillow's parsers raise nearly every built-in type."""
        try:
            yield
        except RequestError:
            raise
        except DecompressionBombError as error:
            raise self.fault("pixels", f"has too many pixels for its format: {error}") from error
        except Exception as error:
            cause = getattr(error, "strerror", None) or str(error) or "its file may have been closed"
            raise self.fault("malformed", f"cannot be decoded: {cause}") from error
