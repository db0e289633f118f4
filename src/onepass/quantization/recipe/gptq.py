"""GPTQ: round a column at a time, and let the columns that are left make up for its error."""

import torch
from torch import Tensor

from onepass.quantization.grid import Grid, Scales
from onepass.quantization.recipe.statistics import Moments

BLOCK = 128  # columns; a multiple of every group size
DAMPENING = 0.01
# With fewer tokens per channel than this, dampening grows in proportion, or the fit would follow their noise.
# That is the usual case in the last layer, which sees only the rows that are read out.
AMPLE_TOKENS = 10


def inverse_factor(moments: Moments) -> Tensor:
    """The upper triangular U for which U^T U is the inverse of the dampened Hessian."""
    hessian = moments.hessian.flip(0, 1)  # reversed, one factorisation is enough
    share = DAMPENING * max(1, AMPLE_TOKENS * len(hessian) / moments.tokens)
    hessian.diagonal().add_((share * hessian.diagonal().mean()).clamp(min=1e-12))
    identity = torch.eye(len(hessian), device=hessian.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(hessian).flip(0, 1), identity, upper=True)


def refit(weight: Tensor, moments: Moments, factor: Tensor) -> Tensor:
    """W (X^T Xq)(Xq^T Xq)^-1: the weights that best give W's outputs from quantized inputs.

    It is computed as W plus a correction, so that dampening pulls towards W and not towards zero.
    """
    return weight if moments.drift is None else weight + weight @ moments.drift @ factor.T @ factor


def round_columns(weight: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Scales]:
    """The weights on the grid, [rows, groups, group size], and their scales."""
    columns, fitted = weight.T.clone(memory_format=torch.contiguous_format), []
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        block, local = columns[start:end], factor[start:end, start:end]
        errors = torch.empty_like(block)
        for i, column in enumerate(block):
            if i % grid.group_size == 0:
                fitted.append(grid.fit(block[i : i + grid.group_size].T))
            rounded = grid.snap(column[:, None], fitted[-1])[:, 0]
            errors[i] = (column - rounded) / local[i, i]
            column.copy_(rounded)
            block[i + 1 :].addr_(local[i, i + 1 :], errors[i], alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return grid.grouped(columns.T.contiguous()), tuple(torch.stack(scale, 1) for scale in zip(*fitted, strict=True))
