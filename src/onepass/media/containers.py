"""Opening a video file with FFmpeg, confined to that file's own bytes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from onepass.media.limits import Gate
from onepass.media.sources import Source

_CONFINED = {
    "format_whitelist": "mov,matroska,mpegts,mpeg,avi,flv,asf,ogg,gif",  # no playlists, scripts or image sequences
    "protocol_whitelist": "none",  # and whatever a file refers to cannot be opened
}
_FORMATS = "MP4, QuickTime, WebM, Matroska, MPEG-TS, MPEG-PS, AVI, FLV, WMV, Ogg, GIF"
_READ_BYTES = 256 << 10  # each read calls back into Python, and so waits for the GIL
_MATROSKA = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = re.compile(_MATROSKA + b".*?\x18\x53\x80\x67(.{8})", re.DOTALL)


@contextmanager
def open_stream(source: Source, gate: Gate) -> Iterator[VideoStream]:
    """The file's first moving picture."""
    with source.open() as file:
        head = file.read(128)
        file.seek(0)
        if _stated_bytes(head) > source.byte_count:
            raise gate.fault("malformed", "is cut short")
        try:
            # Without skip_frame, FFmpeg decodes frames only to describe the streams.
            container = av.open(
                file, "r", options={"skip_frame": "all"}, container_options=_CONFINED, buffer_size=_READ_BYTES
            )
        except av.FFmpegError as error:
            if head[4:8] == b"ftyp" or head.startswith(_MATROSKA):
                raise gate.fault("malformed", "is damaged or cut short: its header cannot be read") from error
            raise gate.fault("format", f"is in none of the formats {_FORMATS}") from error
        with container:
            stream = next((s for s in container.streams.video if not s.disposition & Disposition.attached_pic), None)
            if stream is None:
                raise gate.fault("format", "has no video stream")
            if not stream.codec_context:
                raise gate.fault("format", "uses a video codec that FFmpeg cannot decode")
            if len(entries := stream.index_entries) and entries[-1].pos + entries[-1].size > source.byte_count:
                raise gate.fault("malformed", "is cut short")
            yield stream


def read_packets(stream: VideoStream) -> Iterator[av.Packet]:
    """The stream's packets in decoding order, without the empty ones that would flush a decoder."""
    return (packet for packet in cast(InputContainer, stream.container).demux(stream) if packet.size)


def new_decoder(source: Source, gate: Gate, threads: int) -> VideoCodecContext:
    """A decoder of its own for the file's stream. Opening the file is the one way to get all its parameters."""
    with open_stream(source, gate) as stream:
        decoder = stream.codec_context
    decoder.thread_type = "AUTO"
    decoder.thread_count = threads
    # A stream can outgrow its header. The margin is for the padding that decoders add.
    decoder.options = {"max_pixels": str(min(2 * gate.max_pixels + 65_536, 2**31 - 1))}
    return decoder


def _stated_bytes(head: bytes) -> int:
    """The length that an AVI or Matroska file gives itself, or 0. FFmpeg reads either silently up to a cut."""
    if head[:4] == b"RIFF" and head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        return 8 + int.from_bytes(head[4:8], "little")
    if segment := _MATROSKA_SEGMENT.match(head):
        width = 9 - segment[1][0].bit_length()  # bytes of a variable-length integer, which has 7 bits in each
        unknown = (1 << 7 * width) - 1  # what a live recording states
        length = int.from_bytes(segment[1][:width]) & unknown
        return 0 if length == unknown else segment.start(1) + width + length
    return 0
