"""The operations that training runs on: the plain ones, with flash-linear-attention's scan where it works."""

import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepass.checkpoint.config import TextConfig
from onepass.kernels import PLAIN, Kernels
from onepass.kernels.plain.delta import CHUNK, Scan, chunked_scan
from onepass.kernels.plain.groups import upload

TOLERANCE = 0.05  # of the relative RMS gap; BF16 rounding gives about a tenth of it


def _delta_rule(projected: Tensor, *arguments: Any, scan: Scan = chunked_scan) -> tuple[Tensor, Tensor]:
    with torch.autocast(projected.device.type, enabled=False):  # the recurrence needs its FP32
        return PLAIN.delta_rule(projected, *arguments, scan=scan)


PLAIN_TRAINING = replace(PLAIN, delta_rule=_delta_rule)


def training_kernels(config: TextConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type != "cuda" or dtype != torch.bfloat16 or not find_spec("fla"):
        return PLAIN_TRAINING
    try:
        check_scan(flash_scan, config, device)
    except Exception as error:  # Triton's errors share no base; some pairings of it and a GPU are refused outright
        warnings.warn(f"training goes without flash-linear-attention: {error}", stacklevel=2)
        return PLAIN_TRAINING
    return replace(PLAIN, delta_rule=partial(_delta_rule, scan=flash_scan))


def flash_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None, counts: list[int],
    hands_on: bool = True,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`chunked_scan` by flash-linear-attention, which wants each segment's chunks in a row."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    owners = np.concatenate([np.arange(count) for count in counts])
    by_segment = owners.argsort(kind="stable")
    edges = np.concatenate([[0], np.bincount(owners).cumsum() * q.shape[1]])
    order = upload(by_segment, q.device)
    inputs = (q.bfloat16(), k.bfloat16(), v.bfloat16(), log_decay, beta.bfloat16())
    out, state = chunk_gated_delta_rule(
        *(x.index_select(0, order).flatten(0, 1)[None] for x in inputs),
        scale=1.0,
        initial_state=state,
        output_final_state=hands_on,
        state_v_first=True,
        cu_seqlens=upload(edges, q.device),
        cu_seqlens_cpu=torch.from_numpy(edges),
    )
    return out.view(v.shape).index_select(0, upload(by_segment.argsort(), q.device)), state


def check_scan(scan: Scan, config: TextConfig, device: torch.device) -> None:
    """Raises `RuntimeError` unless the scan's results and gradients are the plain one's, at this model's head sizes."""
    heads, key_size, value_size = (
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    counts, generator = [2, 1, 1], torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    tokens = sum(counts), CHUNK, heads
    q, k = torch.nn.functional.normalize(random(2, *tokens, key_size), dim=-1)
    v, state = random(*tokens, value_size), random(counts[0], heads, value_size, key_size)
    inputs = [
        x.clone().requires_grad_() for x in (q, k, v, random(*tokens).abs() / -20, random(*tokens).sigmoid(), state)
    ]
    probes = random(*v.shape), random(*state.shape)

    def run(candidate: Scan) -> list[Tensor]:
        results = [result.float() for result in candidate(*inputs, counts) if result is not None]
        return [*results, *torch.autograd.grad(results, inputs, probes)]

    for actual, expected in zip(run(scan), run(chunked_scan), strict=True):
        if not (gap := float(((actual - expected).norm() / expected.norm()).detach())) <= TOLERANCE:
            raise RuntimeError(f"its results differ from the plain scan's by {gap:.0%}")
