import av
import numpy as np
import PIL.Image
import pytest
from media.made import clip, encoded, every_frame

from onepass import draw
from onepass.draw import check_destination, draw_boxes, draw_tracks
from onepass.errors import OnepassError
from onepass.media import Frames

BLACK = np.zeros((40, 121, 201, 3), np.uint8)


def box(left, **more):
    return {"box": {"top": 0.5, "bottom": 0.9, "left": left, "right": left + 0.2}, "confidence": 0.8, **more}


def sides_drawn(pixels):
    """The left and right of the box, as fractions, on a row that crosses it; None without a box."""
    lit = np.flatnonzero(pixels[round(0.7 * len(pixels))].max(axis=-1) > 80) / (pixels.shape[1] - 1)
    return pytest.approx((lit[0], lit[-1]), abs=0.015) if len(lit) else None


def test_a_box_is_drawn_on_the_upright_picture(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    draw_boxes(encoded(BLACK[0], exif=exif), {"cup": box(0.3)}, tmp_path / "out.png")
    pixels = np.asarray(PIL.Image.open(tmp_path / "out.png"))
    assert pixels.shape == (201, 121, 3)
    assert sides_drawn(pixels) == (0.3, 0.5)


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".webm"])
def test_a_track_glides_between_moments_and_hides_with_its_target(tmp_path, suffix):
    track = [box(0.1, time=0.5, visible=0.9), box(0.5, time=1.5, visible=0.5), box(0.7, time=2.5, visible=0.49)]
    out = tmp_path / f"out{suffix}"
    draw_tracks(Frames(BLACK, 10), {"cup": {"track": track}, "lid": box(0.6, time=3.4)}, out)
    frames = every_frame(out.read_bytes())
    assert len(frames) == 40
    drawn = [sides_drawn(frames[number]) for number in (0, 10, 19, 21, 28, 34)]
    assert drawn == [(0.1, 0.3), (0.3, 0.5), (0.5, 0.7), None, None, (0.6, 0.8)]


def test_a_drawn_clip_is_upright_and_keeps_its_timing(tmp_path):
    stamps = [0, 40, 80, 900, 2000]
    content = clip(BLACK[:5, :64, :96], stamps=stamps, prepare=lambda stream: stream.set_display_rotation(90))
    draw_tracks(content, {}, tmp_path / "out.mp4")
    with av.open(tmp_path / "out.mp4") as container:
        frames = [(round(1000 * f.time), f.height, f.width, f.rotation) for f in container.decode(video=0)]
    assert frames == [(stamp, 96, 64, 0) for stamp in stamps]


@pytest.mark.parametrize(
    ("name", "video", "cause"),
    [("a.mp4", False, ".png"), ("a.png", True, ".mp4"), ("a", False, ".png"), ("no/a.png", False, "does not exist")],
)
def test_destinations_that_cannot_be_written(tmp_path, name, video, cause):
    with pytest.raises(OnepassError, match=cause):
        check_destination(tmp_path / name, video)


def test_a_failure_midway_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(answer, time):
        if time > 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(draw, "_box_at", fill_the_disk)
    out = tmp_path / "out.mp4"
    out.write_bytes(b"old")
    with pytest.raises(OnepassError, match="No space left"):
        draw_tracks(Frames(BLACK, 10), {"cup": {}}, out)
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(out, b"old")]
