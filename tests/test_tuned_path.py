"""The fused kernels inside the whole network, the check that guards them, and, given a GPU, the graphs."""

import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import PIL.Image
import pytest
import torch
from support import QUESTIONS, assert_close

import onepass
from onepass.engine import pinning, tuning
from onepass.engine.graphs import bucket_sizes
from onepass.kernels import PLAIN, onednn

fused = pytest.importorskip("onepass.kernels.fused")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton compiles here instead of interpreting")


@interpreted
def test_the_self_check_passes_under_the_interpreter(once_folder, monkeypatch):
    monkeypatch.setattr(tuning, "LONG", 3)  # the interpreter is slow, and picks the same tiles for every size
    with onepass.load(once_folder, "cpu", "float32") as model:
        gaps = tuning.compare_kernels(model.engine, dataclasses.replace(fused.FUSED, **slowest_as_plain()))
    assert gaps.keys() == {field.name for field in dataclasses.fields(PLAIN)}
    assert max(gaps.values()) < 1e-5


def slowest_as_plain():
    """The row kernels take a program per row, which the interpreter runs one by one. They have tests of their own."""
    return {name: getattr(PLAIN, name) for name in ("look_up", "add_norm", "swiglu", "rotate")}


@pytest.mark.parametrize("spoil", [lambda out: out * 1.1, lambda out: out * torch.nan], ids=["wrong", "nan"])
def test_a_faulty_kernel_is_named_and_not_used(base_folder, monkeypatch, spoil):
    monkeypatch.setattr(fused, "FUSED", dataclasses.replace(PLAIN, attend=lambda *inputs: spoil(PLAIN.attend(*inputs))))
    with onepass.load(base_folder, "cpu", "float32") as model:
        expected = model.system_one(state="Hi", questions=QUESTIONS)
        with pytest.warns(tuning.TunedPathWarning, match="the attend kernel"):
            assert tuning.tune(model.engine, 1024) == {}
        assert not model.tuned
        assert model.system_one(state="Hi", questions=QUESTIONS) == expected


def test_buckets_reach_the_budget_and_waste_little():
    sizes = np.array(bucket_sizes(8192))
    assert sizes[-1] == 8192
    assert (np.diff(sizes) <= np.maximum(64, sizes[:-1] / 16)).all()


@pytest.mark.parametrize(
    "target",
    [("cuda", "90", 232448), ("cuda", "89", 101376), ("cuda", "120", 101376), ("hip", "gfx942", 65536)],
    ids=["H100", "RTX 40", "RTX 50", "MI300"],
)
def test_the_kernels_compile_and_fit(target):
    script = Path(__file__).parent / "kernels/compile_for.py"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, *map(str, target)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) >= 25
    assert max(kernel["shared"] for kernel in kernels) <= target[2]
    if target[1] == "90":  # products that outlive a step would read registers that the next step overwrites
        assert {count for kernel in kernels if kernel["name"] == "_product" for count in kernel["left_running"]} == {0}


def varied_requests():
    random = np.random.default_rng(0)
    PIL.Image.fromarray(random.integers(256, size=(301, 415, 3), dtype=np.uint8)).save(photo := io.BytesIO(), "JPEG")
    clip = random.integers(256, size=(40, 64, 96, 3), dtype=np.uint8)
    requests = [{"state": "word " * words, "questions": QUESTIONS} for words in (0, 1, 29, 150, 700, 2500)]
    requests += [
        {"state": "See.", "questions": {name: QUESTIONS[name]}, "images": [photo.getvalue()]} for name in QUESTIONS
    ]
    return [*requests, {"state": "See.", "questions": QUESTIONS, "videos": [clip], "images": list(clip[:3])}]


def gap(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def logits_of(model, requests, together):
    plans = list(map(model.plan, requests))
    results = [future.result() for future in list(map(model.submit, plans))] if together else None
    results = results or [model.submit(plan).result() for plan in plans]
    return [
        np.concatenate([logits[branch] for tree in plan.trees for branch in tree.branches])
        for plan, logits in zip(plans, results, strict=True)
    ]


@needs_gpu
@pytest.mark.filterwarnings("error::onepass.engine.tuning.TunedPathWarning")
@pytest.mark.parametrize("folder", ["base_folder", "once_folder"])
def test_graphs_are_as_near_fp32_as_plain_bf16_and_compile_nothing(request, folder, monkeypatch):
    import triton

    folder, requests = request.getfixturevalue(folder), varied_requests()
    monkeypatch.setattr(onednn, "is_available", lambda *_: False)
    exact, rounded = (
        logits_of(onepass.load(folder, "cpu", dtype), requests, False) for dtype in ("float32", "bfloat16")
    )
    with onepass.load(folder, "cuda") as tuned:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
        alone, packed_and_cached = (logits_of(tuned, requests, together) for together in (False, True))
        assert tuned.tuned
        assert compiled == []
    # The plain DeltaNet keeps FP32 where tensor cores take BF16, which on so small a model can double the rounding.
    for logits in (alone, packed_and_cached):
        gaps, plain_gaps = np.array([list(map(gap, each, exact)) for each in (logits, rounded)])
        assert gaps.mean() < 2 * plain_gaps.mean()
        assert gaps.max() < 3 * plain_gaps.max()


@needs_gpu
@pytest.mark.filterwarnings("error::onepass.engine.tuning.TunedPathWarning")
def test_a_quantized_model_reads_its_table_from_the_host_and_compiles_nothing(once_folder, monkeypatch):
    import triton

    with onepass.load(once_folder, "cuda", quantize="fp8") as tuned:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
        logits_of(tuned, varied_requests(), True)
        assert tuned.engine.network.language_model.embed_tokens.weight.is_cpu
        assert tuned.self_check["look_up"] == 0
        assert compiled == []


@needs_gpu
def test_pinned_memory_is_unpinned_with_its_last_view(monkeypatch):
    monkeypatch.setattr(pinning, "_unpin", unpin := Mock(wraps=pinning._unpin))
    row = pinning.pinned_copy(torch.eye(9), torch.device("cuda:0"))[4]
    assert row.is_pinned()
    assert row.argmax() == 4
    unpin.assert_not_called()
    del row
    address, pages, _ = unpin.call_args.args
    assert (same := torch.frombuffer(pages, dtype=torch.uint8)).data_ptr() == address
    assert not same.is_pinned()


@needs_gpu
def test_fp32_on_a_gpu_equals_the_cpu(once_model, once_folder):
    with onepass.load(once_folder, "cuda", "float32") as model:
        assert_close(
            list(model.system_one_many(varied_requests())), list(once_model.system_one_many(varied_requests()))
        )
