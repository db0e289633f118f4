"""Models of the published shapes with random weights, built in the device's memory."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor

from benchmarks.measure import release_memory
from onepass import MediaLimits, Model
from onepass.checkpoint import files
from onepass.checkpoint.config import Config
from onepass.checkpoint.synthetic import READ_ONCE, TEXT_CONFIG, random_network, write_weights
from onepass.loading import assemble, choose_device
from onepass.model.network import Network
from onepass.prompt.planner import Planner
from onepass.prompt.vocabulary import Vocabulary
from onepass.quantization.config import Quantization
from onepass.quantization.int4 import Int4Grid
from onepass.quantization.linear import Packed
from onepass.quantization.loading import ROUNDINGS, TABLE
from onepass.quantization.nvfp4 import Nvfp4Grid
from onepass.quantization.projections import find_projections, replace_projections

# hidden, MLP, layers, attention heads, key heads, DeltaNet value heads, then the tower's depth, width, MLP and heads
SHAPES = {
    "d3-edge": (1024, 3584, "LLF" * 3 + "FFF", 8, 2, 16, 12, 768, 3072, 12),
    "d3-lite": (1024, 3584, "LLLF" * 6, 8, 2, 16, 12, 768, 3072, 12),
    "d3-nano": (2048, 6144, "LLLF" * 6, 8, 2, 16, 24, 1024, 4096, 16),
    "d3-mini": (2560, 9216, "LLLF" * 8, 16, 4, 32, 24, 1024, 4096, 16),
    "d3-flash": (4096, 12288, "LLLF" * 8, 16, 4, 32, 27, 1152, 4304, 16),
    "d3": (5120, 17408, "LLLF" * 16, 24, 4, 48, 27, 1152, 4304, 16),
}
SHAPES["d3-turbo"] = SHAPES["d3"]
SCHEMES = ["fp8", "int4", "nvfp4", "int8"]
NVFP4_SPANS = torch.tensor([0.125, 64.0])  # of all weights, so that parts share scales as published, and of all inputs
TOKENIZER_FILES = [files.TOKENIZER, files.TOKENIZER_CONFIG, files.DECISION_CONFIG]


def model_config(shape: str) -> dict[str, Any]:
    hidden, mlp, layers, heads, key_heads, value_heads, depth, width, tower_mlp, tower_heads = SHAPES[shape]
    text = TEXT_CONFIG | {
        "vocab_size": 248320,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": len(layers),
        "layer_types": ["full_attention" if kind == "F" else "linear_attention" for kind in layers],
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": TEXT_CONFIG["rope_parameters"] | {"mrope_section": [11, 11, 10]},
    }
    vision = {"depth": depth, "hidden_size": width, "intermediate_size": tower_mlp, "num_heads": tower_heads}
    vision |= {"num_position_embeddings": 2304, "out_hidden_size": hidden}
    return {"model_type": "qwen3_5", "text_config": text, "vision_config": vision}


def make_parser(description: str, count: str = "+") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs=count, choices=SHAPES, metavar="SHAPE", help=", ".join(SHAPES))
    parser.add_argument("--tokenizer", type=Path, help="any checkpoint's folder; the default downloads d3-edge's")
    parser.add_argument("--device", type=choose_device, default="auto")
    return parser


def describe(folder: Path, shape: str, tokenizer: Path | None) -> None:
    """Write all of a checkpoint but its weights."""
    source = tokenizer or Path(snapshot_download("vllm-sr/d3-edge", allow_patterns=TOKENIZER_FILES))
    for name in TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)
    published = json.loads((source / files.DECISION_CONFIG).read_bytes())
    decision = {field: published[field] for field in ("format_version", "codes", "token_ids")}
    decision |= READ_ONCE if shape == "d3-turbo" else {"attention_mode": "noncausal_full_attention"}
    (folder / files.DECISION_CONFIG).write_text(json.dumps(decision))
    (folder / files.CONFIG).write_text(json.dumps(model_config(shape)))


def round_weight(weight: Tensor, scheme: str) -> Packed:
    if scheme == "nvfp4":
        return Nvfp4Grid.spanning(*NVFP4_SPANS.to(weight.device)).round(weight)
    return Int4Grid(Quantization.group_size).round(weight) if scheme == "int4" else ROUNDINGS[scheme](weight)


def quantize(network: Network, scheme: str) -> None:
    """All large projections, in place."""
    dense, large = network.checkpoint_tensors(), Quantization.of_large_projections(scheme)

    def fetch(name: str) -> object:
        weight = dense.pop(f"{name}.weight")
        return round_weight(weight, scheme) if large.covers(name) else weight

    replace_projections(network, find_projections(network), scheme, network.dtype, fetch)
    network.get_submodule(TABLE).cpu()


def read_planner(folder: Path) -> tuple[Config, Planner]:
    config = Config.read(folder)
    return config, Planner(config, Vocabulary(folder, config), MediaLimits(), max_length=None)


def make_planner(shape: str, tokenizer: Path | None) -> tuple[Config, Planner]:
    with tempfile.TemporaryDirectory() as scratch:
        describe(Path(scratch), shape, tokenizer)
        return read_planner(Path(scratch))


def parts(shape: str, arguments: argparse.Namespace) -> tuple[Network, Planner]:
    config, planner = make_planner(shape, arguments.tokenizer)
    return random_network(config, arguments.device, torch.bfloat16), planner


def write(folder: Path, shape: str, arguments: argparse.Namespace) -> None:
    describe(folder, shape, arguments.tokenizer)
    write_weights(folder, parts(shape, arguments)[0].cpu())
    release_memory()


def finish(shape: str, network: Network, planner: Planner, scheme: str | None = None, caches: bool = False) -> Model:
    if scheme:
        quantize(network, scheme)
        release_memory()
    budget = None if caches else 0
    model = assemble(shape, network, planner, tower_cache_bytes=budget, prefix_cache_bytes=budget)
    print(model, scheme or "", flush=True)
    return model


def build(shape: str, arguments: argparse.Namespace, caches: bool = False) -> Model:
    return finish(shape, *parts(shape, arguments), caches=caches)


def ordinary_network(model: Model) -> Network:
    """With the model's weights. A CPU repacks those, so they are drawn again from the same seed."""
    return (
        model.engine.network if model.device.type != "cpu" else random_network(model.config, model.device, model.dtype)
    )
