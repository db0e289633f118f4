"""Times the decoding of a photo and of a clip: ours, the naive way, and the alternatives on a GPU.

    python -m benchmarks.decoding [--repeats N]

Every variant starts from encoded bytes and ends with resized uint8 pixels. Times are medians.
"""

import argparse
import ctypes
import io
import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import av
import numpy as np
import PIL.Image
import torch
from av.codec.hwaccel import HWAccel

from onepass.bench.footage import make_clip, make_photo
from onepass.media import MediaLimits, Visual, decode, open_image, open_video
from onepass.media.pixels import resize
from onepass.media.sweep import Sweep

LIMITS = MediaLimits()


def pixels_of(visual: Visual) -> torch.Tensor:
    return dict(decode([visual]))[visual]


def naive_photo(photo: bytes, visual: Visual) -> torch.Tensor:
    planes = torch.from_numpy(np.array(PIL.Image.open(io.BytesIO(photo)).convert("RGB"))).permute(2, 0, 1).contiguous()
    resized = torch.nn.functional.interpolate(planes[None], visual.size, mode="bicubic", antialias=True)
    return resized.permute(0, 2, 3, 1).contiguous()


def naive_clip(clip: bytes, visual: Visual) -> torch.Tensor:
    """One frame-threaded decoder over every frame, converting the sampled ones in its own thread."""
    with av.open(io.BytesIO(clip)) as container:
        container.streams.video[0].thread_type = "AUTO"
        frames = enumerate(container.decode(video=0))
        kept = {n: resize(frame.to_ndarray(format="rgb24"), visual.size) for n, frame in frames if n in visual.frames}
    return torch.from_numpy(np.stack([kept[number] for number in visual.frames]))


