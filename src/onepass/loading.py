"""`onepass.load`: from a name to a model that is checked, warm and ready."""

import os
from pathlib import Path
from typing import Literal, get_args

import torch

from onepass.answers.decisions import Confidence
from onepass.api import Model
from onepass.checkpoint.config import Config
from onepass.checkpoint.locate import locate
from onepass.checkpoint.manifest import Manifest
from onepass.checkpoint.weights import load_network
from onepass.engine.runner import Engine
from onepass.engine.tuning import can_tune, tune, tune_for_cpu
from onepass.errors import OnepassError
from onepass.media import MediaLimits
from onepass.model.network import Network, weight_bytes
from onepass.prompt.planner import Planner
from onepass.prompt.vocabulary import Vocabulary
from onepass.quantization import int8
from onepass.quantization.loading import ROUNDINGS, load_package, load_rounded
from onepass.scheduler import Scheduler

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
GPU_PASS_TOKENS = 8192
CPU_PASS_TOKENS = 1024
CACHE_BYTES = 256 << 20


def load(
    name_or_folder: str | os.PathLike[str],
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    revision: str | None = None,
    quantize: Literal["fp8", "int8"] | None = None,
    *,
    confidence: Confidence = "system-one",
    max_length: int | None = None,
    pass_tokens: int | None = None,
    tower_cache_bytes: int | None = None,
    prefix_cache_bytes: int | None = None,
    media_limits: MediaLimits | None = None,
) -> Model:
    """Load a Decision 3.0 checkpoint by its Hub name or from a folder. docs/python.md describes the options."""
    _require(quantize in (None, *ROUNDINGS), "quantize", quantize, "None, 'fp8' or 'int8'")
    _require(confidence in get_args(Confidence), "confidence", confidence, "'system-one' or 'entropy'")
    for option, value, least in (
        ("max_length", max_length, 1),
        ("pass_tokens", pass_tokens, 64),
        ("tower_cache_bytes", tower_cache_bytes, 0),
        ("prefix_cache_bytes", prefix_cache_bytes, 0),
    ):
        _require(
            value is None or (isinstance(value, int) and value >= least), option, value, f"an integer from {least}"
        )
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    if quantize == "int8" and not int8.is_available(place):
        raise OnepassError(f"quantize='int8' needs an x86 CPU with AVX2, which {place} is not. On a GPU, use 'fp8'.")

    folder = locate(name_or_folder, revision)
    if manifest := Manifest.read(folder):
        manifest.check(folder)
    config = Config.read(folder)
    if quantize and config.quantization:
        raise OnepassError(
            f"{name_or_folder} is already quantized to {config.quantization.scheme}. Leave `quantize` out."
        )
    planner = Planner(config, Vocabulary(folder, config), media_limits or MediaLimits(), max_length)
    try:
        if quantize:
            network = load_rounded(folder, config, place, precision, quantize)
        else:
            network = (load_package if config.quantization else load_network)(folder, config, place, precision)
    except torch.OutOfMemoryError:
        raise OnepassError(
            f"{name_or_folder} does not fit in the free memory of {place}. Free some, or choose a smaller model."
        ) from None
    name = (manifest and manifest.model_name) or Path(os.path.abspath(name_or_folder)).name
    return assemble(name, network, planner, confidence, pass_tokens, tower_cache_bytes, prefix_cache_bytes)


def assemble(
    name: str,
    network: Network,
    planner: Planner,
    confidence: Confidence = "system-one",
    pass_tokens: int | None = None,
    tower_cache_bytes: int | None = None,
    prefix_cache_bytes: int | None = None,
) -> Model:
    """A model around a network that is already in memory."""
    if prefix_cache_bytes is None:  # a prefix's size grows with the model's
        prefix_cache_bytes = max(CACHE_BYTES, weight_bytes(network) // 10)
    engine = Engine(network, CACHE_BYTES if tower_cache_bytes is None else tower_cache_bytes, prefix_cache_bytes)
    pass_tokens = pass_tokens or (CPU_PASS_TOKENS if network.device.type == "cpu" else GPU_PASS_TOKENS)
    if network.device.type == "cpu":
        tune_for_cpu(engine)
    gaps = tune(engine, pass_tokens) if can_tune(engine) else {}
    model = Model(name, planner, Scheduler(engine, pass_tokens), confidence)
    model.self_check = gaps
    return model


def choose_device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    try:
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # which one depends on PyTorch's build
        raise OnepassError(f"device {device!r} cannot be used: {str(error).splitlines()[0]:.200}") from None


def choose_dtype(dtype: str | torch.dtype, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    _require(name == "auto" or name in DTYPES, "dtype", dtype, "'auto', 'bfloat16' or 'float32'")
    if name != "auto":
        return DTYPES[name]
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    if device.type == "cpu":  # emulated BF16 is several times slower than FP32
        features = torch.cpu.get_capabilities()
        return torch.bfloat16 if any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16"))) else torch.float32
    return torch.bfloat16


def _require(holds: bool, option: str, value: object, rule: str) -> None:
    if not holds:
        raise OnepassError(f"{option} must be {rule}, not {value!r}")
