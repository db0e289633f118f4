"""What the mixing operations share in running many short segments at once.

A group's rows are gathered by index and padded. Padding repeats its own segment's last row, so that a NaN stays in
its segment, and its results go to a spare row past the end of the output.
"""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from onepass.kernels.layout import TABLE_WIDTH, Layout

# Values in a group's widest tensor. A CPU gains only while they stay in its cores' caches. A GPU gains from fewer
# launches, and in training the backward pass keeps every group's tensors anyway.
CPU_VALUES, GPU_VALUES, GPU_TRAINING_VALUES = 1 << 19, 1 << 24, 1 << 26


def group_rows(x: Tensor) -> int:
    """How many rows as wide as x's a group may gather."""
    values = GPU_TRAINING_VALUES if x.requires_grad else GPU_VALUES
    if x.is_cpu:
        values = min(CPU_VALUES * torch.get_num_threads(), GPU_VALUES)
    return max(1, values // x.shape[1:].numel())


def host_table(layout: Layout) -> np.ndarray:
    """[TABLE_WIDTH, segments], without waiting for the device."""
    return np.fromiter(chain.from_iterable(layout.segments), np.int64).reshape(-1, TABLE_WIDTH).T


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, whose backward pass would sort the indices."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape)
