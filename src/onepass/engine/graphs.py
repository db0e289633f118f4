"""CUDA graphs by bucket of size. Segment bounds are read on the device, so a graph serves any mix of requests."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from onepass.engine.packing import Capacity, Frame, Packing
from onepass.kernels import Kernels
from onepass.kernels.layout import TABLE_WIDTH, Bounds, Layout
from onepass.model.network import Network
from onepass.model.packed import PrefixMemory
from onepass.model.tower import MERGE, Patches, Tower

# Past these sizes the device's work hides the cost of launching each kernel, so a graph gains nothing.
RECALLING_TOKENS = 512  # of the questions on a kept prefix
RECALLED_TOKENS = 4096  # of that prefix
TOWER_PATCHES = 8192
TOWER_STEP = 256  # patches: the least that an image has
TOWER_SEGMENTS = 32


def bucket_sizes(most: int) -> list[int]:
    """Steps of 32 tokens at first, then about a sixteenth of the size, which is the most that padding wastes."""
    sizes = [64]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(32 if sizes[-1] < 256 else 64, 1 << sizes[-1].bit_length() - 5))
    return sizes


def _front(flat: Tensor, *shape: int) -> Tensor:
    return flat[: math.prod(shape)].view(shape)


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def replay(self) -> Tensor:
        """All graphs share their memory, so the next replay of any may overwrite the result."""
        self.graph.replay()
        return self.output


Recorder = Callable[[Callable[[], Tensor]], Recording]


@dataclass
class PassGraph:
    frame: Frame
    numbers: Tensor  # its inputs
    ids: Tensor
    embeddings: Tensor
    forward: Callable[[], Tensor]
    recording: Recording = field(init=False)  # of `forward`


class Graphs:
    def __init__(self, network: Network, kernels: Kernels, most_tokens: int, example: PrefixMemory | None) -> None:
        """Every kernel must have run before, as nothing can compile during a capture. `example` is any kept prefix."""
        self._network, self._kernels = network, kernels
        self._sizes = bucket_sizes(most_tokens)
        # Every graph's large inputs, which are written just before it is replayed; and the tower's output.
        width = network.config.text.hidden_size
        size = max(self._sizes[-1] * width, TowerGraphs.exchanged(network.visual) if network.visual else 0)
        self._exchange = torch.zeros(size, dtype=network.dtype, device=network.device)
        self._past = [self._room_for_prefix(example)] if example else []
        self._pool = torch.cuda.graph_pool_handle()
        self._is_first = True
        self._fresh = [self._blank_pass(tokens, []) for tokens in self._sizes]
        short = [tokens for tokens in self._sizes if tokens <= RECALLING_TOKENS and self._past]
        self._recalling = [self._blank_pass(tokens, self._past) for tokens in short]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._fresh[0].forward()  # cuBLAS sets up a workspace on its first use of a stream
            torch.cuda.empty_cache()
            # Largest first, so that the others fit in the memory that it has freed.
            for graph in (*reversed(self._fresh), *self._recalling):
                graph.recording = self._record(graph.forward)
            self.tower = TowerGraphs(network.visual, kernels, self._exchange, self._record) if network.visual else None
        torch.cuda.synchronize()

    def fitting(self, packing: Packing) -> PassGraph | None:
        if len(packing.recalled) > 1 or any(memory.length > RECALLED_TOKENS for memory in packing.recalled):
            return None
        graphs = self._recalling if packing.recalled else self._fresh
        larger = graphs[bisect_left(self._sizes, packing.need.tokens) :]
        return next((graph for graph in larger if graph.frame.capacity.holds(packing.need)), None)

    def recall(self, memory: PrefixMemory) -> None:
        """Put a kept prefix where the recalling graphs read it."""
        sources, rooms = ([tensor for pair in held.layers for tensor in pair] for held in (memory, self._past[0]))
        for room, source in zip(rooms, sources, strict=True):
            (room if room.shape == source.shape else room[: memory.length]).copy_(source)

    def _room_for_prefix(self, example: PrefixMemory) -> PrefixMemory:
        room = PrefixMemory(RECALLED_TOKENS)
        for kind, (first, second) in zip(self._network.config.text.layer_types, example.layers, strict=True):
            rows = RECALLED_TOKENS if kind == "full_attention" else 1
            room.layers.append((first.new_zeros(rows, *first.shape[1:]), second.new_zeros(rows, *second.shape[1:])))
        return room

    def _blank_pass(self, tokens: int, recalled: Sequence[PrefixMemory]) -> PassGraph:
        # The fixed wording makes a whole prompt at least 64 tokens and a branch 32; a Box reads a row in 16 at most.
        config = self._network.config
        segments = tokens // (32 if config.decision.reads_once else 64)
        readouts = tokens // 16 if config.decision.question_types else segments
        frame = Frame(Capacity(tokens, segments, 0 if recalled else tokens // 64, readouts), config)
        numbers = torch.zeros(frame.size, dtype=torch.int32, device=self._network.device)  # all segments are empty
        batch, embeddings = frame.view(numbers, [], recalled), _front(self._exchange, tokens, config.text.hidden_size)
        forward = partial(self._network, embeddings, batch, self._kernels)
        return PassGraph(frame, numbers, batch.ids, embeddings, forward)

    def _record(self, run: Callable[[], Tensor]) -> Recording:
        is_first, self._is_first = self._is_first, False
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which collects garbage on every use. Other threads may be serving another model.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            if is_first:  # free blocks for what passes between layers, which would otherwise split the larger ones
                [torch.empty_like(self._exchange) for _ in range(4)]
            return Recording(graph, run())
        finally:
            graph.capture_end()


class TowerGraphs:
    def __init__(self, tower: Tower, kernels: Kernels, exchange: Tensor, record: Recorder) -> None:
        weight = tower.pos_embed.weight
        self._x, self._update = _front(exchange, 2, TOWER_PATCHES, weight.shape[1])
        self._positions = weight.new_zeros(TOWER_PATCHES, 2, dtype=torch.int64)
        self._table = weight.new_zeros(TOWER_SEGMENTS, TABLE_WIDTH, dtype=torch.int32)
        self._output = _front(exchange, TOWER_PATCHES // MERGE**2, tower.merger.linear_fc2.out_features)
        layout = Layout([], self._table, self._table[0, :0], TOWER_SEGMENTS)

        def run(rows: int) -> Tensor:  # into one buffer, or each graph would hold an output of its own
            patches = Patches(self._x[:rows], self._update[:rows], self._positions[:rows], layout)
            return self._output[: rows // MERGE**2].copy_(tower.encode(patches, kernels))

        sizes = range(TOWER_PATCHES, 0, -TOWER_STEP)
        self._recordings = {rows: record(partial(run, rows)) for rows in sizes}

    @staticmethod
    def exchanged(tower: Tower) -> int:
        """The most values that go in or come out."""
        return TOWER_PATCHES * max(2 * tower.pos_embed.embedding_dim, tower.merger.linear_fc2.out_features // MERGE**2)

    def encode(self, patches: Patches) -> Tensor | None:
        """As `Tower.encode`, or None if no graph is large enough."""
        rows, segments = len(patches.x), patches.layout.segments
        if rows > TOWER_PATCHES or len(segments) > TOWER_SEGMENTS:
            return None
        self._x[:rows], self._update[:rows], self._positions[:rows] = patches[:3]
        padded = segments + [Bounds(rows, rows)] * (TOWER_SEGMENTS - len(segments))
        self._table.copy_(torch.tensor(padded, dtype=torch.int32, pin_memory=True), non_blocking=True)
        return self._recordings[rows + -rows % TOWER_STEP].replay()[: rows // MERGE**2]
