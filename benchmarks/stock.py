"""The baseline: transformers' own Qwen3.5 on the very same weights, with the masks of the checkpoints' runtime."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Qwen3_5Config
from transformers.models.qwen3_5 import modeling_qwen3_5

from onepass.model.network import Network
from onepass.prompt.tokens import Segment


def stock_model(network: Network, config: dict[str, Any]) -> nn.Module:
    """`config` is the content of config.json. The weights are shared, not copied."""
    with torch.device("meta"):
        model = modeling_qwen3_5.Qwen3_5Model(Qwen3_5Config.from_dict(config, attn_implementation="sdpa"))
    model.load_state_dict(network.checkpoint_tensors(), assign=True)
    for owner, name in ((model.language_model, "rotary_emb"), (model.visual, "rotary_pos_emb")):
        setattr(owner, name, type(getattr(owner, name))(owner.config).to(network.device))
    for module in model.modules():
        if isinstance(module, modeling_qwen3_5.Qwen3_5Attention):
            module.is_causal = network.config.decision.attention_mode == "causal"
    return model.eval().requires_grad_(False)


def prompt_ids(prefix: Segment | None, branch: Segment) -> Tensor:
    spans = [*(prefix.spans if prefix else ()), *branch.spans]
    return torch.from_numpy(np.concatenate([span.ids for span in spans])).long()


def hidden_states(model: nn.Module, ids: Tensor, prefix_length: int = 0, **inputs: Any) -> Tensor:
    """Each row of `ids` [rows, tokens] is one whole prompt. A prefix does not see the tokens after it."""
    mask = None
    if prefix_length:
        after = torch.arange(ids.shape[1], device=ids.device) >= prefix_length
        mask = (after[:, None] | ~after)[None, None]
    masks = {"full_attention": mask, "linear_attention": None}
    return model(input_ids=ids, attention_mask=masks, use_cache=False, **inputs).last_hidden_state


def text_logits(model: nn.Module, network: Network, prefix: Segment | None, branch: Segment) -> np.ndarray:
    ids = prompt_ids(prefix, branch)[None].to(network.device)
    hidden = hidden_states(model.language_model, ids, prefix.length if prefix else 0)[0, list(branch.readouts)]
    return network.readout(hidden.float()).cpu().numpy()


@contextmanager
def reference_delta_rule() -> Iterator[None]:
    """transformers' own DeltaNet, which computes in FP32, even where flash-linear-attention is installed."""
    plain = inspect.unwrap(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    with mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", plain):
        yield


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Run the backbone in FP32, widening one layer's weights at a time so that the largest model fits."""
    narrow: dict[nn.Parameter, Tensor] = {}

    def widen(module: nn.Module, _: object) -> None:
        for weight in module.parameters():
            narrow[weight], weight.data = weight.data, weight.data.float()

    def restore(module: nn.Module, *_: object) -> None:
        for weight in module.parameters():
            weight.data = narrow.pop(weight)

    text = model.language_model
    with ExitStack() as hooks:
        hooks.enter_context(text.embed_tokens.register_forward_hook(lambda _, __, rows: rows.float()))
        for layer in text.layers:
            hooks.enter_context(layer.register_forward_pre_hook(widen))
            hooks.enter_context(layer.register_forward_hook(restore))
        yield
