"""One CUDA graph per token bucket. Segment bounds are read on the device, so a graph serves any mix of requests."""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from onepass.engine.packing import Capacity, Frame
from onepass.kernels import Kernels
from onepass.model.network import Network


def bucket_sizes(most: int) -> list[int]:
    """Steps of 32 tokens at first, then about a sixteenth of the size, which is the most that padding wastes."""
    sizes = [64]
    while sizes[-1] < most:
        sizes.append(sizes[-1] + max(32 if sizes[-1] < 256 else 64, 1 << sizes[-1].bit_length() - 5))
    return sizes


@dataclass(frozen=True)
class Graph:
    frame: Frame
    numbers: Tensor  # the graph's inputs,
    ids: Tensor
    embeddings: Tensor
    logits: Tensor  # and its output, which the next replay of any graph may overwrite
    graph: torch.cuda.CUDAGraph


class Graphs:
    def __init__(self, network: Network, kernels: Kernels, most_tokens: int) -> None:
        """Every kernel must have run once before, since nothing can be compiled during a capture."""
        self._network, self._kernels = network, kernels
        self._sizes = bucket_sizes(most_tokens)
        width = network.config.text.hidden_size
        self._embeddings = torch.zeros(self._sizes[-1], width, dtype=network.dtype, device=network.device)
        self._pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with torch.cuda.stream(torch.cuda.Stream()):
            # Largest first, so that the others fit in the memory that it has freed.
            self._graphs = [self._capture(tokens) for tokens in reversed(self._sizes)][::-1]
        torch.cuda.synchronize()

    def fitting(self, need: Capacity) -> Graph | None:
        larger = self._graphs[bisect_left(self._sizes, need.tokens) :]
        return next((graph for graph in larger if graph.frame.capacity.holds(need)), None)

    def _capture(self, tokens: int) -> Graph:
        # The fixed wording makes a whole prompt at least 64 tokens and a branch 32; a Box reads a row in 16 at most.
        config, roots = self._network.config, tokens // 64
        segments = tokens // 32 if config.decision.reads_once else roots
        readouts = tokens // 16 if config.decision.question_types else segments
        frame = Frame(Capacity(tokens, segments, roots, readouts), config)
        numbers = torch.zeros(frame.size, dtype=torch.int32, device=self._network.device)  # all segments are empty
        batch, embeddings = frame.view(numbers, []), self._embeddings[:tokens]
        if tokens == self._sizes[-1]:  # cuBLAS sets up a workspace on its first use of a stream
            self._network(embeddings[:64], Frame(Capacity(64, 1, 1, 1), config).view(numbers, []), self._kernels)
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which collects garbage on every use. Other threads may be serving another model.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            logits = self._network(embeddings, batch, self._kernels)
        finally:
            graph.capture_end()
        return Graph(frame, numbers, batch.ids, embeddings, logits, graph)
