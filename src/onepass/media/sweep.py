"""Decoding chosen frames of a video file in one pass, on many threads.

A run is the stretch of packets from a keyframe to the last wanted frame that depends on it. Runs are independent, so
each gets a decoder of its own, and the packets between runs are never decoded. The caller's thread reads the file and
hands each run over in pieces of bounded weight; a second pool converts frames while the decoders go on.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from itertools import count, islice

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext

from onepass.media.clips import Resized, Wanted
from onepass.media.containers import new_decoder, open_stream, read_packets
from onepass.media.geometry import Size
from onepass.media.limits import Gate
from onepass.media.pixels import Pixels
from onepass.media.sources import Source
from onepass.media.timeline import MAX_REORDER, Timeline
from onepass.media.workers import CORES, decoder_threads, lanes_for, results_ahead, threads

_PIECE_BYTES = 24 << 20  # of packets, and of the resized frames they become

Convert = Callable[[av.VideoFrame, Collection[Size]], dict[Size, Pixels]]


@dataclass
class Run:
    first: int  # packet numbers, both included
    last: int
    pending: deque[int] = field(default_factory=deque)  # the wanted frames that have not come out yet
    decoder: VideoCodecContext | None = None
    latest: av.VideoFrame | None = None  # the last frame that came out
    counter: Iterator[int] = field(default_factory=count)

    def __len__(self) -> int:
        return self.last - self.first + 1


class FalseKeyframeError(Exception):
    """A decoder cannot start at a packet marked as a keyframe, as in a stream that refreshes the picture gradually."""


def plan_runs(timeline: Timeline, frames: list[int], keyframes: np.ndarray) -> list[Run]:
    """The runs that yield `frames`, which are in rising order."""
    lasts = timeline.packet_of[frames]
    latest = np.searchsorted(keyframes, lasts, side="right") - 1
    # In an open GOP, the frames shown just before a keyframe are stored after it but need the keyframe before.
    firsts = keyframes[np.maximum(latest - (timeline.frame_of[keyframes[latest]] > frames), 0)]
    # One packet more, unless it starts afresh: it may hold the frame's second field.
    extra = ~np.isin(lasts + 1, keyframes) if timeline.knows_order else MAX_REORDER
    lasts = np.minimum(lasts + extra, len(timeline.frame_of) - 1)
    runs: list[Run] = []
    for frame, first, last in zip(frames, firsts.tolist(), lasts.tolist(), strict=True):
        if not runs or first > runs[-1].last:
            runs.append(Run(first, last))
        runs[-1].last = max(runs[-1].last, last)
        runs[-1].pending.append(frame)
    return runs


@dataclass
class Sweep:
    source: Source
    gate: Gate
    timeline: Timeline
    size: Size
    wanted: Wanted
    convert: Convert

    def frames(self) -> Iterator[Resized]:
        remaining = deque(sorted(self.wanted))
        with decoder_threads() as budget:
            try:
                for resized in self._decode(plan_runs(self.timeline, list(remaining), self.timeline.keyframes), budget):
                    remaining.popleft()
                    yield resized
            except FalseKeyframeError:
                yield from self._decode(plan_runs(self.timeline, list(remaining), self.timeline.keyframes[:1]), budget)

    def _decode(self, runs: list[Run], budget: int) -> Iterator[Resized]:
        lanes = lanes_for(min(len(runs), budget), self.size.pixels)
        stop = threading.Event()
        with open_stream(self.source, self.gate) as stream, threads(lanes) as converters, threads(lanes) as decoders:

            def submit_pieces() -> Iterator[Future[list[Resized]]]:
                packets, position = read_packets(stream), 0
                packets_at_once = lanes * sum(map(len, runs)) / len(runs)
                for run in runs:
                    # Each run's share of the threads follows its length, so that runs end together.
                    share = max(1, min(CORES, round(budget * len(run) / packets_at_once)))
                    piece = None
                    own = islice(packets, run.first - position, run.last + 1 - position)
                    for batch, is_last in self._pieces(run, own):
                        piece = decoders.submit(self._decode_piece, run, batch, is_last, piece, share, converters, stop)
                        yield piece
                    position = run.last + 1

            try:
                for resized in results_ahead(submit_pieces(), lanes + 1):
                    yield from resized
            finally:
                stop.set()

    def _pieces(self, run: Run, packets: Iterator[av.Packet]) -> Iterator[tuple[list[av.Packet], bool]]:
        batch, weight = [], 0
        for number, packet in zip(range(run.first, run.last + 1), packets, strict=True):
            # Decoders carry a packet's timestamp to its frame, so the frame comes out labelled with its number.
            packet.pts = frame = int(self.timeline.frame_of[number])
            batch.append(packet)
            weight += packet.size + sum(3 * size.pixels for size in self.wanted.get(frame, ()))
            if weight >= _PIECE_BYTES or number == run.last:
                yield batch, number == run.last
                batch, weight = [], 0

    def _decode_piece(
        self,
        run: Run,
        packets: list[av.Packet],
        is_last: bool,
        previous: Future[list[Resized]] | None,
        share: int,
        converters: Executor,
        stop: threading.Event,
    ) -> list[Resized]:
        if previous is not None:
            previous.result()  # it was queued first, so it is running or done
        converting: dict[int, Future[dict[Size, Pixels]]] = {}
        for number, frame in self._wanted_frames(run, packets, is_last, share, stop):
            if converting:  # one full-size frame waits at most
                next(reversed(converting.values())).result()
            converting[number] = converters.submit(self.convert, frame, self.wanted[number])
        return [(number, future.result()) for number, future in converting.items()]

    def _wanted_frames(
        self, run: Run, packets: list[av.Packet], is_last: bool, share: int, stop: threading.Event
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """A wanted packet that gives no frame, as a hidden or repeated one does, shows the frame before it."""
        if run.decoder is None:
            run.decoder = new_decoder(self.source, self.gate, share)
            # Where an H.264 stream does not state the depth, a new decoder learns it by losing a frame.
            run.decoder.reorder_depth = max(run.decoder.reorder_depth, self.timeline.reorder_depth)
        decoder = run.decoder
        # Not in HEVC, where higher temporal layers refer to "non-reference" frames.
        may_skip = decoder.name == "h264" and self.timeline.knows_order
        for packet in [*packets, None] if is_last else packets:
            if stop.is_set():
                return
            if packet is not None and may_skip:
                decoder.skip_frame = "DEFAULT" if packet.pts in self.wanted else "NONREF"
            for frame in decoder.decode(packet):
                if not self.timeline.knows_order:
                    frame.pts = next(run.counter)
                if frame.pts is None or frame.pts < 0:
                    continue
                if run.latest is None and frame.pts > run.pending[0]:
                    self._check_first_run(run)
                while run.pending and run.pending[0] <= frame.pts:
                    number = run.pending.popleft()
                    yield number, frame if number == frame.pts else run.latest or frame
                run.latest = frame
        if is_last:
            latest, run.latest, run.decoder = run.latest, None, None
            if latest is None:
                self._check_first_run(run)
                raise self.gate.fault("malformed", f"cannot be decoded at frame {run.pending[0]}")
            yield from ((number, latest) for number in run.pending)

    def _check_first_run(self, run: Run) -> None:
        if run.first != self.timeline.keyframes[0]:
            raise FalseKeyframeError
