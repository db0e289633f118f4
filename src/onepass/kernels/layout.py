"""How the flat rows of a pass are cut into segments: all that the mixing operations know about requests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

TABLE_WIDTH = 7


class Bounds(NamedTuple):
    """One segment, and one row of the segment table. A child also attends to its parent and continues its state."""

    start: int  # its own tokens
    end: int
    context_start: int = 0  # its parent's keys and values; these lie past the pass's tokens if the parent is recalled
    context_end: int = 0
    slot: int = -1  # its parent's DeltaNet state and convolution tail, or -1 for a root
    readout_start: int = 0  # its entries in `Layout.readouts`
    readout_end: int = 0


@dataclass(frozen=True)
class Layout:
    """Segments lie in row order with no gaps, roots first. Empty segments and unused rows may pad the end.

    Root i writes slot i. The slots of parents recalled from an earlier pass follow, from `roots` on.
    The fused kernels read only the tensors and the capacities, so that one CUDA graph serves any mix of requests.
    """

    segments: list[Bounds]
    table: Tensor  # int32 [segment capacity, TABLE_WIDTH]: `segments` on the device
    readouts: Tensor  # int32 [readout capacity]: the rows whose hidden states are wanted
    roots: int  # root capacity
    branching: bool = False  # whether any segment may be a child
    causal: bool = False
    pause: Callable[[], None] | None = None  # called between the slices of a long plain attention
    # What the plain operations work out from the segments, once for all layers.
    plans: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False, repr=False, compare=False)