def finish_on_gpu(frame: av.VideoFrame, visual: Visual) -> torch.Tensor:
    """Uploads a 4:2:0 frame, then converts (BT.601, limited range) and resizes it there: [H, W, 3]."""
    if frame.format.name == "cuda":
        frame = frame.reformat(format="nv12")  # downloads it
    luma, *chroma = (
        torch.frombuffer((ctypes.c_uint8 * plane.buffer_size).from_address(plane.buffer_ptr), dtype=torch.uint8)
        .cuda()
        .view(plane.height, -1)
        for plane in frame.planes
    )
    if frame.format.name == "nv12":
        chroma = [chroma[0][:, 0::2], chroma[0][:, 1::2]]
    y = (luma[:, : frame.width] - 16.0) * (255 / 219)
    u, v = (torch.stack(chroma)[..., : frame.width // 2] - 128.0).repeat_interleave(2, 1).repeat_interleave(2, 2)
    rgb = torch.stack([y + 1.596 * v, y - 0.392 * u - 0.813 * v, y + 2.017 * u]).clamp(0, 255)
    resized = torch.nn.functional.interpolate(rgb[None], visual.size, mode="bicubic", antialias=True)
    return resized[0].round().clamp(0, 255).byte().permute(1, 2, 0)


def gathered(kept: dict[int, torch.Tensor], visual: Visual) -> torch.Tensor:
    pixels = torch.stack([kept[number] for number in visual.frames])
    torch.cuda.synchronize()
    return pixels


def colour_on_gpu(clip: bytes) -> torch.Tensor:
    """Our sweep, with the GPU in place of its colour conversion and resize."""
    visual = open_video(clip, "clip", LIMITS).sample()
    opened = visual.origin
    wanted = dict.fromkeys(visual.frames, (visual.size,))
    sweep = Sweep(
        opened.source, opened.gate, opened.timeline, opened.size, wanted, lambda frame, _: finish_on_gpu(frame, visual)
    )
    with closing(sweep.frames()) as frames:
        return gathered(dict(frames), visual)


def kept_nvdec(clip: bytes, visual: Visual, cuvid: bool) -> Callable[[], torch.Tensor]:
    """Decodes the clip on one NVDEC context that is flushed between calls; only sampled frames are converted."""
    if cuvid:
        decoder = av.CodecContext.create("h264_cuvid", "r")
        with av.open(io.BytesIO(clip)) as container:
            decoder.extradata = container.streams.video[0].codec_context.extradata
    else:
        # Frames stay on the GPU, so that only the sampled ones are copied.
        device = HWAccel("cuda", allow_software_fallback=False, options={"primary_ctx": "0"}, is_hw_owned=True)
        with av.open(io.BytesIO(clip), hwaccel=device) as container:
            decoder = container.streams.video[0].codec_context

    def run() -> torch.Tensor:
        with av.open(io.BytesIO(clip), options={"skip_frame": "all"}) as container:
            frames = enumerate(frame for packet in container.demux(video=0) for frame in decoder.decode(packet))
            kept = {number: finish_on_gpu(frame, visual) for number, frame in frames if number in visual.frames}
        decoder.flush_buffers()
        return gathered(kept, visual)

    return run


def report(label: str, run: Callable[[], object], repeats: int, expected: torch.Tensor | None = None) -> None:
    """Prints the median time after one warm-up call, and how far the result is from `expected`."""
    result = run()
    times, cpu_start = [], time.process_time()
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    cpu = (time.process_time() - cpu_start) / repeats
    line = f"  {label:<44}{statistics.median(times) * 1e3:9.1f} ms {cpu * 1e3:9.1f} ms of CPU"
    if expected is not None:
        gap = (result.cpu().int() - expected.int()).abs()
        line += f"   pixels off by {gap.float().mean():.2f} on average, {gap.max()} at most"
    print(line, flush=True)


def time_photo(repeats: int) -> None:
    photo = make_photo(0)
    visual = open_image(photo, "photo", LIMITS).visual
    loaded = PIL.Image.open(io.BytesIO(photo))
    array = np.asarray(loaded)
    print(f"JPEG, {loaded.width} x {loaded.height}, {len(photo) / 1e3:.0f} kB")
    report("ours", lambda: pixels_of(open_image(photo, "photo", LIMITS).visual), repeats)
    report("  open and hash", lambda: open_image(photo, "photo", LIMITS).visual.key, repeats)
    report("  Pillow's decode", lambda: PIL.Image.open(io.BytesIO(photo)).load(), repeats)
    report("  copy out of Pillow", partial(np.asarray, loaded), repeats)
    report("  resize", partial(resize, array, visual.size), repeats)
    report("naive", partial(naive_photo, photo, visual), repeats, pixels_of(visual))


def time_clip(keyframe_interval: int, repeats: int, on_gpu: bool) -> None:
    clip = make_clip(0, keyframe_interval=keyframe_interval)
    visual = open_video(clip, "clip", LIMITS).sample()
    expected = pixels_of(visual)
    print(f"H.264, 10 s of 1080p30, {len(clip) / 1e6:.1f} MB, a keyframe every {keyframe_interval} frames")
    report("ours", lambda: pixels_of(open_video(clip, "clip", LIMITS).sample()), repeats)
    report("  open, index and hash", lambda: open_video(clip, "clip", LIMITS).sample().key, repeats)
    report("naive", partial(naive_clip, clip, visual), repeats, expected)
    alternatives = {
        "ours, with colour and resize on the GPU": lambda: partial(colour_on_gpu, clip),
        "NVDEC, kept hwaccel context": partial(kept_nvdec, clip, visual, cuvid=False),
        "NVDEC, kept h264_cuvid context": partial(kept_nvdec, clip, visual, cuvid=True),
    }
    for label, prepare in alternatives.items() if on_gpu else ():
        try:
            report(label, prepare(), min(repeats, 2), expected)
        except Exception as error:  # drivers and FFmpeg builds differ in what they offer
            print(f"  {label:<44}failed: {error!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="timed calls per clip; a photo gets ten times as many")
    repeats = parser.parse_args().repeats
    on_gpu = torch.cuda.is_available()
    print(f"{os.cpu_count()} cores, {torch.cuda.get_device_name() if on_gpu else 'no GPU'}, PyAV {av.__version__}")
    time_photo(10 * repeats)
    time_clip(250, repeats, on_gpu=False)  # x264's default
    time_clip(60, repeats, on_gpu)  # as cameras and streaming services write


if __name__ == "__main__":
    main()
