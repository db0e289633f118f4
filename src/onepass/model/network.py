"""The whole network of a checkpoint: backbone, tower and readout."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

from onepass.checkpoint.config import READOUT_ROWS, Config
from onepass.kernels import Kernels
from onepass.model.backbone import Backbone
from onepass.model.layers import MergedLinear
from onepass.model.packed import Pass
from onepass.model.tower import Tower


def weight_bytes(module: nn.Module) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in chain(module.parameters(), module.buffers()))


class Network(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.language_model = Backbone(config.text)
        self.visual = Tower(config.vision) if config.vision else None
        self.readout = nn.Linear(config.text.hidden_size, READOUT_ROWS, bias=False)

    @classmethod
    def allocate(cls, config: Config, device: torch.device, dtype: torch.dtype) -> "Network":
        """A network for inference whose weights are yet to be written."""
        with torch.device("meta"):
            network = cls(config).to(dtype)
        network.readout.to(getattr(torch, config.decision.readout_dtype))
        for module in network.modules():
            for name, outline in module.named_parameters(recurse=False):
                storage = torch.empty_strided(outline.shape, outline.stride(), dtype=outline.dtype, device=device)
                setattr(module, name, nn.Parameter(storage, requires_grad=False))
        return network

    @property
    def device(self) -> torch.device:
        return self.readout.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.language_model.norm.weight.dtype

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        """Views of all weights but the readout's, under their names in a checkpoint."""
        tensors = self.state_dict()
        del tensors["readout.weight"]
        for path, module in self.named_modules():
            if isinstance(module, MergedLinear):
                del tensors[f"{path}.weight"]
                owner = path.rpartition(".")[0]
                tensors.update({f"{owner}.{name}.weight": part for name, part in module.split_weight().items()})
        return tensors

    def forward(
        self, embeddings: Tensor, batch: Pass, kernels: Kernels, after_layer: Callable[[], None] | None = None
    ) -> Tensor:
        """FP32 logits [readouts, 255], before any temperature."""
        hidden = self.language_model(embeddings, batch, kernels, after_layer)
        return self.readout(hidden.to(self.readout.weight.dtype)).float()
