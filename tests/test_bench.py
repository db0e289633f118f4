"""`onepass bench` reports figures that agree with each other. Nothing here depends on how fast the machine is."""

import json
import math
import sys
from itertools import islice

import pytest
import torch
from support import QUESTIONS

import onepass
from benchmarks import measure
from onepass.bench import machine, timing, workloads
from onepass.bench.texts import new_requests
from onepass.checkpoint.synthetic import write_random_checkpoint
from onepass.cli import main
from onepass.model.network import weight_bytes

ALL_SIZES = workloads.WORKLOADS


@pytest.fixture(autouse=True)
def small_and_patient(monkeypatch):
    monkeypatch.setattr(workloads, "PATIENCE", math.inf)
    monkeypatch.setattr(workloads, "WORKLOADS", {name: sizes[:1] for name, sizes in ALL_SIZES.items()})


@pytest.fixture
def bench(capsys):
    def run(model, *flags):
        status = main(["bench", str(model), "--device", "cpu", "--seconds", "0.05", *map(str, flags)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags else out + err

    return run


@pytest.fixture
def slow_model(base_model, monkeypatch):
    """Takes `pace` seconds a token, on a clock that nothing else moves."""

    class Slow:
        pace, now = 0.0, 0.0
        config, planner, plan = base_model.config, base_model.planner, base_model.plan

        def system_one(self, **request):
            tokens = self.plan(request).input_tokens
            self.now += self.pace * tokens
            return {"answers": {}, "usage": {"input_tokens": tokens}}

        def system_one_many(self, requests):
            return [self.system_one(**request) for request in requests]

    model = Slow()
    monkeypatch.setattr(timing, "perf_counter", lambda: model.now)
    monkeypatch.setattr(workloads, "PATIENCE", 4)
    monkeypatch.setattr(workloads, "WORKLOADS", {name: ALL_SIZES[name] for name in ("short", "long")})
    return model


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_figures_agree(bench, once_folder, once_model):
    status, report = bench(once_folder, "--dtype", "float32", "--json")
    assert (status, report["path"], report["dtype"], report["quantization"]) == (0, "plain", "float32", None)
    assert report["machine"]["device"] == "cpu"
    assert report["load_seconds"] > 0
    assert [workload["name"] for workload in report["workloads"]] == ["short", "many", "long", "photo", "clip"]
    for workload in report["workloads"]:
        speed = workload["speed"]
        assert workload["note"] is None
        assert 0 < speed["p50_ms"] <= speed["p90_ms"]
        assert min(speed["runs"], speed["streamed"]) >= 1
        assert speed["tokens_per_second"] == pytest.approx(speed["tokens"] * speed["requests_per_second"])
    memory = report["memory"]
    assert weight_bytes(once_model.engine.network) == memory["weight_bytes"] < memory["peak_bytes"]


def test_the_table_on_the_sample_with_its_caches_off(bench, monkeypatch):
    engines, load = [], onepass.load

    def spy(*arguments, **options):
        engines.append((model := load(*arguments, **options)).engine)
        return model

    monkeypatch.setattr(onepass, "load", spy)
    status, printed = bench("sample")
    assert (status, "skipped" in printed) == (0, False), printed
    for part in ("plain path", "p90 ms", "weights: ", *(sizes[0].title for sizes in ALL_SIZES.values())):
        assert part in printed
    assert engines[0].tower_cache.budget == engines[0].prefix_cache.budget == 0


def test_what_the_model_refuses_is_shrunk_or_skipped(bench, tmp_path, monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "long", ALL_SIZES["long"])
    monkeypatch.setitem(workloads.WORKLOADS, "photo", ALL_SIZES["photo"][-1:])
    status, report = bench(write_random_checkpoint(tmp_path / "short", max_length=512), "--json")
    *_, long, photo, _ = report["workloads"]
    assert (status, long["title"], photo["speed"]) == (0, "512-token state", None)
    assert "2,048-token state was refused" in long["note"]
    assert "maximum context length is 512" in photo["note"]


@pytest.mark.parametrize(("pace", "tokens"), [(1e-4, 8192), (1e-3, 2048), (0.1, None)])
def test_a_slow_machine_gets_smaller_requests(slow_model, pace, tokens):
    slow_model.pace = pace
    short, long = workloads.run_generated(slow_model, 1)
    assert short.speed.p50_ms == pytest.approx(1000 * pace * short.speed.tokens)
    assert short.speed.tokens_per_second == pytest.approx(1 / pace)
    assert (long.speed and long.speed.tokens) == (tokens and pytest.approx(tokens, abs=10))
    assert ("--seconds" in (long.note or "")) == (tokens != 8192)
    assert slow_model.now <= max(20, 4.01 * pace * short.speed.tokens)


def test_a_workload_takes_the_time_that_it_is_given(slow_model):
    slow_model.pace = 1e-4
    timing.measure_speed(slow_model, new_requests(slow_model, 1), 2)
    assert slow_model.now == pytest.approx(2, abs=0.1)


def test_own_requests_are_timed_without_those_that_fail(bench, base_folder, base_model, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"no picture")
    good = {"state": "I was charged twice.", "questions": QUESTIONS}
    box = {"state": "", "questions": {"where": {"type": "box", "instructions": "it"}}}
    broken = good | {"images": ["broken.png"]}

    status, report = bench(base_folder, "--data", write_rows(tmp_path / "a.jsonl", good, box, broken), "--json")
    [workload] = report["workloads"]
    assert (status, workload["title"]) == (0, "1 of your requests")
    assert workload["speed"]["tokens"] == base_model.plan(good).input_tokens

    status, printed = bench(base_folder, "--data", write_rows(tmp_path / "b.jsonl", box, broken))
    assert (status, "2 failed and left out, such as line 1" in printed) == (1, True), printed


@pytest.mark.parametrize(("rows", "cause"), [([], "has no rows"), ([{"state": ""}], "line 1: the row lacks")])
def test_a_bad_file_is_refused_before_loading(bench, tmp_path, rows, cause):
    status, printed = bench(tmp_path / "no-model", "--data", write_rows(tmp_path / "rows.jsonl", *rows))
    assert (status, cause in printed) == (2, True), printed


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "soon"])
def test_seconds_must_be_positive(bench, capsys, seconds):
    with pytest.raises(SystemExit):
        bench("sample", "--seconds", seconds)
    assert "must be a number above 0" in capsys.readouterr().err


def test_requests_differ_and_have_one_size_in_any_tokenizer(base_model):
    for model in (base_model, onepass.load("sample", "cpu")):
        requests = list(islice(new_requests(model, 1, 512), 20))
        assert len({request["state"] for request in requests}) == 20
        [tokens] = {model.plan(request).input_tokens for request in requests}
        assert 500 < tokens <= 512


def test_sizes_are_exact_in_the_published_tokenizer(golden_model):
    model = golden_model("tiny")
    assert {model.plan(request).input_tokens for request in measure.text_requests(model, 3, 128, 20)} == {3 * 128}


def test_peak_memory_without_proc_and_without_resource(monkeypatch, tmp_path):
    cpu = torch.device("cpu")
    monkeypatch.setattr(machine, "Path", lambda _: tmp_path / "absent")
    assert machine.peak_memory(cpu)[0] > 10e6  # in bytes, whichever unit the system counts in
    monkeypatch.setitem(sys.modules, "resource", None)
    assert machine.peak_memory(cpu) == (None, "process")
