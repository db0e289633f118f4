"""Media through the whole engine: what is encoded, cached and pointed at."""

import asyncio
import io

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import QUESTIONS, assert_close

import onepass
from onepass import feeder
from onepass.answers.boxes import read_boxes
from onepass.engine.cache import Cache
from onepass.kernels import PLAIN
from onepass.media import MediaLimits, decode, open_image

BOX = {"type": "box", "instructions": "it"}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype=np.uint8)


def encoded(picture, kind="PNG"):
    PIL.Image.fromarray(picture).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.fixture
def load(once_folder):
    """Loads a model that counts the media its tower encodes."""

    def load(folder=once_folder, **options):
        model = onepass.load(folder, "cpu", "float32", **options)
        see, model.encoded = model.engine.see, []
        model.engine.see = lambda media: model.encoded.extend(media) or see(media)
        return model

    return load


def test_a_medium_is_encoded_once_for_all_questions_and_passes(load, base_folder):
    model = load(base_folder, pass_tokens=64, tower_cache_bytes=0)
    model.system_one(state="See.", questions=QUESTIONS, images=[noise(40, 40), noise(40, 40)])
    assert (len(model.encoded), model.scheduler.passes) == (1, 3)


def test_a_cached_prefix_costs_only_the_new_question(load):
    model, uncached = load(), load(tower_cache_bytes=0, prefix_cache_bytes=0)
    scene = {"state": "See.", "images": [encoded(noise(64, 64))]}
    for each in (model, uncached):
        each.system_one(**scene, questions=QUESTIONS)
    tokens = model.scheduler.tokens
    assert_close(model.system_one(**scene, questions={"q": BOX}), uncached.system_one(**scene, questions={"q": BOX}))
    assert model.scheduler.tokens - tokens == model.plan(scene | {"questions": {"q": BOX}}).trees[0].branches[0].length
    assert (len(model.encoded), len(uncached.encoded)) == (1, 2)
    assert uncached.engine.prefix_cache.nbytes == uncached.engine.tower_cache.nbytes == 0


def test_waiting_questions_on_one_state_read_it_once(load):
    model, state = load(pass_tokens=8192), "A long document. " * 40
    requests = [{"state": state, "questions": {"q": {"type": "noul", "instructions": f"Is it {i}?"}}} for i in range(8)]

    async def gather():
        return await asyncio.gather(*(model.asystem_one(**request) for request in requests))

    responses, trees = asyncio.run(gather()), [model.plan(request).trees[0] for request in requests]
    assert model.scheduler.tokens == trees[0].prefix.length + sum(tree.branches[0].length for tree in trees)
    assert_close(responses, list(load(prefix_cache_bytes=0).system_one_many(requests)))


def test_a_buffer_may_be_refilled_between_requests(load):
    def camera(buffer):
        for seed in range(3):
            buffer[:] = noise(64, 64, seed=seed)
            yield {"state": "See.", "questions": QUESTIONS, "images": [buffer]}

    expected = [load().system_one(**request) for request in camera(noise(64, 64))]
    assert_close(list(load(pass_tokens=8192).system_one_many(camera(noise(64, 64)))), expected)


def test_many_large_pictures_are_resized_before_they_are_staged():
    visuals = [open_image(np.full((3000, 3000, 3), i, np.uint8), "photo", MediaLimits()).visual for i in range(2)]
    staged = decode(visuals, lambda *shape: torch.zeros(shape, dtype=torch.uint8))
    assert [pixels.shape for _, pixels in staged] == [(1, 1280, 1280, 3)] * 2


def test_caches_tell_contents_apart(load):
    model, uncached = load(), load(tower_cache_bytes=0, prefix_cache_bytes=0)
    for state, seed in [("A", 0), ("B", 0), ("A", 1)]:
        request = {"state": state, "images": [noise(64, 64, seed=seed)], "questions": QUESTIONS}
        assert_close(model.system_one(**request), uncached.system_one(**request))
    assert len(model.encoded) == 2


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans())), st.integers(0, 12))
def test_a_cache_keeps_to_its_budget(steps, budget):
    cache = Cache(budget)
    for size, put in steps:
        key = bytes([size])
        if put:
            cache.put(key, np.zeros(size, np.uint8))
            assert (cache.get(key) is not None) == (size <= budget)
        assert cache.nbytes == sum(size for size in range(6) if cache.get(bytes([size])) is not None) <= budget


