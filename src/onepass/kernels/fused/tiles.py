"""Finding a program's share of the segment table, on the device, and sizing tiles to the card."""

from functools import cache

import torch
import triton
import triton.language as tl

from onepass.kernels.layout import TABLE_WIDTH, Bounds

WIDTH = tl.constexpr(TABLE_WIDTH)
START, END, CONTEXT_START, CONTEXT_END, SLOT, READOUT_START, READOUT_END = map(tl.constexpr, range(len(Bounds._fields)))


def tile_count(rows: int, segments: int, tile: int) -> int:
    """Enough programs for `find_tile` however the rows are cut."""
    return rows // tile + segments


@triton.jit
def find_tile(
    table: tl.tensor,
    segments: tl.tensor,
    program: tl.tensor,
    COLUMN: tl.constexpr,
    REPEAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The table row of the program's segment, and the offset of its tile in that segment, which may be past its end.

    A segment has REPEAT tile rows per token, and starts at its table entry COLUMN. Segment s owns the programs from
    start * REPEAT // TILE + s on: that rises with s and always leaves room, so the host builds no list of tiles.
    """
    found = 0
    for first in range(0, segments, 128):
        index = first + tl.arange(0, 128)
        starts = tl.load(table + index * WIDTH + COLUMN, mask=index < segments, other=0)
        found += tl.sum(((index < segments) & (starts * REPEAT // TILE + index <= program)).to(tl.int32))
    bounds = table + (found - 1) * WIDTH
    return bounds, (program - (tl.load(bounds + COLUMN) * REPEAT // TILE + found - 1)) * TILE


@cache
def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for any other maker's device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def is_roomy(device: torch.device) -> bool:
    """Whether a block may take Hopper's 227 KB of shared memory. Otherwise tiles must fit the 64 KB of AMD's cards."""
    if device.type != "cuda":
        return False
    return bool(triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"] >= 227 << 10)
