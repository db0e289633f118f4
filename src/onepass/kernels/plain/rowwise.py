"""The operations that treat each row alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def rms_norm(x: Tensor, scale: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], scale, eps)


def look_up(table: Tensor, ids: Tensor, room: Tensor) -> Tensor:
    """Rows of a table that may be on the host, on the ids' device. A kernel may write them into `room`."""
    return table.index_select(0, ids.to(table.device)).to(ids.device)


def project(x: Tensor, linear: nn.Module) -> Tensor:
    return linear(x)


def add_norm(
    x: Tensor, update: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, reader: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """The residual stream [rows, width] with `update` added, and its norm. A kernel may overwrite both inputs.

    With a bias that is the tower's LayerNorm; without, the backbone's RMS norm, which scales by 1 + weight.
    `reader`, here and in `swiglu`, is the only layer that will be given the result, so a kernel may round it for it.
    """
    if update is not None:
        x = x + update
    if bias is not None:
        return x, F.layer_norm(x, weight.shape, weight, bias, eps)
    return x, rms_norm(x, 1 + weight.float(), eps).to(x.dtype)


def swiglu(y: Tensor, gate_up_proj: nn.Module, reader: nn.Module | None = None) -> Tensor:
    gate, up = gate_up_proj(y).chunk(2, dim=-1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """RoPE on the first 2n dimensions of x [rows, heads, size] by cos, sin [rows, n], after an optional RMS norm."""
    y = x.float() if norm is None else rms_norm(x, 1 + norm.float(), eps)
    pairs = cos.shape[-1]
    first, second, rest = y.split([pairs, pairs, y.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
