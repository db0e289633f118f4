import gc
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from media.made import (
    LIMITS,
    add_silence,
    clip,
    encoded,
    every_frame,
    image_pixels,
    moving,
    picture,
    pixels_of,
    refusal,
    video_pixels,
)

from onepass.errors import RequestError
from onepass.media import Frames, MediaLimits, decode, files, open_image, open_video, sweep, workers
from onepass.media.pixels import resize

GOP = {"x264-params": "keyint=12:scenecut=0:b-adapt=0:bframes=3"}
OPEN_GOP = {"x264-params": GOP["x264-params"] + ":open-gop=1"}
FAST_VPX = {"deadline": "realtime", "g": "12"}
LOSSLESS = {"format": "matroska", "codec": "ffv1", "pix_fmt": "bgr0"}


def opened(medium, limits=LIMITS):
    return open_video(medium, "videos[0]", limits)


def assert_reads_as_one_plain_decoder(content):
    """Together and alone, since each choice of frames makes other runs. Returns the video."""
    expected, video = every_frame(content), opened(content)
    assert len(video.clip.starts) == len(expected)
    visuals = [video.sample(), *video.windows(1), *video.windows(2)]
    decoded = dict(decode(visuals))
    for visual in visuals:
        assert np.array_equal(decoded[visual], expected[list(visual.frames)])
        assert np.array_equal(decoded[visual], pixels_of(visual))
    return video


@pytest.mark.parametrize("piece_bytes", [1, sweep._PIECE_BYTES])
@pytest.mark.parametrize(
    "how",
    [
        {"options": GOP},
        {"options": OPEN_GOP},
        {"options": {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}},
        {"options": GOP | {"flags": "+ildct"}},
        {"options": GOP, "pix_fmt": "yuv420p10le"},
        {"options": GOP, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"options": OPEN_GOP, "format": "matroska"},
        {"options": OPEN_GOP, "format": "mpegts"},
        {"options": GOP, "format": "flv"},
        {"options": GOP, "format": "avi"},
        {"codec": "libx265", "format": "mov", "options": {"x265-params": "keyint=12:log-level=none"}},
        {"codec": "libvpx", "format": "webm", "options": FAST_VPX},
        {"codec": "libvpx-vp9", "format": "webm", "options": FAST_VPX},
        {"codec": "libsvtav1", "options": {"g": "12", "preset": "12"}},
        {"codec": "mpeg4", "format": "avi", "options": {"bf": "2"}},
        {"codec": "mpeg2video", "format": "mpeg", "options": {"bf": "2"}},
        {"codec": "wmv2", "format": "asf"},
        {"codec": "mjpeg", "format": "avi", "pix_fmt": "yuvj420p"},
        {"codec": "gif", "format": "gif", "pix_fmt": "rgb8"},
    ],
    ids=str,
)
def test_parallel_runs_give_the_frames_of_a_plain_decoder(monkeypatch, how, piece_bytes):
    monkeypatch.setattr(sweep, "_PIECE_BYTES", piece_bytes)
    for module in (sweep, workers):
        monkeypatch.setattr(module, "CORES", 6)
    video = assert_reads_as_one_plain_decoder(clip(moving(90), **how))
    assert video.seconds == 9
    assert video.windows(1)[0].frames == tuple(range(0, 90, 5))


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_very_short_clips(count):
    assert assert_reads_as_one_plain_decoder(clip(moving(count), fps=30)).seconds == pytest.approx(count / 30)


def test_rounded_timestamps_are_a_constant_rate():
    fps = Fraction(30_000, 1001)
    from_file, from_frames = opened(clip(moving(200), "matroska", fps=fps)), opened(Frames(moving(200), fps))
    for ours, exact in zip(from_file.windows(2), from_frames.windows(2), strict=True):
        assert (ours.frames, ours.times) == (exact.frames, exact.times)


@pytest.mark.parametrize("hidden", [5, 12, 29])
def test_frames_before_an_edit_list_starts_do_not_count(hidden):
    content = clip(moving(60), options=GOP, stamps=range(-100 * hidden, 6000, 100))
    assert assert_reads_as_one_plain_decoder(content).seconds == pytest.approx((60 - hidden) / 10)


