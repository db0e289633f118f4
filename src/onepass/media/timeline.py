"""Where every frame of a video file is, and when it shows, from its packets and without decoding them."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.video.stream import VideoStream
from numpy.typing import NDArray

from onepass.media.containers import read_packets
from onepass.media.limits import Gate
from onepass.media.sampling import MAX_FPS, MIN_FPS

MAX_REORDER = 16  # frames, in H.264 and HEVC
_FALLBACK_FPS = 24.0


@dataclass(frozen=True)
class Timeline:
    """Packets are numbered in decoding order and frames in showing order; B-frames make the two differ."""

    fps: float
    starts: NDArray[np.float64]  # [frames]: seconds from the first frame
    packet_of: NDArray[np.int64]  # [frames]
    frame_of: NDArray[np.int64]  # [packets]: -1 for a packet that is never shown
    keyframes: NDArray[np.int64]  # the packets at which a decoder can start
    knows_order: bool  # false for H.264 in AVI, which has no showing times: frames are counted as they come out

    @cached_property
    def reorder_depth(self) -> int:
        """The most frames that a decoder must hold back to give them out in showing order."""
        return min(MAX_REORDER, int((self.packet_of - np.sort(self.packet_of)).max()))


def stated_seconds(stream: VideoStream) -> float:
    """The length in the header, or 0."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (cast(InputContainer, stream.container).duration or 0) / av.time_base


def read_timeline(stream: VideoStream, gate: Gate) -> Timeline:
    """Counts packets rather than trust the header, whose count is often absent and includes frames edited out."""
    tick = float(stream.time_base or 0)
    is_broadcast = Flags.ts_discont in Flags(stream.container.format.flags)  # made to be cut and joined anywhere
    knows_order = not (stream.container.format.name in ("avi", "asf") and stream.name in ("h264", "hevc"))
    stamps: list[int] = []
    durations, shown, keyframes = [], [], []
    reconfigured = False
    for number, packet in enumerate(read_packets(stream)):
        gate.check_length(frames=number + 1)
        if packet.is_corrupt and not is_broadcast:
            raise gate.fault("malformed", f"is damaged or cut short at frame {number}")
        # A decoder that starts after a change of codec parameters would miss it.
        reconfigured |= number > 0 and packet.has_sidedata("new_extradata")
        if packet.is_keyframe and not reconfigured:
            keyframes.append(number)
        stamp = packet.pts if knows_order else packet.dts
        stamps.append(stamp if stamp is not None else max(stamps[-16:], default=0) + (packet.duration or 1))
        durations.append(packet.duration or 0)
        # An MP4 edit list hides frames, and a recording may begin with some that depend on frames it lacks.
        shown.append(not packet.is_discard and bool(keyframes) and stamps[-1] >= stamps[keyframes[0]])
    if not any(shown):
        raise gate.fault("malformed", "has no frames: it is empty or cut short")

    seconds = np.array(stamps) * tick
    if is_broadcast:
        seconds = _unbroken(seconds, keyframes)
    packet_of = np.flatnonzero(shown)[np.argsort(seconds[shown], kind="stable")]
    frame_of = np.full(len(stamps), -1)
    frame_of[packet_of] = np.arange(len(packet_of))
    starts = seconds[packet_of] - seconds[packet_of[0]]
    gate.check_length(starts[-1])
    fps = _frame_rate(stream, starts, durations[packet_of[-1]] * tick)
    if not MIN_FPS <= fps <= MAX_FPS:
        fps, starts = _FALLBACK_FPS, np.arange(len(starts)) / _FALLBACK_FPS
    return Timeline(
        fps, starts, packet_of, frame_of, np.array(keyframes if knows_order else keyframes[:1]), knows_order
    )


def _unbroken(seconds: NDArray[np.float64], keyframes: list[int]) -> NDArray[np.float64]:
    """Keeps the clock running where it restarts, as it does in MPEG files joined end to end."""
    jumps = np.zeros_like(seconds)
    for previous, keyframe in pairwise(keyframes):
        latest = seconds[previous:keyframe].max()
        if seconds[keyframe] < latest:
            frame_gap = (latest - seconds[previous]) / max(1, keyframe - previous - 1)
            jumps[keyframe] = latest + frame_gap - seconds[keyframe]
    return seconds + jumps.cumsum()


def _frame_rate(stream: VideoStream, starts: NDArray[np.float64], last_duration: float) -> float:
    """The stated rate if the header has the right count, or the rate gives it to within a frame; else the mean rate.

    A browser's recording states its clock rate of 1000, and Matroska its camera's rate, however many frames were lost.
    """
    stated = float(stream.average_rate or stream.guessed_rate or 0)
    count, span = len(starts), float(starts[-1])
    miscount = min(abs(stated * span + 1 - count), abs(stated * (span + last_duration) - count))
    return stated if not span or stream.frames == count or miscount <= 1 else (count - 1) / span
