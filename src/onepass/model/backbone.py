"""The hybrid language backbone: Gated DeltaNet and full-attention layers over a packed pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from onepass.checkpoint.config import TextConfig
from onepass.kernels import Kernels
from onepass.kernels.operand import Operand
from onepass.kernels.plain import DeltaWeights
from onepass.model.layers import MergedLinear, Norm, Rotary
from onepass.model.packed import Pass

MLP_SLICE = 16384  # tokens; the MLP's activations are the widest of a layer


class Context(NamedTuple):
    """What every layer of one pass is given."""

    batch: Pass
    kernels: Kernels
    cos: Tensor  # [tokens, rotated pairs]
    sin: Tensor

    def at_readouts(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.batch.layout.readouts)

    def recall(self, layer: int) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [memory.layers[layer] for memory in self.batch.recalled]
        return [first for first, _ in pairs], [second for _, second in pairs]


def _join(tensors: list[Tensor]) -> Tensor:
    """`torch.cat`, without the copy when only one tensor has rows."""
    filled = [tensor for tensor in tensors if len(tensor)]
    return filled[0] if len(filled) == 1 else torch.cat(tensors)


class Attention(nn.Module):
    def __init__(self, config: TextConfig, index: int, readouts_only: bool) -> None:
        super().__init__()
        self.index, self.readouts_only, self.head_size = index, readouts_only, config.head_dim
        hidden, width = config.hidden_size, config.num_attention_heads * config.head_dim
        self.key_width = config.num_key_value_heads * config.head_dim
        if readouts_only:
            self.q_proj = nn.Linear(hidden, 2 * width, bias=False)
            self.in_proj = MergedLinear(hidden, k_proj=self.key_width, v_proj=self.key_width)
        else:
            self.in_proj = MergedLinear(hidden, k_proj=self.key_width, v_proj=self.key_width, q_proj=2 * width)
        self.q_norm = Norm(config.head_dim, config.rms_norm_eps)
        self.k_norm = Norm(config.head_dim, config.rms_norm_eps)
        self.o_proj = nn.Linear(width, hidden, bias=False)

    def forward(self, y: Operand, context: Context) -> Tensor:
        batch, kernels, cos, sin = context
        projected = kernels.project(y, self.in_proj)
        k, v = projected[:, : 2 * self.key_width].unflatten(1, (2, -1, self.head_size)).unbind(1)
        k = kernels.rotate(k, cos, sin, self.k_norm.weight, self.k_norm.eps)
        for root, memory in batch.kept.items():
            start, end = batch.layout.segments[root][:2]
            memory.layers.append((k[start:end].clone(), v[start:end].clone()))
        if batch.recalled:
            keys, values = context.recall(self.index)
            k, v = torch.cat([k, *keys]), torch.cat([v, *values])

        if self.readouts_only:
            assert isinstance(y, Tensor)
            y, cos, sin = map(context.at_readouts, (y, cos, sin))
            queries = kernels.project(y, self.q_proj)
        else:
            queries = projected[:, 2 * self.key_width :]
        q, gate = queries.unflatten(1, (-1, 2, self.head_size)).unbind(2)  # each head's query, then its gate
        q = kernels.rotate(q, cos, sin, self.q_norm.weight, self.q_norm.eps)
        return kernels.project(kernels.attend(q, k, v, gate, batch.layout, self.readouts_only), self.o_proj)


class DeltaNet(nn.Module):
    def __init__(self, config: TextConfig, index: int, readouts_only: bool) -> None:
        super().__init__()
        self.index, self.readouts_only = index, readouts_only
        self.key_heads, self.key_size = config.linear_num_key_heads, config.linear_key_head_dim
        heads = config.linear_num_value_heads
        width = heads * config.linear_value_head_dim
        channels = 2 * self.key_heads * self.key_size + width
        self.in_proj = MergedLinear(
            config.hidden_size, in_proj_qkv=channels, in_proj_z=width, in_proj_a=heads, in_proj_b=heads
        )
        taps = torch.empty(config.linear_conv_kernel_dim, 1, channels)  # in memory, each tap is one contiguous row
        self.conv1d = nn.ParameterDict({"weight": taps.permute(2, 1, 0)})
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = Norm(config.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = nn.Linear(width, config.hidden_size, bias=False)

    def forward(self, y: Operand, context: Context) -> Tensor:
        batch, kernels, conv = context.batch, context.kernels, self.conv1d["weight"]
        projected = kernels.project(y, self.in_proj)
        tails = recalled = None
        if batch.layout.branching:
            channels, _, taps = conv.shape
            old_tails, old_states = context.recall(self.index)
            tails = _join([projected[batch.tail_rows, :channels].view(-1, taps - 1, channels), *old_tails])
            recalled = _join(old_states) if old_states else None
        weights = DeltaWeights(
            conv, self.A_log, self.dt_bias, self.norm.weight, self.key_heads, self.key_size, self.norm.eps
        )
        out, states = kernels.delta_rule(projected, weights, batch.layout, tails, recalled)
        if tails is not None:
            for root, memory in batch.kept.items():
                memory.layers.append((tails[root : root + 1].clone(), states[root : root + 1].clone()))
        return kernels.project(context.at_readouts(out) if self.readouts_only else out, self.out_proj)


class MLP(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        width = config.intermediate_size
        self.gate_up_proj = MergedLinear(config.hidden_size, gate_proj=width, up_proj=width)
        self.down_proj = nn.Linear(width, config.hidden_size, bias=False)

    def forward(self, y: Operand, kernels: Kernels) -> Tensor:
        if len(y) > MLP_SLICE:
            return torch.cat([self(y[row : row + MLP_SLICE], kernels) for row in range(0, len(y), MLP_SLICE)])
        return kernels.project(kernels.swiglu(y, self.gate_up_proj, self.down_proj), self.down_proj)


class Layer(nn.Module):
    """The last layer mixes from every token, but computes everything else at the readout rows alone."""

    def __init__(self, config: TextConfig, index: int) -> None:
        super().__init__()
        self.is_last = index == len(config.layer_types) - 1
        self.attends = config.layer_types[index] == "full_attention"
        if self.attends:
            self.self_attn = Attention(config, index, self.is_last)
        else:
            self.linear_attn = DeltaNet(config, index, self.is_last)
        self.input_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = Norm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, update: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """Takes and returns the residual stream and an update to it, which the next norm adds."""
        mixer, kernels = self.self_attn if self.attends else self.linear_attn, context.kernels
        x, y = self.input_layernorm(x, update, kernels, None if self.is_last else mixer.in_proj)
        update = mixer(y, context)
        x = context.at_readouts(x) if self.is_last else x
        x, y = self.post_attention_layernorm(x, update, kernels, self.mlp.gate_up_proj)
        return x, self.mlp(y, kernels)


class Backbone(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), False)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(len(config.layer_types)))
        self.norm = Norm(config.hidden_size, config.rms_norm_eps)
        pairs = int(config.head_dim * config.partial_rotary_factor) // 2
        # Interleaved M-RoPE: pairs take time, height and width in turn, and time once an axis has had its share.
        axes = [j % 3 if j < 3 * config.mrope_section[j % 3] else 0 for j in range(pairs)]
        self.rotary = Rotary(config.rope_theta, [j / pairs for j in range(pairs)], axes)

    def forward(
        self, x: Tensor, batch: Pass, kernels: Kernels, after_layer: Callable[[], None] | None = None
    ) -> Tensor:
        """From embeddings [tokens, hidden] to normed hidden states [readouts, hidden]."""
        context = Context(batch, kernels, *self.rotary(batch.positions))
        update = None
        for layer in self.layers:
            x, update = layer(x, update, context)
            if after_layer:
                after_layer()
        return self.norm(x, update, kernels)[1]
