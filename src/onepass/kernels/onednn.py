"""The plain operations on an x86 CPU with BF16 instructions, with their products and convolutions sent to oneDNN.

As on a GPU's tensor cores, operands are BF16 and sums are FP32. Nothing here needs a compiler, or can be trained.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from onepass.kernels import PLAIN, Kernels, plain

USUAL_TOKENS = 128  # oneDNN packs a weight for some size of input, and takes any
BLOCK_SCORES, BLOCK_QUERIES = 1 << 18, 256  # attention goes by blocks that stay in the cache, but of no fewer queries


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    native = device.type == "cpu" and dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return bool(native) and torch.backends.mkldnn.is_available()


def choose_kernels() -> Kernels:
    """PyTorch's own attention is quick only with AMX."""
    kernels = replace(PLAIN, delta_rule=partial(plain.delta_rule, convolve=_convolve))
    if torch.cpu.get_capabilities().get("amx_bf16"):
        return kernels
    return replace(kernels, attend=partial(plain.attend, attention=_attention))


class PrepackedLinear(nn.Module):
    """An ordinary product packs its weight for the cache on every call."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self.packed = nn.Buffer(torch.ops.mkldnn._reorder_linear_weight(linear.weight, USUAL_TOKENS))

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


def prepack(module: nn.Module) -> None:
    """One weight at a time, so that the model is never in memory twice."""
    for path in [path for path, child in module.named_modules() if isinstance(child, nn.Linear)]:
        module.set_submodule(path, PrepackedLinear(cast(nn.Linear, module.get_submodule(path))))


def _convolve(window: Tensor, conv: Tensor) -> Tensor:
    image = window[:, None].permute(0, 3, 1, 2)  # one pixel high, with its channels last in memory
    mixed = torch.ops.mkldnn._convolution_pointwise(
        image, conv[:, :, None].contiguous(), None, [0, 0], [1, 1], [1, 1], len(conv), "swish", [], ""
    )
    return mixed[:, :, 0].mT


def _attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """A product's result can only be BF16, which is too coarse for a large score.

    So the scores are computed twice: the second time, each row's largest is taken off before they are rounded.
    """
    (segments, rows, heads, size), (keys, key_heads) = q.shape, k.shape[1:3]
    group, scale, out = heads // key_heads, size**-0.5, q.new_empty(q.shape)
    step = max(BLOCK_SCORES // (segments * heads * keys), -(-BLOCK_QUERIES // group))
    k, v = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (k, v))
    for start in range(0, rows, step):
        block, end = slice(start, start + step), min(start + step, rows)
        queries = q[:, block].unflatten(2, (key_heads, group)).transpose(1, 2).reshape(len(k), -1, size)
        scores = torch.bmm(queries, k.mT)
        by_row = scores.view(segments, key_heads, end - start, group, keys)
        if mask is None and not causal:
            by_row.copy_(by_row.amax(-1, keepdim=True) * -scale)
        else:
            if mask is None:
                seen = torch.arange(keys) <= torch.arange(start, end)[:, None]
            else:
                seen = mask.expand(segments, 1, rows, keys)[:, :, block]
            hidden = scores.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)[..., None, :]
            torch.add(by_row.add_(hidden).amax(-1, keepdim=True) * -scale, hidden, out=by_row)
        mixed = torch.bmm(scores.baddbmm_(queries, k.mT, alpha=scale).softmax(-1), v)
        out[:, block].unflatten(2, (key_heads, group)).copy_(mixed.view(*by_row.shape[:4], size).transpose(1, 2))
    return out
