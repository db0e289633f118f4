"""A video given as a file."""

import struct
from collections.abc import Collection, Generator, Sequence

import av
import numpy as np
import PIL.Image
from PIL.Image import Transpose

from onepass.media.clips import Resized, Wanted
from onepass.media.colour import to_bgr
from onepass.media.containers import new_decoder, open_stream, read_packets
from onepass.media.geometry import Size
from onepass.media.limits import Gate
from onepass.media.pixels import Pixels, resize, turned_size, visible_pixels
from onepass.media.sources import Source
from onepass.media.sweep import Sweep
from onepass.media.timeline import read_timeline, stated_seconds
from onepass.media.workers import threads

# By the signs of a display matrix's a, b, c, d, which show the pixel (x, y) at (ax + cy, bx + dy).
_MATRIX_TURNS = {
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (0, -1, 1, 0): Transpose.ROTATE_90,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
}


class FileClip:
    """A `Clip` in a container. It holds no file or decoder between calls."""

    def __init__(self, source: Source, gate: Gate) -> None:
        self.source = source
        self.gate = gate
        with open_stream(source, gate) as stream, threads(2) as pool:
            if (header := stream.codec_context).width and header.height:
                gate.check_size(Size(header.height, header.width))
            gate.check_length(stated_seconds(stream))
            digest, first_frame = pool.submit(source.digest), pool.submit(self._describe_first_frame)
            self.timeline = read_timeline(stream, gate)
            self.size, self._turn = first_frame.result()
            gate.check_size(self.size)
            self._digest = digest.result()
        self.fps = self.timeline.fps
        self.starts = self.timeline.starts

    def digest(self, frames: Sequence[int]) -> bytes:
        return self._digest

    def read(self, wanted: Wanted) -> Generator[Resized]:
        with self.gate.reading():
            yield from Sweep(self.source, self.gate, self.timeline, self.size, wanted, self._convert).frames()

    def _describe_first_frame(self) -> tuple[Size, Transpose | None]:
        """The upright size and the turn that gives it. PyAV shows the rotation tag only on a decoded frame."""
        decoder = new_decoder(self.source, self.gate, threads=1)
        decoder.options |= {"skip_loop_filter": "all", "flags2": "showall"}  # any picture will do
        with open_stream(self.source, self.gate) as stream:
            packet = next((packet for packet in read_packets(stream) if packet.is_keyframe), None)
            # A copy has no discard flag, which an edit list puts on a keyframe that lies before its start.
            frames = [] if packet is None else decoder.decode(av.Packet(bytes(packet))) or decoder.decode(None)
        if not frames:
            raise self.gate.fault("malformed", "cannot be decoded: its first frame is damaged")
        turn = None
        if matrix := frames[0].side_data.get("DISPLAYMATRIX"):
            a, b, _, c, d = np.sign(struct.unpack_from("5i", matrix)).tolist()
            turn = _MATRIX_TURNS.get((a, b, c, d))
        return turned_size(Size(frames[0].height, frames[0].width), turn), turn

    def _convert(self, frame: av.VideoFrame, sizes: Collection[Size]) -> dict[Size, Pixels]:
        pixels = to_bgr(frame)
        if self._turn is not None:
            pixels = visible_pixels(PIL.Image.fromarray(pixels), self._turn)
        return {size: np.ascontiguousarray(resize(pixels, size)[..., ::-1]) for size in sizes}
