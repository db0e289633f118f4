"""The serving network with a loss on top."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onepass.engine.packing import Frame
from onepass.kernels import Kernels
from onepass.kernels.layout import Bounds
from onepass.model.backbone import Layer
from onepass.model.network import Network
from onepass.model.tower import Block
from onepass.training.batch import Batch


class Learner(nn.Module):
    """Products run in `dtype`, whatever type the weights are kept in. The readout and the loss are FP32."""

    def __init__(self, network: Network, kernels: Kernels, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.kernels, self.dtype = network, kernels, dtype
        network.readout.float()

    def forward(self, batch: Batch) -> Tensor:
        """The sum of the prompts' losses."""
        return self.losses(batch).sum()

    def losses(self, batch: Batch) -> Tensor:
        """[readouts]: each one's weighted cross-entropy."""
        targets, temperatures, weights = map(self.upload, (batch.targets, batch.temperatures, batch.weights))
        logits = (self.logits(batch) / temperatures[:, None]).masked_fill(targets < 0, -torch.inf)
        return -weights * (targets * logits.log_softmax(1).masked_fill(targets < 0, 0)).sum(1)

    def logits(self, batch: Batch) -> Tensor:
        network, bounds = self.network, list(map(Bounds._make, batch.bounds.tolist()))
        packed = Frame(batch.capacity, network.config).view(self.upload(batch.numbers), bounds)
        with torch.autocast(network.device.type, self.dtype, enabled=self.dtype != torch.float32):
            embeddings = network.language_model.embed_tokens(packed.ids)
            if tower := batch.pixels and network.visual:
                media = [frames for run in batch.pixels for frames in self.upload(run).unbind()]
                seen = tower.encode(tower.embed(media), self.kernels).to(embeddings.dtype)
                rows, sources = self.upload(batch.placements)
                embeddings = embeddings.index_copy(0, rows, seen.index_select(0, sources))
            hidden = network.language_model(embeddings, packed, self.kernels)
        return network.readout(hidden.float())

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.network.device, non_blocking=self.network.device.type == "cuda")

    def recompute_layers(self) -> None:
        """Gradient checkpointing: keep only each layer's input, and run the layer again in the backward pass."""
        for module in self.network.modules():
            if isinstance(module, Layer | Block):
                run = partial(checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False)
                module.forward = run  # type: ignore[method-assign]
