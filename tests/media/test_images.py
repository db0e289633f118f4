import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from media.made import LIMITS, encoded, image_pixels, picture, refusal

from onepass.errors import RequestError
from onepass.media import MediaLimits, decode, open_image, pictures


def key_of(medium):
    return open_image(medium, "image", LIMITS).visual.key


def png_claiming(width, height):
    content = encoded(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("sides", "fitted"), [((1, 1), (256, 256)), ((15, 3000), (32, 3648)), ((1500, 2000), (1088, 1472))]
)
def test_pixels_are_those_of_the_planar_resize_that_the_reference_runs(sides, fitted):
    original = picture(*sides)
    planes = torch.from_numpy(original).permute(2, 0, 1).contiguous()[None]
    expected = torch.nn.functional.interpolate(planes, fitted, mode="bicubic", antialias=True)[0].permute(1, 2, 0)
    assert np.array_equal(image_pixels(encoded(original, "BMP")), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "ICO"])
def test_formats(format):
    original = picture(256, 256)
    assert np.abs(image_pixels(encoded(original, format)).astype(int) - original).mean() < 12


@pytest.mark.filterwarnings("error")
def test_pictures_in_memory_are_equal_and_never_aliased():
    original = picture()
    forms = [original, torch.from_numpy(original), PIL.Image.fromarray(original), original[::-1].copy()[::-1]]
    assert len({key_of(form) for form in forms}) == 1
    for form in forms:
        pixels = image_pixels(form)
        assert np.array_equal(pixels, original)
        assert not np.shares_memory(pixels, original)


def test_keys_tell_content_and_shape_apart():
    original = picture(10, 20)
    changed = original.copy()
    changed[9, 19, 2] ^= 1
    media = [original, changed, original.reshape(20, 10, 3), encoded(original), encoded(changed)]
    assert len({key_of(medium) for medium in media}) == len(media)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, format, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "photo"
    path.write_bytes(encoded(picture(40, 60), format, exif=exif))
    with path.open("rb") as file:
        upright = np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(file)))
        assert upright.shape[:2] == ((60, 40) if orientation > 4 else (40, 60))
        assert np.array_equal(image_pixels(PIL.Image.open(file)), image_pixels(upright))
    assert np.array_equal(image_pixels(path), image_pixels(upright))


def test_broken_exif_is_ignored():
    broken = encoded(picture(), exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(image_pixels(broken), picture())


@pytest.mark.parametrize(
    ("mode", "colour", "format", "options", "seen"),
    [
        ("RGBA", (255, 0, 0, 128), "PNG", {}, (255, 127, 127)),
        ("RGBA", (9, 9, 9, 0), "WEBP", {"lossless": True}, (255, 255, 255)),
        ("LA", (0, 51), "PNG", {}, (204, 204, 204)),
        ("RGB", (1, 2, 3), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        ("P", (10, 20, 30), "PNG", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "GIF", {"transparency": 0}, (255, 255, 255)),
        ("L", 77, "JPEG", {"quality": 100}, (77, 77, 77)),
        ("1", 1, "PNG", {}, (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "JPEG", {"quality": 100}, (0, 255, 255)),
        ("I;16", 100 * 257, "PNG", {}, (100, 100, 100)),
        ("I;16B", 100 * 257, "TIFF", {}, (100, 100, 100)),
        ("F", 0.2, "TIFF", {}, (51, 51, 51)),
        ("F", 51.0, "TIFF", {}, (51, 51, 51)),
    ],
)
def test_modes(mode, colour, format, options, seen):
    assert (image_pixels(encoded(PIL.Image.new(mode, (16, 16), colour), format, **options)) == seen).all()


@pytest.mark.parametrize("tall", [False, True])
def test_a_strip_is_centred_on_grey_from_one_decode(monkeypatch, tall):
    strip = picture(96, 960).swapaxes(0, 1) if tall else picture(96, 960)
    image = open_image(encoded(strip), "image", LIMITS)
    letterbox = image.letterbox()
    assert letterbox.content == ((0, 1, 5 / 16, 11 / 16) if tall else (5 / 16, 11 / 16, 0, 1))
    assert letterbox.visual.key != image.visual.key
    decodes = []
    original = pictures.visible_pixels
    monkeypatch.setattr(pictures, "visible_pixels", lambda *arguments: decodes.append(1) or original(*arguments))
    pixels = dict(decode([letterbox.visual, image.visual]))
    assert len(decodes) == 1
    expected = np.full((960, 256, 3) if tall else (256, 960, 3), 238)
    expected[np.s_[:, 80:176] if tall else np.s_[80:176]] = strip
    assert np.array_equal(pixels[letterbox.visual][0], expected)
    assert np.array_equal(pixels[image.visual][0], strip)


@pytest.mark.parametrize(("sides", "padded"), [((200, 799), False), ((200, 800), True), ((256, 2000), False)])
def test_only_thin_strips_are_letterboxed(sides, padded):
    assert (open_image(picture(*sides), "image", LIMITS).letterbox() is not None) == padded


def test_each_of_many_images_comes_once_with_its_own_pixels():
    visuals = [open_image(encoded(picture(seed=seed), "BMP"), "image", LIMITS).visual for seed in range(20)]
    decoded = list(decode(visuals + visuals[:3]))
    assert [visual for visual, _ in decoded] == visuals
    assert all(np.array_equal(pixels[0], picture(seed=seed)) for seed, (_, pixels) in enumerate(decoded))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_opens_from_its_header():
    assert open_image(png_claiming(16320, 12240), "image", LIMITS).visual.tokens == 34 * 46


@pytest.mark.parametrize(
    ("medium", "limits", "reason"),
    [
        (b"", {}, "image_malformed"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", {}, "image_format"),
        (encoded(picture(), "PCX"), {}, "image_format"),
        (encoded(picture())[:20], {}, "image_malformed"),
        (encoded(picture())[:5000], {}, "image_malformed"),
        (encoded(picture(), "JPEG")[:5000], {}, "image_malformed"),
        (encoded(picture()), {"image_bytes": 1000}, "image_too_large"),
        (encoded(picture()), {"image_pixels": 256 * 320 - 1}, "image_pixels"),
        (PIL.Image.new("L", (9, 9)), {"image_pixels": 80}, "image_pixels"),
        (png_claiming(90_000, 90_000), {}, "image_pixels"),
        (encoded(picture(2, 401)), {}, "image_aspect_ratio"),
        (np.zeros((9, 9, 3)), {}, "image_format"),
        (np.zeros((3, 9, 9), np.uint8), {}, "image_format"),
        (np.zeros((0, 9, 3), np.uint8), {}, "image_malformed"),
        (None, {}, "image_format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(medium, limits, reason):
    assert refusal(image_pixels, medium, **limits).reason == reason


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "TIFF", "ICO"]), st.integers(0, 200), st.binary(max_size=6))
def test_a_damaged_image_decodes_or_is_a_request_error(format, position, damage):
    content = bytearray(encoded(picture(24, 24), format))
    content[position : position + len(damage)] = damage
    try:
        outcome = image_pixels(content, MediaLimits(image_pixels=100_000)).dtype.name
    except RequestError as error:
        outcome = error.reason
    assert outcome == "uint8" or outcome.startswith("image_")
