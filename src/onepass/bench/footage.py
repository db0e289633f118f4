"""Generated photos and clips that cost about as much to decode as a camera's."""

import io
from typing import cast

import av
import numpy as np
import PIL.Image

FPS = 30
CLIP_CODEC = "libx264"


def make_scene(seed: int, height: int, width: int) -> np.ndarray:
    """RGB with detail at every scale and less of it at the fine ones, as in a photograph."""
    random = np.random.default_rng(seed)
    scene = np.full((height, width, 3), 128, np.float32)
    for cell, contrast, channels in ((256, 36, 3), (64, 20, 3), (16, 12, 1), (4, 7, 1), (1, 3, 1)):
        for_cells = random.standard_normal((channels, height // cell + 1, width // cell + 1), np.float32) * contrast
        layers = [
            PIL.Image.fromarray(layer).resize((width, height), PIL.Image.Resampling.BICUBIC) for layer in for_cells
        ]
        scene += np.stack([np.asarray(layer) for layer in layers], axis=-1)
    return scene.clip(0, 255).astype(np.uint8)


def make_photo(seed: int, width: int = 1460) -> bytes:
    """A 4:3 JPEG. By default 1.6 MP, with sides that need resizing."""
    file = io.BytesIO()
    PIL.Image.fromarray(make_scene(seed, width * 3 // 4, width)).save(file, "JPEG", quality=90)
    return file.getvalue()


def make_clip(seed: int, seconds: float = 10, keyframe_interval: int = 60, height: int = 1080) -> bytes:
    """16:9 H.264 High profile with B-frames, 8 Mbit/s at 1080p30: a pan over a scene, and a patch moving against it."""

    def scaled(pixels: float, step: int = 1) -> int:
        return round(pixels * height / 1080) // step

    width = scaled(1920)
    rgb = make_scene(seed, 2 * scaled(640), 2 * scaled(1280))
    scene = av.VideoFrame.from_ndarray(rgb).reformat(format="yuv420p")
    planes = [np.frombuffer(cast(bytes, plane), np.uint8).reshape(plane.height, -1) for plane in scene.planes]
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        options = {"preset": "superfast", "x264-params": f"keyint={keyframe_interval}:scenecut=0:b-adapt=0:bframes=2"}
        bit_rate = round(8_000_000 * (height / 1080) ** 2)
        stream = container.add_stream(CLIP_CODEC, FPS, options, width=width, height=height, bit_rate=bit_rate)
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.thread_type = "AUTO"
        for number in range(round(seconds * FPS)):
            top, left = round(100 + 99 * np.sin(number / 40)), round(320 - 319 * np.cos(number / 70))
            views = []
            for plane, step in zip(planes, (1, 2, 2), strict=True):
                view = plane[scaled(top, step) :, scaled(left, step) :][: height // step, : width // step].copy()
                side = scaled(480, step)
                view[scaled(300, step) :, scaled(2 * left, step) :][:side, :side] = plane[:side, :side]
                views.append(view.ravel())
            frame = av.VideoFrame.from_numpy_buffer(np.concatenate(views).reshape(-1, width), "yuv420p")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()
