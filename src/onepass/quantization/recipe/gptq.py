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
# Least squares shrinks the weights along the inputs' faint directions, where rounding noise rivals the signal. That
# lowers each token's error, but noise averages out over tokens and layers, and lost signal does not. So the refit is
# dampened by the Hessian's whole mean diagonal, which confines it to the strong directions.
REFIT_DAMPENING = 1.0
# Of a group's range. Below 1 its extremes are clipped; near 1.5, E2M1 leaves out its widest step, from 4 to 6.
STRETCHES = (1, 0.85, 0.92, 1.08, 1.17, 1.3, 1.4, 1.5)


def inverse_factor(moments: Moments) -> Tensor:
    """The upper triangular U for which U^T U is the inverse of the dampened Hessian."""
    share = DAMPENING * max(1, AMPLE_TOKENS * len(moments.hessian) / moments.tokens)
    lower = _cholesky(moments.hessian.flip(0, 1), share)  # reversed, one factorisation is enough
    return torch.linalg.solve_triangular(lower.flip(0, 1), torch.eye(len(lower), device=lower.device), upper=True)


def refit(weight: Tensor, moments: Moments) -> Tensor:
    """W (X^T Xq)(Xq^T Xq)^-1: the weights that best give the source's outputs from quantized inputs.

    It is computed as W plus a correction, so that dampening pulls towards W and not towards zero.
    """
    lower = _cholesky(moments.hessian.clone(), REFIT_DAMPENING)
    return weight + torch.cholesky_solve((weight @ moments.drift).T, lower).T


def best_scales(groups: Tensor, grid: Grid) -> Scales:
    """For weights [rows, group size]: of the scales that span each stretch of a row, those that round it best."""
    tried = grid.fit(torch.stack([groups * stretch for stretch in STRETCHES]))
    best = (grid.snap(groups, tried) - groups).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    return tuple(scale.gather(0, best)[0] for scale in tried)


def round_columns(weight: Tensor, factor: Tensor, grid: Grid) -> tuple[Tensor, Scales]:
    """The weights on the grid, [rows, groups, group size], and their scales."""
    columns, fitted = weight.T.clone(memory_format=torch.contiguous_format), []
    for start in range(0, len(columns), BLOCK):
        end = start + BLOCK
        block, local = columns[start:end], factor[start:end, start:end]
        errors = torch.empty_like(block)
        for i, column in enumerate(block):
            if i % grid.group_size == 0:
                fitted.append(best_scales(block[i : i + grid.group_size].T, grid))
            rounded = grid.snap(column[:, None], fitted[-1])[:, 0]
            errors[i] = (column - rounded) / local[i, i]
            column.copy_(rounded)
            block[i + 1 :].addr_(local[i, i + 1 :], errors[i], alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, errors, alpha=-1)
    return grid.grouped(columns.T.contiguous()), tuple(torch.stack(scale, 1) for scale in zip(*fitted, strict=True))


def _cholesky(hessian: Tensor, dampening: float) -> Tensor:
    """It dampens `hessian` in place."""
    hessian.diagonal().add_((dampening * hessian.diagonal().mean()).clamp(min=1e-12))
    return torch.linalg.cholesky(hessian)
