"""Requests, packages and layers made for the tests."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import QUESTIONS

from onepass.quantization import fp8, int8
from onepass.quantization.int4 import Int4Grid
from onepass.quantization.nvfp4 import Nvfp4Grid

REQUEST = {"state": "I was charged twice.", "questions": QUESTIONS}
ROUNDINGS = {
    "fp8": fp8.quantize,
    "int8": int8.quantize,
    "int4": Int4Grid(32).round,
    "nvfp4": lambda weight: Nvfp4Grid.spanning(weight, torch.tensor(8.0)).round(weight),
}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gap(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def logits(model, request=REQUEST):
    plan = model.plan(request)
    rows = model.submit(plan).result()
    return torch.cat([torch.from_numpy(rows[branch]) for tree in plan.trees for branch in tree.branches])


def weight_of(linear):
    """The FP32 weight that a quantized layer stands for."""
    every = slice(0, linear.out_features)
    if hasattr(linear, "codes"):
        return linear.codes.view(torch.float8_e4m3fn).float() * linear.scales.T
    if hasattr(linear, "words"):
        return linear.unpack(every, torch.float32)
    return linear.unpack(every).float() / linear.weight_scale


def edit(folder: Path, config=None, tensors=None):
    """Change a package in place, through functions of its `quantization_config` and of its tensors."""
    (folder / "MODEL_MANIFEST.json").unlink(missing_ok=True)
    if config:
        fields = json.loads((folder / "config.json").read_text())
        config(fields["quantization_config"])
        (folder / "config.json").write_text(json.dumps(fields))
    if tensors:
        stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors(stored)
        save_file(stored, folder / "model.safetensors")
    return folder
