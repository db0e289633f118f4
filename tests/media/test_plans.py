"""Sizes, frames and times against the checkpoints' own runtime."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media.made import LIMITS, every_frame, image_pixels, pixels_of, refusal
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from onepass.media import Frames, open_image, open_video
from onepass.media.geometry import Size, fit_frames, fit_image
from onepass.media.pixels import resize
from onepass.media.sampling import sample_frames, window_frames


def records(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def blank(*shape):
    return np.broadcast_to(np.uint8(0), (*shape, 3))


def test_golden_plans(data):
    for plan in records(data / "base/golden/media_plans.jsonl"):
        sides = plan["height"], plan["width"]
        if plan.get("rejected"):
            assert refusal(image_pixels, blank(*sides)).reason == "image_aspect_ratio"
            continue
        if plan["kind"] == "image":
            visual = open_image(blank(*sides), "image", LIMITS).visual
            assert visual.times is None
        else:
            visual = open_video(Frames(blank(plan["total_frames"], *sides), plan["fps"]), "video", LIMITS).sample()
            assert list(visual.frames) == plan["frames"]
            assert [f"<{time:.1f} seconds>" for time in visual.times] == plan["timestamps"]
        assert [2 * visual.rows, 2 * visual.columns] == plan["grid_thw"][1:]
        assert visual.tokens == plan["tokens"]


def test_golden_windows(data):
    for case in records(data / "read-once/windows.jsonl"):
        windows = open_video(Frames(blank(case["total"], 32, 32), case["fps"]), "video", LIMITS).windows(case["rate"])
        assert [list(window.frames) for window in windows] == case["windows"]
        assert [list(window.times) for window in windows] == case["times"]


@pytest.mark.parametrize("family", ["base", "read-once"])
def test_golden_clips(data, family):
    folder = data / family / "tiny"
    cases = [case for case in records(folder / "cases.jsonl") if case.get("video_frames")]
    assert cases
    for case in cases:
        for name, frames in zip(case["request"]["videos"], case["video_frames"], strict=True):
            video = open_video(folder / name, name, LIMITS)
            sample = video.sample()
            assert list(sample.frames) == frames
            expected = [resize(frame, sample.size) for frame in every_frame((folder / name).read_bytes())[frames]]
            assert np.array_equal(pixels_of(sample), expected)
        for rate, windows in case.get("window_frames", {}).items():
            assert [list(window.frames) for window in video.windows(int(rate))] == windows


sizes = st.builds(Size, st.integers(1, 9000), st.integers(1, 9000)).filter(lambda size: size.aspect_ratio < 190)


@given(sizes, st.integers(1, 16))
def test_frame_size_is_that_of_transformers(size, pairs):
    expected = smart_resize(2 * pairs, *size, factor=32, min_pixels=4096, max_pixels=2 * pairs * 200_704)
    assert fit_frames(size, 2 * pairs) == expected


@given(sizes)
def test_an_image_takes_whole_tokens_within_its_budget(size):
    fitted = fit_image(size)
    assert fitted.height % 32 == fitted.width % 32 == 0
    assert 64 <= fitted.pixels // 1024 <= 1600


@given(st.integers(1, 3000), st.floats(0.5, 240), st.sampled_from([1, 2]))
def test_frames_rise_in_pairs_and_no_moment_vanishes(total, fps, rate):
    sample, windows = sample_frames(total, fps), window_frames(total, fps, rate)
    assert (sample[0], sample[-1]) == (0, total - 1)
    for frames in [sample, *windows]:
        assert frames == sorted(frames)
        assert frames[-1] < total
        assert len(frames) in range(2, 33, 2)
    assert all(len(window) == 32 for window in windows[:-1])
    assert sum(map(len, windows)) > total / fps * 2 * rate - 1.001