def test_transport_streams_cut_and_joined():
    content = clip(moving(48), "mpegts", options=GOP)
    assert assert_reads_as_one_plain_decoder(content + content).seconds == pytest.approx(9.6, abs=0.01)
    assert 1 < assert_reads_as_one_plain_decoder(content[len(content) // 188 // 3 * 188 :]).seconds < 4.8


@pytest.mark.parametrize(
    ("how", "seconds"),
    [({"options": GOP}, 7.375), (LOSSLESS, 8.7 * 52 / 51)],
    ids=["mp4, at its header's rate", "matroska, at the mean rate"],
)
def test_windows_show_what_is_on_screen_when_the_rate_varies(how, seconds):
    stamps = [*range(0, 1000, 25), *range(1000, 9000, 700)]
    video = assert_reads_as_one_plain_decoder(clip(moving(len(stamps)), fps=40, stamps=stamps, **how))
    assert video.seconds == pytest.approx(seconds)
    assert np.ptp(np.diff(video.sample().frames[:-1])) <= 1  # evenly by index
    [window] = video.windows(1)
    times = [round(k * video.clip.fps / 2) / video.clip.fps for k in range(2 * len(window.times) - 2)]
    assert window.times[:-1] == pytest.approx(np.reshape(times, (-1, 2)).mean(1))
    for frame, time in zip(window.frames, times, strict=False):
        assert stamps[frame] - 5 <= 1000 * time < stamps[frame + 1]


def test_an_mp4_keeps_the_rate_that_the_reference_reads():
    content = clip(moving(40), fps=30, stamps=[*range(0, 660, 33), *range(700, 4700, 200)])
    with av.open(io.BytesIO(content)) as container:
        assert opened(content).clip.fps == float(container.streams.video[0].average_rate)


def test_a_browser_recording_without_length_or_rate():
    stamps = [33 * number + number * 7 % 5 for number in range(91)]
    content = clip(moving(91), "webm", "libvpx", 1000, stamps, FAST_VPX, {"live": "1"})
    with av.open(io.BytesIO(content)) as container:
        assert container.duration is None
    assert assert_reads_as_one_plain_decoder(content).seconds == pytest.approx(3, abs=0.02)
    assert refusal(video_pixels, content, video_seconds=2).reason == "video_too_long"


def test_a_rate_out_of_range_counts_as_24():
    assert opened(clip(moving(48), fps=Fraction(1, 20))).windows(1)[0].frames == (0, 12, 24, 36)


def test_sound_that_outlasts_the_picture():
    content = clip(moving(20), "matroska", prepare=lambda stream: add_silence(stream.container, 5))
    assert assert_reads_as_one_plain_decoder(content).seconds == 2


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_rotation_tag(quarters, mirrored):
    plain = video_pixels(clip(moving(4)))
    tagged = clip(moving(4), prepare=lambda stream: stream.set_display_rotation(90 * quarters, hflip=mirrored))
    expected = np.rot90(plain, quarters, axes=(1, 2))
    assert np.array_equal(video_pixels(tagged), expected[:, :, ::-1] if mirrored else expected)


def test_hdr_is_mapped_to_the_standard_range():
    def tag_as_hlg(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = 18, 9

    content = clip(moving(2), pix_fmt="yuv420p10le", prepare=tag_as_hlg)
    assert 10 < np.abs(video_pixels(content).astype(int) - every_frame(content)).mean() < 50


def test_the_picture_size_may_change_midway():
    parts = [clip(moving(10, *sides), "mpegts") for sides in ((64, 96), (128, 192))]
    pixels = video_pixels(b"".join(parts))
    assert np.array_equal(pixels[0], every_frame(parts[0])[0])
    assert np.array_equal(pixels[-1], resize(every_frame(parts[1])[-1], (64, 96)))


def test_frames_in_every_form():
    frames = moving(5)
    forms = [frames, torch.from_numpy(frames), [PIL.Image.fromarray(frame) for frame in frames], Frames(frames, 2)]
    samples = [opened(form).sample() for form in [*forms, [encoded(frame) for frame in frames]]]
    assert len({sample.key for sample in samples[:-1]}) == 1
    for sample in samples:
        assert sample.times == (0.25, 1.25, 2.0)
        assert np.array_equal(pixels_of(sample), frames[[0, 1, 2, 3, 4, 4]])


def test_keys_tell_windows_content_and_times_apart():
    frames = moving(200)
    media = [clip(frames), clip(frames[::-1]), Frames(frames, 10), Frames(frames, 10.001), Frames(frames[::-1], 10)]
    videos = [opened(medium) for medium in media]
    keys = [visual.key for video in videos for visual in (video.sample(), *video.windows(1), *video.windows(2))]
    assert len(set(keys)) == len(keys)
    assert opened(media[0]).sample().key == keys[0]
    assert videos[0].windows(2)[1] is videos[0].windows(2)[1]


def test_tiny_frames_are_read_at_each_window_s_own_size():
    video = opened(clip(moving(170, 10, 20), **LOSSLESS))
    assert [tuple(pixels.shape) for _, pixels in decode(video.windows(1))] == [(32, 32, 64, 3), (4, 32, 64, 3)]
    icon = opened(clip(moving(2, 16, 16), **LOSSLESS))
    assert {tuple(pixels.shape) for _, pixels in decode([icon.sample(), *icon.windows(1)])} == {
        (2, 64, 64, 3),
        (4, 32, 32, 3),
    }


def test_images_come_before_videos():
    sample, image = opened(moving(4)).sample(), open_image(picture(), "image", LIMITS).visual
    assert [visual for visual, _ in decode([sample, image])] == [image, sample]


@pytest.fixture
def conversions(monkeypatch):
    """The numbers of the frames converted so far."""
    numbers, to_bgr = [], files.to_bgr
    monkeypatch.setattr(files, "to_bgr", lambda frame: numbers.append(frame.pts) or to_bgr(frame))
    return numbers


def test_one_sweep_converts_each_frame_once(conversions):
    video = opened(clip(moving(200), options=GOP))
    visuals = [video.sample(), *video.windows(1), *video.windows(2)]
    last_frames = [visual.frames[-1] for visual, _ in decode(visuals)]
    assert last_frames == sorted(visual.frames[-1] for visual in visuals)
    assert sorted(conversions) == sorted({frame for visual in visuals for frame in visual.frames})


def test_runs_cover_only_the_packets_needed():
    timeline = opened(clip(moving(96), options={"x264-params": "keyint=12:scenecut=0:bframes=0"})).clip.timeline
    runs = sweep.plan_runs(timeline, [2, 5, 47, 48], timeline.keyframes)
    assert [(run.first, run.last) for run in runs] == [(0, 6), (36, 47), (48, 49)]


def test_decoding_is_lazy_and_closing_releases_everything(tmp_path, conversions):
    path = tmp_path / "long.mp4"
    path.write_bytes(clip(moving(1200), options=GOP))
    windows = opened(path).windows(2)
    gc.collect()
    before = set(threading.enumerate()), len(os.listdir("/dev/fd"))
    decoded = decode(windows)
    assert next(decoded)[0] is windows[0]
    decoded.close()
    assert max(conversions) < 400
    assert set(threading.enumerate()) <= before[0]
    assert len(os.listdir("/dev/fd")) <= before[1]


def test_many_threads_decode_one_video():
    sample = opened(clip(moving(90), options=GOP)).sample()
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(pixels, pixels_of(sample)) for pixels in pool.map(pixels_of, [sample] * 8))


def sound(cover):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        if cover:
            stream = container.add_stream("png", width=96, height=64, pix_fmt="rgb24")
            stream.disposition = av.stream.Disposition.attached_pic
        add_silence(container, 1)
        if cover:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(64, 96))))
    return file.getvalue()