def test_a_box_needs_exactly_one_target(once_model):
    def reason(instructions, **media):
        questions = {"q": BOX | {"instructions": instructions}}
        return once_model.system_one(state="See.", questions=questions, **media)["answers"]["q"].get("reason")

    two, assets = [noise(32, 32), noise(32, 32, seed=1)], {"@a": noise(32, 32), "@b": noise(32, 32)}
    assert reason("it") == "box_needs_image"
    assert reason("it", videos=[noise(4, 32, 32)]) == "box_needs_image"
    assert reason("it", images=two) == "box_target_ambiguous"
    assert reason("@a in @b", assets=assets) == "box_target_ambiguous"
    assert reason("it in @a", images=two, assets=assets) is None


@pytest.mark.parametrize("placed", ["state", "instructions"])
def test_a_box_on_a_strip_is_the_box_on_its_letterbox_mapped_back(once_model, placed):
    strip = noise(128, 640)

    def ask(picture):
        state, target = ("@a", "it") if placed == "state" else ("See.", "it in @a")
        questions = {"box": BOX | {"instructions": target}, "other": {"type": "noul", "instructions": target}}
        return once_model.system_one(state=state, questions=questions, assets={"@a": picture})["answers"]

    direct, padded = ask(strip), ask(np.pad(strip, ((64, 64), (0, 0), (0, 0)), constant_values=238))
    expected = padded["box"]["box"]
    expected |= {edge: (expected[edge] * 256 - 64) / 128 for edge in ("top", "bottom")}
    assert_close(direct["box"]["box"], expected)
    assert direct["other"]["noul"] != pytest.approx(padded["other"]["noul"], abs=1e-4)  # it saw the strip as it is


@given(arrays(np.float64, (2, 4, 128), elements=st.floats(-60, 60)))
def test_every_box_has_area_and_lies_in_the_picture(logits):
    edges, hit_rates = read_boxes(logits)
    assert (edges[:, ::2] >= 0).all()
    assert (edges[:, ::2] < edges[:, 1::2]).all()
    assert (edges[:, 1::2] <= 1).all()
    assert ((hit_rates >= 0) & (hit_rates <= 1)).all()


def test_a_long_track_holds_a_few_windows_at_a_time(load, monkeypatch):
    model, ahead = load(pass_tokens=8192), []

    def watched(*arguments):
        for number, decoded in enumerate(decode(*arguments)):
            ahead.append(number - len(model.encoded))
            yield decoded

    monkeypatch.setattr(feeder, "decode", watched)
    clip = onepass.Frames(noise(200, 32, 32), fps=2)
    questions = {"track": {"type": "track", "instructions": "it"}, "at": BOX | {"at": 90.2}}
    answers = asyncio.run(model.asystem_one(state=None, questions=questions, videos=[clip]))["answers"]
    assert [point["time"] for point in answers["track"]["track"]] == [second + 0.25 for second in range(100)]
    assert answers["at"]["time"] == 90.25
    assert len(ahead) == 7
    assert max(ahead) < feeder.TREES_IN_FLIGHT


def test_a_picture_that_is_damaged_past_its_header_is_named(once_model):
    damaged = encoded(noise(300, 300), "JPEG")[:5000]
    request = {"state": "See.", "questions": QUESTIONS, "images": [noise(32, 32), damaged]}
    with pytest.raises(onepass.RequestError, match=r"requests\[0\]: images\[1\]"):
        list(once_model.system_one_many([request]))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_pixels_staged_for_a_gpu_resize_to_the_same_picture(kind):
    visual = open_image(encoded(noise(301, 415), kind), "photo", MediaLimits()).visual
    [(_, staged)] = decode([visual], lambda *shape: torch.zeros(shape, dtype=torch.uint8))
    [(_, expected)] = decode([visual])
    assert staged.shape[1:3] == (301, 415)
    assert torch.equal(PLAIN.resize(staged[0], *visual.size), expected[0])
