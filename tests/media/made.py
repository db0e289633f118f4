"""Pictures and clips made for the tests, and the plainest way to read them back."""

import io
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest

from onepass.errors import RequestError
from onepass.media import MediaLimits, decode, open_image, open_video

LIMITS = MediaLimits()


def picture(height=256, width=320, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    return np.array(PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.BICUBIC))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (PIL.Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def moving(count, height=64, width=96):
    """A pan: every frame differs from every other, and codecs predict each from its neighbours."""
    scene = picture(height, width + count)
    return np.stack([scene[:, shift : shift + width] for shift in range(count)])


def clip(frames, format="mp4", codec="libx264", fps=10, stamps=None, options=None, muxing=None, prepare=None, **fields):
    """`stamps` are the frames' times in milliseconds. `prepare` may change the stream before it is written."""
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=muxing) as container:
        stream = container.add_stream(codec, fps, options, height=frames.shape[1], width=frames.shape[2], **fields)
        tick = stream.codec_context.time_base = 1 / Fraction(fps) if stamps is None else Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = number if stamps is None else stamps[number], tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def add_silence(container, seconds):
    stream = container.add_stream("aac", 8000, layout="mono")
    frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
    frame.sample_rate, frame.pts = 8000, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def every_frame(content):
    with av.open(io.BytesIO(content)) as container:
        frames = container.decode(video=0)
        return np.stack([frame.to_ndarray(format="bgr24", interpolation="BICUBIC")[..., ::-1] for frame in frames])


def pixels_of(visual):
    [(same, pixels)] = decode([visual])
    assert same is visual
    assert pixels.is_contiguous()
    assert pixels.shape[1:] == (32 * visual.rows, 32 * visual.columns, 3)
    return pixels.numpy()


def image_pixels(medium, limits=LIMITS):
    [pixels] = pixels_of(open_image(medium, "images[0]", limits).visual)
    return pixels


def video_pixels(medium, limits=LIMITS):
    return pixels_of(open_video(medium, "videos[0]", limits).sample())


def refusal(read, medium, **limits):
    """The error that `read` raises for this medium, which must name it."""
    with pytest.raises(RequestError, match=r"^(images|videos)\[0\]") as caught:
        read(medium, MediaLimits(**limits))
    return caught.value
