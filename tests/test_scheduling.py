"""Calls that share passes get the answers that they get alone, and faults stay with their owner."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import QUESTIONS, assert_close

import onepass
from onepass import scheduler
from onepass.engine.packing import Capacity, Frame, Packing
from onepass.engine.runner import Launched
from onepass.engine.work import Part, Shared
from onepass.kernels import PLAIN
from onepass.kernels.layout import TABLE_WIDTH, Bounds
from onepass.kernels.plain import attention
from onepass.media import decode
from onepass.scheduler import Job


def text(number, words=3, questions=QUESTIONS):
    return {"state": f"Ticket {number}: " + "word " * words, "questions": questions}


ONE = {"q": QUESTIONS["angry"]}


@pytest.fixture(params=["base_folder", "once_folder"])
def model(request):
    with onepass.load(request.getfixturevalue(request.param), "cpu", "float32", pass_tokens=2048) as model:
        yield model


class Held:
    """Holds the engine inside one pass, so that the test decides what is waiting when the next is filled."""

    def __init__(self, model, fault=lambda parts: None):
        self.passes, self._entered, self._release = [], threading.Event(), threading.Event()
        launch = model.engine.launch

        def gated(parts, meanwhile=None):
            if self._entered.is_set():
                self.passes.append([branch for part in parts for branch in part.branches])
                fault(parts)
            self._entered.set()
            assert self._release.wait(30)
            return launch(parts, meanwhile)

        model.engine.launch = gated
        model.submit(model.plan(text(0, questions=ONE)))
        assert self._entered.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._release.set()


def test_waiting_calls_share_a_pass_and_keep_their_answers(model):
    requests = [text(i, words=7 * i, questions=ONE) for i in range(4)]
    alone, plans = [model.system_one(**request) for request in requests], list(map(model.plan, requests))
    with Held(model) as held:
        futures = list(map(model.submit, plans))
    assert_close([model.respond(plan, future.result()) for plan, future in zip(plans, futures, strict=True)], alone)
    assert list(map(len, held.passes)) == [4]


def test_threads_tasks_and_streams_agree(model):
    requests = [text(i, words=13 * i % 200) for i in range(20)]
    alone = [model.system_one(**request) for request in requests]
    with ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(lambda request: model.system_one(**request), requests)), alone)

    async def gather():
        return await asyncio.gather(*(model.asystem_one(**request) for request in requests))

    assert_close(asyncio.run(gather()), alone)
    assert_close(list(model.system_one_many(requests)), alone)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_only_a_gpu_is_driven_by_an_idle_caller(model, monkeypatch, on_gpu):
    model.engine.prefix_cache.budget = 0
    expected, engine, drivers = model.system_one(**text(0)), model.engine, []

    def launch(parts, meanwhile=None):
        drivers.append(threading.current_thread())
        return engine.launch(parts)

    while model.scheduler.stalled_seconds:  # until the worker has let go
        time.sleep(0.001)
    with monkeypatch.context() as patch:
        patch.setattr(model.scheduler, "engine", SimpleNamespace(on_gpu=on_gpu, launch=launch))
        assert_close(model.system_one(**text(0)), expected)
    assert (drivers == [threading.current_thread()]) == on_gpu


def test_the_size_of_a_pass_does_not_change_answers(model):
    request = text(1, words=100)
    expected = model.system_one(**request)
    model.engine.prefix_cache.budget, model.scheduler.pass_tokens = 0, 64
    model.engine.prefix_cache.clear()
    passes, tokens = model.scheduler.passes, model.scheduler.tokens
    assert_close(model.system_one(**request), expected)
    assert model.scheduler.passes - passes == 3
    assert model.scheduler.tokens - tokens == expected["usage"]["input_tokens"]  # a prefix is still read once


def test_a_stream_reads_only_a_little_ahead(model):
    numbers = count()
    assert len(list(islice(model.system_one_many(text(i) for i in numbers), 5))) == 5
    assert next(numbers) < 30


def test_a_stream_gives_what_came_before_a_bad_request(model):
    stream = model.system_one_many([text(0), text(1), {"state": "x", "question": ONE}])
    assert len([next(stream), next(stream)]) == 2
    with pytest.raises(onepass.RequestError, match=r"requests\[2\].*'question'"):
        next(stream)


def test_the_oldest_and_the_shortest_both_advance(model):
    many = {str(i): {"type": "noul", "instructions": f"Is it {i}?"} for i in range(60)}
    large, larger, short = map(model.plan, [text(0, questions=many), text(1, 9, many), text(2, questions=ONE)])
    with Held(model) as held:
        futures = [model.submit(plan) for plan in (larger, large, short)]
    assert all(future.result() for future in futures)
    assert {larger.trees[0].branches[0], short.trees[0].branches[0]} <= set(held.passes[0])


def test_a_short_call_overtakes_a_long_pass(model):
    long, short = model.plan(text(0, 600, ONE)), model.plan(text(1, questions=ONE))
    finished = []
    with Held(model):
        futures = [model.submit(long), model.submit(short)]
        for name, future in zip(("long", "short"), futures, strict=True):
            future.add_done_callback(lambda _, name=name: finished.append(name))
    responses = [model.respond(plan, future.result()) for plan, future in zip((long, short), futures, strict=True)]
    assert finished[0] == "short"
    assert_close(responses, [model.system_one(**text(0, 600, ONE)), model.system_one(**text(1, questions=ONE))])


def test_cancelled_work_is_dropped(model):
    dropped, kept = model.plan(text(1, questions=ONE)), model.plan(text(2, questions=ONE))
    with Held(model) as held:
        assert model.submit(dropped).cancel()
        future = model.submit(kept)
    future.result()
    assert held.passes == [kept.trees[0].branches]


@pytest.mark.parametrize(
    ("fault", "raised"), [(torch.OutOfMemoryError, onepass.RequestError), (IndexError, onepass.EngineError)]
)
def test_a_pass_that_fails_is_split_until_the_culprit_is_alone(model, fault, raised):
    requests = [text(0), text(1, questions=ONE), text(2, questions=ONE)]
    expected, plans = [model.system_one(**request) for request in requests], list(map(model.plan, requests))

    def fail(parts):
        branches = [branch for part in parts for branch in part.branches]
        if len(branches) > 1 or branches == plans[1].trees[0].branches:
            raise fault

    with Held(model, fail):
        futures = list(map(model.submit, plans))
    with pytest.raises(raised):
        futures[1].result()
    for i in (0, 2):
        assert_close(model.respond(plans[i], futures[i].result()), expected[i])


def test_a_failed_device_fails_every_call_instead_of_hanging(model):
    def fail(parts):
        raise torch.AcceleratorError("an illegal memory access")

    with Held(model, fail):
        futures = [model.submit(model.plan(text(i, 200))) for i in range(3)]
    for call in [*(future.result for future in futures), lambda: model.system_one(**text(0))]:
        with pytest.raises(onepass.EngineError, match="illegal memory access"):
            call()


@pytest.mark.parametrize("polls", [0, 3, 10**9], ids=["at once", "soon", "left to the worker"])
def test_an_event_loop_drives_an_idle_engine_and_can_be_interrupted(model, polls, monkeypatch):
    expected, asked = model.system_one(**text(0, questions=ONE)), count()
    monkeypatch.setattr(Launched, "is_done", lambda _: next(asked) >= polls)
    model.engine.graphs = SimpleNamespace(fitting=lambda _: None)  # as on a GPU, where a launch does not block

    async def call(disturbance):
        while model.scheduler.stalled_seconds:  # the worker is still on its way out
            await asyncio.sleep(0.001)
        task = asyncio.create_task(model.asystem_one(**text(0, questions=ONE)))
        await asyncio.sleep(0)
        assert model.scheduler._parked
        disturbance(task)
        return await task

    assert asyncio.run(call(lambda _: None)) == expected
    assert_close(asyncio.run(call(lambda _: model.system_one(**text(1)))), expected)  # a blocking call on the loop
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(call(asyncio.Task.cancel))
    assert model.system_one(**text(0, questions=ONE)) == expected


def photo_jobs(model, count):
    """Jobs that are ready to submit, each with its own decoded picture."""
    jobs = []
    for shade in range(count):
        plan = model.plan(text(0, questions=ONE) | {"images": [np.full((256, 256, 3), shade, np.uint8)]})
        jobs.append(Job(plan.trees[0]))
        undecoded = model._feeder._attach_sights(jobs[-1:])
        for visual, pixels in decode(list(undecoded)):
            undecoded[visual].pixels = pixels
    return jobs


def test_text_is_answered_before_waiting_photos_are_encoded_in_turns(model, monkeypatch):
    monkeypatch.setattr(scheduler, "TOWER_TURN_PIXELS", 256 * 256)
    events, see = [], model.engine.see
    model.engine.see = lambda media: events.append(len(media)) or see(media)
    jobs = photo_jobs(model, 2)
    with Held(model):
        futures = list(map(model.scheduler.submit, jobs))
        model.submit(model.plan(text(1, questions=ONE))).add_done_callback(lambda _: events.append("text"))
    assert all(future.result() for future in futures)
    assert events == [1, "text", 1]  # the first turn follows the pass that was held


def test_a_photo_that_the_tower_cannot_encode_fails_alone(model):
    jobs, see = photo_jobs(model, 2), model.engine.see

    def fail_on_black(media):
        if any(not frames.any() for frames in media):
            raise torch.OutOfMemoryError
        return see(media)

    model.engine.see = fail_on_black
    with Held(model):
        black, grey = map(model.scheduler.submit, jobs)
    assert grey.result()
    assert black.exception().reason == "out_of_memory"


def test_a_model_that_is_dropped_ends_its_thread(base_folder):
    model = onepass.load(base_folder, "cpu")
    list(model.system_one_many([text(0)]))
    worker = model.scheduler._worker
    del model
    gc.collect()
    worker.join(10)
    assert not worker.is_alive()


def test_closing_frees_the_weights(model):
    weights = weakref.ref(model.engine.network)
    list(model.system_one_many([text(0)]))
    model.close()
    assert weights() is None


def test_a_forked_process_is_told_so_instead_of_hanging(model, monkeypatch):
    monkeypatch.setattr(scheduler.os, "getpid", lambda: -1)
    with pytest.raises(onepass.EngineError, match="fork"):
        model.system_one(**text(0))


def test_long_attention_pauses_between_slices(model, monkeypatch):
    [tree], pauses = model.plan(text(0, 300, ONE)).trees, []

    def run():
        pauses.append(0)
        launched = model.engine.launch(
            [Part(Shared(tree.prefix), tree.branches)], lambda: pauses.append(pauses.pop() + 1)
        )
        return launched.wait()[tree.branches[0]]

    whole = run()
    monkeypatch.setattr(attention, "SLICE_SCORES", 100_000)
    np.testing.assert_allclose(run(), whole, atol=1e-5)
    assert pauses[1] > pauses[0] + 20


def test_the_caller_s_autocast_does_not_reach_the_model(model):
    expected = model.system_one(**text(0))
    with torch.autocast("cpu"):
        assert model.system_one(**text(0)) == expected


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.booleans()), min_size=1, max_size=3), st.tuples(*[st.integers(0, 9)] * 4)
)
def test_padding_a_pass_as_a_graph_does_changes_nothing(once_model, trees, padding):
    """Any mix of fresh and kept prefixes, in a frame with room to spare."""
    engine, parts, expected = once_model.engine, [], []
    for number, (words, kept) in enumerate(trees):
        [tree] = once_model.plan(text(number, words)).trees
        parts.append(Part(Shared(tree.prefix), tree.branches))
        expected += engine.launch([parts[-1]._replace(more=kept)]).wait().values()
    packing = Packing(parts)
    frame = Frame(Capacity(*np.add(packing.need, padding).tolist()), once_model.config)
    numbers = torch.empty(frame.size, dtype=torch.int32)
    packing.write(frame, numbers.numpy())
    segments = list(map(Bounds._make, numbers[frame.fields[2]].view(-1, TABLE_WIDTH).tolist()))
    batch = frame.view(numbers, segments, packing.recalled)
    logits = engine.network(engine.network.language_model.embed_tokens(batch.ids), batch, PLAIN)
    np.testing.assert_allclose(logits[: packing.need.readouts], np.concatenate(expected), atol=2e-5)
