"""The engine: runs one pass at a time on the device, without waiting for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.engine.cache import Cache
from onepass.engine.graphs import Graphs, PassGraph
from onepass.engine.packing import Frame, Packing
from onepass.engine.work import Part, Sight
from onepass.kernels import PLAIN, Kernels
from onepass.model.network import Network
from onepass.model.packed import PrefixMemory
from onepass.prompt.tokens import Segment

Logits = dict[Segment, np.ndarray]  # by branch: FP32 [readouts, 255]

TOWER_PIXELS = 8 << 20  # encoded together; this bounds the tower's working set


@dataclass(frozen=True, slots=True)
class Launched:
    """A pass that the device may still be running."""

    branches: list[Segment]
    logits: Tensor  # on the host
    done: torch.cuda.Event | None

    def is_done(self) -> bool:
        return not self.done or self.done.query()

    def wait(self) -> Logits:
        if self.done:
            self.done.synchronize()
        rows, start, logits = self.logits.numpy().copy(), 0, {}  # the copy frees the pinned memory
        for branch in self.branches:
            logits[branch] = rows[start : (start := start + len(branch.readouts))]
        return logits


class Engine:
    """One thread at a time may launch passes. Any thread may use the caches."""

    def __init__(self, network: Network, tower_cache_bytes: int = 0, prefix_cache_bytes: int = 0) -> None:
        self.network, self.device, self.dtype = network, network.device, network.dtype
        self.on_gpu = self.device.type == "cuda"
        self.kernels: Kernels = PLAIN
        self.graphs: Graphs | None = None
        self.replays = True  # the self-check turns this off, to run a graph's padded inputs without the graph
        self.tower_cache: Cache[Tensor] = Cache(tower_cache_bytes)
        self.prefix_cache: Cache[PrefixMemory] = Cache(prefix_cache_bytes)

    def release(self) -> None:
        """Let go of all device memory. Nothing can run after this."""
        self.graphs = None
        self.tower_cache.clear()
        self.prefix_cache.clear()
        del self.network
        with suppress(RuntimeError):  # the device may have failed
            torch.cuda.empty_cache()  # or a smaller model's weights would be cut from this one's block, and keep it all

    def on_device(self) -> AbstractContextManager[Any]:
        """Triton and CUDA graphs use the thread's current GPU, whichever one the tensors are on."""
        return torch.cuda.device(self.device.index) if self.on_gpu else nullcontext()

    def memory_bytes(self, prefix_tokens: int) -> int:
        """The size of a kept prefix."""
        text, item = self.network.config.text, self.dtype.itemsize
        attending = text.layer_types.count("full_attention")
        state = 4 * text.linear_num_value_heads * text.linear_value_head_dim * text.linear_key_head_dim
        keys_and_values = 2 * prefix_tokens * text.num_key_value_heads * text.head_dim * item
        return attending * keys_and_values + (len(text.layer_types) - attending) * state

    def stage_pixels(self, *shape: int) -> Tensor:
        """Host memory that the GPU can read while the host goes on."""
        with self.on_device():
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)

    def launch(self, parts: Sequence[Part], meanwhile: Callable[[], None] | None = None) -> Launched:
        """`meanwhile` is called between the layers of a pass that is not a graph, and may launch other passes."""
        with torch.inference_mode(), self.on_device():
            try:
                return self._launch(parts, meanwhile)
            except torch.OutOfMemoryError:
                if not self.tower_cache.nbytes + self.prefix_cache.nbytes:
                    raise
            self.tower_cache.clear()
            self.prefix_cache.clear()
            return self._launch(parts, meanwhile)

    def encode(self, sights: list[Sight]) -> Launched:
        """Start the tower on media that a later pass will read. `launch` encodes whatever it still needs."""
        with torch.inference_mode(), self.on_device():
            self._encode(sights, None)
            return Launched([], torch.empty(0, device="cpu"), self._mark())

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.on_gpu else None

    def _launch(self, parts: Sequence[Part], meanwhile: Callable[[], None] | None) -> Launched:
        packing = Packing(parts)
        if packing.media:
            self._encode([sight for _, _, sight in packing.media], meanwhile)
        kept = {
            root: PrefixMemory(part.shared.unread)
            for root, part in enumerate(packing.parents)
            if part.more or part.shared.cache_key
        }
        graph = self.graphs.fitting(packing) if self.graphs and not kept else None
        if self.graphs and graph and packing.recalled:
            self.graphs.recall(*packing.recalled)
        logits = self._replay(graph, packing) if graph else self._run(packing, kept, meanwhile)
        logits = logits[: packing.need.readouts].to("cpu", non_blocking=self.on_gpu)
        for root, memory in kept.items():
            shared = packing.parents[root].shared
            shared.memory = memory
            if shared.cache_key:
                self.prefix_cache.put(shared.cache_key, memory)
        return Launched(packing.branches, logits, self._mark())

    def _replay(self, graph: PassGraph, packing: Packing) -> Tensor:
        graph.numbers.copy_(self._stage(packing, graph.frame), non_blocking=True)
        self._embed(packing, graph.ids, graph.embeddings)
        return graph.recording.replay() if self.replays else graph.forward()

    def _run(self, packing: Packing, kept: dict[int, PrefixMemory], meanwhile: Callable[[], None] | None) -> Tensor:
        frame = Frame(packing.need, self.network.config)
        pause = self._between_layers(meanwhile)
        batch = frame.view(self._upload(self._stage(packing, frame)), packing.bounds, packing.recalled, kept, pause)
        embeddings = batch.ids.new_empty(len(batch.ids), self.network.readout.in_features, dtype=self.dtype)
        self._embed(packing, batch.ids, embeddings)
        with self._own_precision():
            return self.network(embeddings, batch, self.kernels, pause)

    def _embed(self, packing: Packing, ids: Tensor, out: Tensor) -> None:
        out.copy_(self.kernels.look_up(self.network.language_model.embed_tokens.weight, ids, out))
        for row, span, sight in packing.media:
            assert sight.embeddings is not None
            grids = span.pads.reshape(-1, span.visual.rows * span.visual.columns)  # each is a run of rows
            for first, values in zip(grids[:, 0].tolist(), sight.embeddings.chunk(len(grids)), strict=True):
                out[row + first : row + first + len(values)] = values

    def _between_layers(self, meanwhile: Callable[[], None] | None) -> Callable[[], None] | None:
        if meanwhile is None or not self.on_gpu:
            return meanwhile
        queued: list[torch.cuda.Event] = []

        def pace() -> None:  # stay one layer ahead of the device: it never idles, and other passes wait for no more
            queued.append(torch.cuda.current_stream().record_event())
            if len(queued) > 1:
                queued.pop(0).synchronize()
            meanwhile()

        return pace

    def _stage(self, packing: Packing, frame: Frame) -> Tensor:
        numbers = torch.empty(frame.size, dtype=torch.int32, device="cpu", pin_memory=self.on_gpu)
        packing.write(frame, numbers.numpy())
        return numbers

    def _upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=self.on_gpu)

    def _own_precision(self) -> AbstractContextManager[Any]:
        """A pass may run on the caller's thread, whose autocast must not reach it."""
        kind = self.device.type
        return torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext()

    def _encode(self, sights: list[Sight], meanwhile: Callable[[], None] | None) -> None:
        for sight in sights:  # another request may have brought the same medium since this one was decoded
            if sight.pixels is not None and sight.key in self.tower_cache:
                sight.embeddings = self.tower_cache.get(sight.key)
                sight.pixels = None if sight.embeddings is not None else sight.pixels
        waiting = [(sight, sight.pixels) for sight in dict.fromkeys(sights) if sight.pixels is not None]
        pace = self._between_layers(meanwhile)
        while waiting:
            totals = np.cumsum([sight.unseen_pixels for sight, _ in waiting])
            count = max(1, int((totals <= TOWER_PIXELS).sum()))
            batch, waiting = waiting[:count], waiting[count:]
            outputs = self.see([self._fit(pixels, sight.size) for sight, pixels in batch])
            for (sight, _), embeddings in zip(batch, outputs, strict=True):
                sight.pixels, sight.embeddings = None, embeddings.clone()  # a view would keep the whole batch alive
                self.tower_cache.put(sight.key, sight.embeddings)
            if pace:
                pace()

    def see(self, media: list[Tensor]) -> tuple[Tensor, ...]:
        """The tower's embeddings of frames on the device. The next launch may overwrite them."""
        tower = self.network.visual
        assert tower
        with self._own_precision():
            patches = tower.embed(media)
            embeddings = self.graphs.tower.encode(patches) if self.graphs and self.graphs.tower else None
            return tower.split(tower.encode(patches, self.kernels) if embeddings is None else embeddings, media)

    def _fit(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        pixels = self._upload(pixels)
        return pixels if pixels.shape[1:] == (*size, 3) else self.kernels.resize(pixels[0], *size)[None]
