"""Box and Track answers, drawn on the picture or clip they are about."""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import cycle
from pathlib import Path

import av
import PIL.Image
from PIL import ImageDraw, ImageFont

from onepass.errors import OnepassError
from onepass.media import ImageInput, MediaLimits, VideoInput, open_video
from onepass.media.geometry import Size
from onepass.media.limits import Gate
from onepass.media.pictures import open_picture

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_H264 = "libx264", {"preset": "veryfast", "crf": "20"}
_VP9 = "libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "28", "b": "0"}
_VIDEO_CODECS = {".mp4": _H264, ".mov": _H264, ".mkv": _H264, ".webm": _VP9}
_VIDEO_SIDE = 1920  # larger clips are drawn smaller, to keep encoding quick
_TICK = Fraction(1, 90_000)
_MOMENT_REACH = 0.5  # a Box with `time` shows for the second around it
_COLOURS = ("#ff5252", "#40c4ff", "#ffd740", "#69f0ae", "#ea80fc", "#ffab40")
_EDGES = ("left", "top", "right", "bottom")


def check_destination(out: Path, video: bool) -> None:
    """Raises `OnepassError` if a drawing could not be written to `out`."""
    suffixes = tuple(_VIDEO_CODECS) if video else _IMAGE_SUFFIXES
    if out.suffix.lower() not in suffixes:
        kind = "a video" if video else "a picture"
        raise OnepassError(f"cannot write {kind} to {out}: the name must end in one of {', '.join(suffixes)}")
    if not out.parent.is_dir():
        raise OnepassError(f"cannot write {out}: the folder {out.parent} does not exist")
    if out.is_dir():
        raise OnepassError(f"cannot write {out}: it is a folder")


def draw_boxes(image: ImageInput, boxes: Mapping[str, dict], out: Path) -> None:
    """Writes the upright picture with each Box answer and its label."""
    check_destination(out, video=False)
    canvas = PIL.Image.fromarray(open_picture(image, Gate("image", "the image", MediaLimits())).read())
    _draw(canvas, boxes)
    with _whole_or_nothing(out) as draft:
        canvas.save(draft, quality=92)


def draw_tracks(video: VideoInput, answers: Mapping[str, dict], out: Path) -> None:
    """Writes the upright clip, without sound, with each Track answer and each Box answer that has a `time`."""
    check_destination(out, video=True)
    clip = open_video(video, "the video", MediaLimits()).clip
    scale = min(1, _VIDEO_SIDE / max(clip.size))
    size = Size(*(max(2, round(side * scale / 2) * 2) for side in clip.size))  # 4:2:0 needs even sides
    codec, options = _VIDEO_CODECS[out.suffix.lower()]
    frames = clip.read(dict.fromkeys(range(len(clip.starts)), (size,)))
    with closing(frames), _whole_or_nothing(out) as draft, av.open(draft, "w") as container:
        stream = container.add_stream(codec, Fraction(clip.fps).limit_denominator(1001), options, time_base=_TICK)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.colorspace = 6  # BT.601, which FFmpeg converts with; players guess otherwise for HD
        tick = -1
        for number, resized in frames:
            time = float(clip.starts[number])
            canvas = PIL.Image.fromarray(resized[size])
            _draw(canvas, {label: _box_at(answer, time) for label, answer in answers.items()})
            frame = av.VideoFrame.from_image(canvas)
            tick = max(tick + 1, round(time / _TICK))  # muxers refuse a repeated timestamp
            frame.pts, frame.time_base = tick, _TICK
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _box_at(answer: dict, time: float) -> dict | None:
    """The nearest moment if its target is visible, gliding towards the next where that is visible too."""
    if "track" not in answer:
        return answer if abs(time - answer["time"]) <= _MOMENT_REACH else None
    track = answer["track"]
    following = bisect_right(track, time, key=lambda moment: moment["time"])
    before, after = track[max(following - 1, 0)], track[min(following, len(track) - 1)]
    nearest = min(before, after, key=lambda moment: abs(moment["time"] - time))
    if nearest["visible"] < 0.5:
        return None
    if before is after or min(before["visible"], after["visible"]) < 0.5:
        return nearest
    share = (time - before["time"]) / (after["time"] - before["time"])
    return nearest | {"box": {edge: (1 - share) * before["box"][edge] + share * after["box"][edge] for edge in _EDGES}}


def _draw(canvas: PIL.Image.Image, boxes: Mapping[str, dict | None]) -> None:
    pen = ImageDraw.Draw(canvas)
    stroke = max(2, round(max(canvas.size) / 400))
    font = ImageFont.load_default(max(11, 7 * stroke))
    for number, ((label, answer), colour) in enumerate(zip(boxes.items(), cycle(_COLOURS)), 1):
        if answer is None:
            continue
        left, top, right, bottom = (
            round(answer["box"][edge] * (side - 1)) for edge, side in zip(_EDGES, canvas.size * 2, strict=True)
        )
        pen.rectangle((left, top, right, bottom), outline=colour, width=stroke)
        name = label if label.isascii() else f"#{number}"  # Pillow's own font has no other letters
        caption = f"{name} {answer['confidence']:.2f}"
        _, _, text_width, text_height = pen.textbbox((0, 0), caption, font)
        width, height = text_width + 2 * stroke, text_height + stroke
        x, y = max(0, min(left, canvas.width - width)), max(0, top - height)  # above the box, within the picture
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + stroke, y), caption, "black", font)


@contextmanager
def _whole_or_nothing(out: Path) -> Iterator[Path]:
    """A path to write to, which becomes `out` only if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".onepass-") as folder:
            draft = Path(folder).resolve() / out.name  # absolute, or FFmpeg would read "a:b.mp4" as a protocol
            yield draft
            os.replace(draft, out)
    except OnepassError:
        raise
    except (OSError, ValueError, av.FFmpegError) as error:
        raise OnepassError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from error
