"""The published sizes: their configs, their tensor lists and, where it can be downloaded, d3-edge itself."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import read_records

import onepass
from benchmarks import shapes
from onepass.checkpoint.config import Config
from onepass.checkpoint.locate import locate
from onepass.checkpoint.manifest import Manifest
from onepass.checkpoint.weights import check_shapes
from onepass.model.network import Network

SIZES = ["d3-edge", "d3-lite", "d3-nano", "d3-mini", "d3-flash", "d3"]


def outline(folder):
    return Network.allocate(Config.read(folder), torch.device("meta"), torch.bfloat16)


@pytest.mark.parametrize("size", SIZES)
def test_the_loader_accepts_the_tensor_list(data, size):
    listing = data / "base" / size / "tensors.tsv"
    rows = [line.split("\t") for line in listing.read_text().splitlines()[1:]]
    stored = {name: [int(side) for side in shape.split(",")] for name, _, shape, *_ in rows}
    wanted = outline(listing.parent).checkpoint_tensors()
    check_shapes(wanted, {listing: stored})
    assert wanted.keys() == stored.keys()


@pytest.mark.parametrize("size", SIZES)
def test_benchmarks_build_the_published_shape(data, size, tmp_path):
    shutil.copyfile(data / "base" / size / "decision_config.json", tmp_path / "decision_config.json")
    (tmp_path / "config.json").write_text(json.dumps(shapes.model_config(size)))
    assert Config.read(tmp_path) == Config.read(data / "base" / size)


def test_d3_turbo_has_the_manifest_s_parameters(data):
    folder = data / "read-once/d3-turbo"
    assert Manifest.read(folder).model_name == "d3-turbo"
    stated = json.loads((folder / "MODEL_MANIFEST.json").read_text())["parameters"]["loaded"]
    assert sum(weight.numel() for weight in outline(folder).parameters()) == stated


@pytest.mark.parametrize("source", ["audio-graph", "semantic-router"])
def test_real_weights(data, source):
    cases = read_records(data / "base/golden/real_answers.jsonl")
    case = next(case for case in cases if (case["model"], case["source"]) == ("d3-edge", source))
    try:
        folder = Path(locate("vllm-sr/d3-edge", case["revision"]))
    except onepass.CheckpointError as error:
        pytest.skip(f"the published weights cannot be had: {error}")
    with onepass.load(folder, dtype="float32") as model:
        response = model.system_one(**case["request"])
    assert response["usage"]["input_tokens"] == case["input_tokens"]
    tolerance = 1e-4 if case["run"].startswith("fp32") else 0.02  # the publisher's own, for answers made in BF16
    for name, expected in case["probabilities"].items():
        answer = response["answers"][name]
        actual = [1 - answer["noul"], answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
        assert actual == pytest.approx(expected, abs=tolerance)
