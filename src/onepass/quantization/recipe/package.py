"""A whole run: from a BF16 checkpoint and requests to a package, and how closely it follows its source."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from onepass.answers import respond
from onepass.checkpoint.config import Config
from onepass.checkpoint.manifest import Manifest
from onepass.checkpoint.weights import Weights
from onepass.checkpoint.writing import check_destination, write_checkpoint
from onepass.data import Row
from onepass.errors import OnepassError
from onepass.evaluation.outcomes import Outcome, read_outcomes
from onepass.media import MediaLimits
from onepass.model.network import Network
from onepass.prompt.planner import Planner
from onepass.prompt.vocabulary import Vocabulary
from onepass.quantization.config import Quantization
from onepass.quantization.loading import packed_outlines
from onepass.quantization.projections import LAYERS, find_projections, replace_projections
from onepass.quantization.recipe.layer import LayerQuantizer
from onepass.quantization.recipe.stream import PLANNED_ROWS, Stream

META = torch.device("meta")
QUIET_SECONDS = 30  # between progress lines that go to a file


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization
    calibration: Sequence[Row] = ()
    held_out: Sequence[Row] = ()
    fitted: bool = True  # by AWQ and GPTQ; otherwise each weight is rounded to the nearest value


@torch.inference_mode()
def write_package(
    source: Path, out: Path, recipe: Recipe, device: torch.device, dtype: torch.dtype
) -> tuple[list[Outcome], list[Outcome]]:
    """Returns the package's outcomes on the held-out rows, and the source's. Neither is ever whole on the device."""
    check_destination(source, out)
    if manifest := Manifest.read(source):
        manifest.check(source)
    config = Config.read(source)
    if config.quantization:
        raise OnepassError(f"{source} is already quantized to {config.quantization.scheme}. Start from the BF16 model.")
    network = Network.allocate(config, META, dtype)
    packed_outlines(source, network, recipe.quantization)  # refuses widths that the scheme cannot take
    weights = Weights(source, network)

    calibration, held_out = _start(source, weights, config, recipe, device, dtype)
    unquantized = calibration.fork() if recipe.fitted else Stream(calibration.ends)
    reference, tensors = held_out.fork(), dict[str, Tensor]()
    for index in _progress("Quantizing", "layer", range(len(config.text.layer_types))):
        path = f"{LAYERS}.{index}"
        layer = network.get_submodule(path).to_empty(device=device)
        weights.fill(network, f"{path}.")
        reference.advance(layer)
        tensors |= _quantize_layer(network, path, recipe, calibration, unquantized, dtype)
        calibration.advance(layer)  # so that the next layer is fitted to the inputs that it will really get
        held_out.advance(layer)
        layer.to(META)

    untouched = [name for name in weights.names if not name.startswith(LAYERS)]
    tensors |= {name: weights.read(name) for name in untouched}
    write_checkpoint(source, out, tensors=tensors, quantization=recipe.quantization)
    return _outcomes(held_out), _outcomes(reference)


def _start(
    source: Path, weights: Weights, config: Config, recipe: Recipe, device: torch.device, dtype: torch.dtype
) -> tuple[Stream, Stream]:
    """The calibration rows and the held-out ones, before the first layer."""
    ends = Network.allocate(config, META, dtype)
    del ends.language_model.layers[:]
    weights.fill(ends.to_empty(device=device))
    planner = Planner(config, Vocabulary(source, config), MediaLimits(), max_length=None)
    calibration, held_out = Stream(ends), Stream(ends)
    with _progress("Reading", "request", total=len(recipe.calibration) + len(recipe.held_out)) as bar:
        for stream, rows in ((calibration, recipe.calibration), (held_out, recipe.held_out)):
            for start in range(0, len(rows), PLANNED_ROWS):
                stream.add(some := rows[start : start + PLANNED_ROWS], planner, answered=stream is held_out)
                bar.update(len(some))
    ends.visual = None
    ends.language_model.embed_tokens.to(META)
    return calibration, held_out


def _quantize_layer(
    network: Network, path: str, recipe: Recipe, calibration: Stream, unquantized: Stream, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Makes the layer what loading the package will, and returns its tensors on the host."""
    quantizer = LayerQuantizer(network, path, recipe.quantization)
    packed = quantizer.fit(calibration, unquantized) if recipe.fitted else quantizer.round(calibration)
    unquantized.advance(network.get_submodule(path))
    tensors = {
        name: tensor.copy_(tensor.bfloat16()).bfloat16()
        for name, tensor in network.checkpoint_tensors().items()
        if name.startswith(f"{path}.") and name.removesuffix(".weight") not in packed
    }
    projections, scheme = find_projections(network, path), recipe.quantization.scheme
    replace_projections(network, projections, scheme, dtype, lambda name: packed.get(name) or tensors[f"{name}.weight"])
    tensors |= {f"{name}.{suffix}": tensor for name in packed for suffix, tensor in packed[name].items()}
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def _outcomes(stream: Stream) -> list[Outcome]:
    logits, decision = stream.logits(), stream.ends.config.decision
    responses = ((row, respond(plan, logits, decision, "system-one", "")) for row, plan in stream.plans)
    return [outcome for row, response in responses for outcome in read_outcomes(row, response)]


def _progress(title: str, unit: str, steps: range | None = None, total: int | None = None) -> tqdm:
    return tqdm(steps, title, total, unit=unit, disable=total == 0, mininterval=0.1 if os.isatty(2) else QUIET_SECONDS)
