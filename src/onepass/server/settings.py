"""What an operator can set. Each field of `Limits` is a flag of `onepass serve`, and is shown by `/v1/models`."""

from dataclasses import dataclass, field
from typing import Any

MIB = 1 << 20


def _limit(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Limits:
    max_request_bytes: int = _limit(256 * MIB, "of a body, before and after decompression")
    max_request_tokens: int = _limit(2 * MIB, "of all the prompts of a request")
    max_questions: int = _limit(1024, "in a request, or in a whole batch")
    max_media: int = _limit(256, "images, videos and assets in a request, or in a whole batch")
    max_image_pixels: int = _limit(64_000_000, "of an image")
    max_frame_pixels: int = _limit(4096 * 2304, "of a video's frame")
    max_video_seconds: float = _limit(300.0, "of a video")
    max_queued_requests: int = _limit(1024, "requests in progress; more get 429")
    max_queued_tokens: int = _limit(4 * MIB, "tokens in progress; more get 429")
    max_queued_bytes: int = _limit(2048 * MIB, "bytes of bodies in progress; more get 429")
    request_seconds: float = _limit(300.0, "time for a request, its upload included")
    stall_seconds: float = _limit(120.0, "time without progress after which the engine counts as dead")
    drain_seconds: float = _limit(25.0, "time that requests in progress get after SIGTERM")


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8899
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    aliases: tuple[str, ...] = ()
    limits: Limits = Limits()