CLIP = clip(moving(30), options=GOP)


@pytest.mark.parametrize(
    ("medium", "limits", "reason"),
    [
        (b"no video at all", {}, "video_format"),
        (encoded(picture()), {}, "video_format"),
        (sound(cover=False), {}, "video_format"),
        (sound(cover=True), {}, "video_format"),
        (CLIP.replace(b"avc1", b"zzzz").replace(b"avcC", b"free"), {}, "video_format"),
        (CLIP, {"video_bytes": len(CLIP) - 1}, "video_too_large"),
        (CLIP, {"video_seconds": 2.9}, "video_too_long"),
        (CLIP, {"video_frames": 29}, "video_too_long"),
        (CLIP, {"frame_pixels": 64 * 96 - 1}, "video_pixels"),
        (clip(moving(2, 2, 402), **LOSSLESS), {}, "video_aspect_ratio"),
        (moving(7), {"video_seconds": 3}, "video_too_long"),
        (moving(7), {"frame_pixels": 99}, "video_pixels"),
        (moving(7).astype(np.float32), {}, "video_format"),
        (picture(), {}, "video_format"),
        (7, {}, "video_format"),
        ([], {}, "video_malformed"),
        ([picture(), picture(64, 64)], {}, "video_malformed"),
        (Frames(moving(2), 0), {}, "video_malformed"),
        (Frames(moving(2), float("nan")), {}, "video_malformed"),
        (Frames(moving(2), "30"), {}, "video_malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_decoding(medium, limits, reason):
    assert refusal(lambda *arguments: opened(*arguments).sample(), medium, **limits).reason == reason


def test_a_clip_exactly_at_its_limits_is_read():
    limits = MediaLimits(video_bytes=len(CLIP), video_seconds=3, video_frames=30, frame_pixels=64 * 96)
    assert np.array_equal(video_pixels(CLIP, limits), video_pixels(CLIP))


def test_a_video_is_not_an_image():
    assert refusal(image_pixels, CLIP).reason == "image_format"


@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
@pytest.mark.parametrize(
    "how",
    [{}, {"muxing": {"movflags": "frag_keyframe+empty_moov"}}, {"format": "matroska"}, {"format": "avi"}],
    ids=str,
)
def test_a_file_cut_short_is_refused_on_opening(how, kept):
    content = clip(moving(60), **how)
    with pytest.raises(RequestError, match="cut short") as caught:
        opened(content[: int(len(content) * kept)])
    assert caught.value.reason == "video_malformed"


def test_damage_found_while_decoding_is_a_request_error():
    with av.open(io.BytesIO(CLIP)) as container:
        keyframe = [packet for packet in container.demux(video=0) if packet.is_keyframe][1]
    sample = opened(CLIP[: keyframe.pos] + b"\xff" * keyframe.size + CLIP[keyframe.pos + keyframe.size :]).sample()
    with pytest.raises(RequestError, match=r"videos\[0\] cannot be decoded") as caught:
        pixels_of(sample)
    assert caught.value.reason == "video_malformed"


@given(st.sampled_from([CLIP, clip(moving(30), "matroska")]), st.floats(0, 1), st.binary(min_size=1, max_size=40))
def test_a_damaged_clip_decodes_or_is_a_request_error(content, where, damage):
    position = int(where * len(content))
    try:
        outcome = video_pixels(content[:position] + damage + content[position + len(damage) :]).dtype.name
    except RequestError as error:
        outcome = error.reason
    assert outcome == "uint8" or outcome.startswith("video_")


@pytest.mark.parametrize(("format", "codec"), [("avi", "mpeg4"), ("mp4", "libx264"), ("mov", "libx264")])
def test_tags_that_are_not_utf8_do_not_matter(format, codec):
    def tag(stream):
        stream.metadata["title"] = stream.metadata["handler_name"] = stream.container.metadata["title"] = "Cafe noir"

    content = clip(moving(4), format, codec, prepare=tag)
    assert content.count(b"Cafe noir") > 1
    assert np.array_equal(video_pixels(content.replace(b"Cafe noir", b"Caf\xe9 noir")), video_pixels(content))
