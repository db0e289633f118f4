"""Quantizing one layer that is in the device's memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from onepass.errors import OnepassError
from onepass.model.network import Network
from onepass.quantization import fp8
from onepass.quantization.config import Quantization
from onepass.quantization.grid import Grid
from onepass.quantization.int4 import Int4Grid
from onepass.quantization.linear import Packed
from onepass.quantization.nvfp4 import Nvfp4Grid
from onepass.quantization.projections import Projection, find_projections, replace_projections
from onepass.quantization.recipe import awq, gptq
from onepass.quantization.recipe.statistics import Magnitudes, Moments
from onepass.quantization.recipe.stream import Stream


@dataclass(eq=False)
class Site:
    """Projections that share an input. They share their AWQ scales, their statistics and their global scales."""

    projections: list[Projection]  # the first sees every token of that input
    weights: dict[str, Tensor]  # by name in a checkpoint: views of those to quantize
    bystanders: dict[str, Tensor]  # and of those that stay in BF16
    producer: Tensor | None  # the weight into which AWQ's scales fold: a norm's, or a projection's

    def stacked(self) -> Tensor:
        return torch.cat(list(self.weights.values())).float()


class LayerQuantizer:
    """It changes the layer's own weights: AWQ's scales are folded into them."""

    def __init__(self, network: Network, path: str, quantization: Quantization) -> None:
        self._network, self._path, self._quantization = network, path, quantization
        self._sites = _find_sites(network, path, quantization)
        self._largest: dict[Site, Tensor] = {}  # of each input channel

    def round(self, stream: Stream) -> dict[str, Packed]:
        """Each weight to the nearest value. Only NVFP4 reads the stream, for its inputs' global scales."""
        if self._quantization.scheme == "fp8":
            return {name: fp8.quantize(weight) for site in self._sites for name, weight in site.weights.items()}
        if self._quantization.scheme == "nvfp4":
            self._measure(stream)
        grids = {site: self._grid(site.stacked(), self._largest.get(site)) for site in self._sites}
        return {name: grids[site].round(weight) for site in self._sites for name, weight in site.weights.items()}

    def fit(self, stream: Stream, source: Stream) -> dict[str, Packed]:
        """AWQ, then GPTQ. `source` holds the stream's rows as the unquantized layers hand them on.

        Each site is quantized in a draft before the next is fitted, so it makes up for the errors of all before it.
        """
        self.balance(stream)
        draft = deepcopy(self._network, {id(x): x for x in (*self._network.parameters(), *self._network.buffers())})
        packed: dict[str, Packed] = {}
        for site in self._sites:
            tokens = zip(self._inputs(stream, draft, site), self._inputs(source, self._network, site), strict=True)
            packed |= self._fit_site(site, tokens)
            parts: dict[str, Packed | Tensor] = {**packed, **site.bystanders}
            replace_projections(draft, site.projections, self._quantization.scheme, draft.dtype, parts.__getitem__)
        return packed

    def balance(self, stream: Stream) -> None:
        """AWQ, which leaves the layer's outputs as they were."""
        magnitudes = self._measure(stream)
        for site in reversed(self._sites):  # down_proj's scales change up_proj, so they come before its search
            if site.producer is not None:
                fold = awq.fold_into_norm if site.producer.ndim == 1 else awq.fold_into_rows
                scales = fold(site.producer, awq.search(site.stacked(), magnitudes[site], self._grid))
                for weight in (*site.weights.values(), *site.bystanders.values()):
                    weight.mul_(scales)
                self._largest[site] = self._largest[site] / scales

    def _fit_site(self, site: Site, tokens: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Packed]:
        largest = self._largest[site]
        moments = Moments(len(largest), largest.device, self._grid(site.stacked(), largest))
        for x, exact in tokens:
            moments.add(x, exact)
        weight = gptq.refit(site.stacked(), moments)
        grid, sizes = self._grid(weight, largest), list(map(len, site.weights.values()))
        groups, scales = gptq.round_columns(weight, gptq.inverse_factor(moments), grid)
        parts = zip(site.weights, *(x.split(sizes) for x in (groups, *scales)), strict=True)
        return {name: grid.pack(rows, tuple(own)) for name, rows, *own in parts}

    def _inputs(self, stream: Stream, network: Network, site: Site) -> Iterator[Tensor]:
        return stream.inputs(network.get_submodule(self._path), network.get_submodule(site.projections[0].path))

    def _grid(self, weight: Tensor, largest_inputs: Tensor | None) -> Grid:
        if self._quantization.scheme == "int4":
            return Int4Grid(self._quantization.group_size)
        assert largest_inputs is not None
        return Nvfp4Grid.spanning(weight, largest_inputs)

    def _measure(self, stream: Stream) -> dict[Site, Magnitudes]:
        magnitudes = {site: Magnitudes(site.stacked().shape[1], stream.ends.device) for site in self._sites}
        self._watch(stream, magnitudes)
        self._largest = {site: seen.largest for site, seen in magnitudes.items()}
        if not all(largest.isfinite().all() for largest in self._largest.values()):
            raise OnepassError(
                f"the activations of {self._path} are not finite. Check the model with `onepass verify`."
            )
        return magnitudes

    def _watch(self, stream: Stream, statistics: dict[Site, Magnitudes]) -> None:
        def feed(record: Magnitudes) -> Callable[..., None]:
            return lambda _, inputs: record.add(inputs[0].float())

        with ExitStack() as hooks:
            for site, record in statistics.items():
                watched = self._network.get_submodule(site.projections[0].path)
                hooks.enter_context(watched.register_forward_pre_hook(feed(record)))
            for _ in stream.through(self._network.get_submodule(self._path)):
                pass


def _find_sites(network: Network, path: str, quantization: Quantization) -> list[Site]:
    tensors, mixer = network.checkpoint_tensors(), "self_attn" if network.get_submodule(path).attends else "linear_attn"
    found = {projection.path.removeprefix(f"{path}."): projection for projection in find_projections(network, path)}
    sites = []
    for modules, producer in (
        ((f"{mixer}.in_proj", f"{mixer}.q_proj"), "input_layernorm"),  # the last layer has its queries apart
        ((f"{mixer}.o_proj", f"{mixer}.out_proj"), None),
        (("mlp.gate_up_proj",), "post_attention_layernorm"),
        (("mlp.down_proj",), "mlp.up_proj"),
    ):
        present = [found[module] for module in modules if module in found]
        weights = {name: tensors[f"{name}.weight"] for projection in present for name in projection.parts}
        bystanders = {name: weights.pop(name) for name in list(weights) if not quantization.covers(name)}
        folded = tensors[f"{path}.{producer}.weight"] if producer else None
        sites.append(Site(present, weights, bystanders, folded))
    return sites
