"""Laying parts out as a packed pass. All of a pass's integers travel to the device as one array."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from onepass.checkpoint.config import Config
from onepass.engine.work import Part, Sight
from onepass.kernels.layout import TABLE_WIDTH, Bounds, Layout
from onepass.model.packed import Pass, PrefixMemory
from onepass.prompt.tokens import MediaSpan, Segment

ALIGNMENT = 4  # int32s; Triton would compile a kernel again for a pointer that is not a multiple of 16 bytes
END, SLOT = map(Bounds._fields.index, ("end", "slot"))
CONTEXT = slice(Bounds._fields.index("context_start"), SLOT)


class Capacity(NamedTuple):
    tokens: int
    segments: int
    roots: int
    readouts: int

    def holds(self, need: "Capacity") -> bool:
        return all(map(int.__ge__, self, need))


class Frame:
    """Where each input of a pass of one capacity lies in that array."""

    def __init__(self, capacity: Capacity, config: Config) -> None:
        self.capacity, self._decision = capacity, config.decision
        self.tail = config.text.linear_conv_kernel_dim - 1
        tokens, segments, roots, readouts = capacity
        sizes = [tokens, 3 * tokens, segments * TABLE_WIDTH, readouts, roots * self.tail]
        *starts, self.size = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        self.fields = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]

    def view(
        self,
        numbers: Tensor,
        segments: list[Bounds],
        recalled: Sequence[PrefixMemory] = (),
        kept: Mapping[int, PrefixMemory] | None = None,
        pause: Callable[[], None] | None = None,
    ) -> Pass:
        ids, positions, table, readouts, tail_rows = (numbers[field] for field in self.fields)
        branching, causal = self._decision.reads_once, self._decision.attention_mode == "causal"
        layout = Layout(segments, table.view(-1, TABLE_WIDTH), readouts, self.capacity.roots, branching, causal, pause)
        return Pass(ids, positions.view(-1, 3), tail_rows, layout, recalled, kept or {})


class Packing:
    """The parts of one pass in row order: the prefixes that must be read, then every branch."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parents = [part for part in parts if part.shared.unread]
        self.recalled = [part.shared.memory for part in parts if part.shared.memory]
        self.branches = [branch for part in parts for branch in part.branches]
        self.bounds: list[Bounds] = []
        self.media: list[tuple[int, MediaSpan, Sight]] = []  # with each span's first row
        self._segments: list[Segment] = []
        self._readouts: list[int] = []
        self._tokens = 0

        for part in self.parents:
            assert part.shared.prefix
            self._add(part, part.shared.prefix)
        in_pass = enumerate(self.bounds[:])
        # Recalled keys and values follow the pass's own, and recalled states follow the roots'.
        past_row = self._tokens + sum([branch.length for branch in self.branches])
        past_slot = len(self.parents)
        for part in parts:
            parent: tuple[int, ...] = ()
            if part.shared.memory:
                parent = past_row, past_row + part.shared.memory.length, past_slot
                past_row, past_slot = parent[1], past_slot + 1
            elif part.shared.prefix:
                slot, bounds = next(in_pass)
                parent = bounds.start, bounds.end, slot
            for branch in part.branches:
                self._add(part, branch, *parent)
        roots = len(self.parents) if parts[0].shared.prefix else len(self.bounds)
        self.need = Capacity(self._tokens, len(self.bounds), roots, len(self._readouts))

    def _add(self, part: Part, segment: Segment, context_start: int = 0, context_end: int = 0, slot: int = -1) -> None:
        start, first_readout = self._tokens, len(self._readouts)
        self._tokens = end = start + segment.length
        self._segments.append(segment)
        self._readouts += [end + index for index in segment.readouts]
        self.bounds.append(Bounds(start, end, context_start, context_end, slot, first_readout, len(self._readouts)))
        if part.shared.sights:
            for span in segment.spans:
                if isinstance(span, MediaSpan):
                    self.media.append((start, span, part.shared.sights[span.visual]))
                start += len(span.ids)

    def write(self, frame: Frame, numbers: np.ndarray) -> None:
        """Fill `numbers` [frame.size]."""
        tokens, segments, _, readout_count = self.need
        numbers.fill(0)
        ids, positions, table, readouts, tail_rows = (numbers[field] for field in frame.fields)
        np.concatenate([span.ids for segment in self._segments for span in segment.spans], out=ids[:tokens])
        readouts[:readout_count] = self._readouts
        table = table.reshape(-1, TABLE_WIDTH)
        table[:segments] = self.bounds
        table[segments:] = Bounds(tokens, tokens, readout_start=readout_count, readout_end=readout_count)
        if self.recalled:  # what is recalled follows the frame's padding too
            recalling = table[:, SLOT] >= self.need.roots
            table[recalling, CONTEXT] += frame.capacity.tokens - tokens
            table[recalling, SLOT] += frame.capacity.roots - self.need.roots
        if self.parents:
            ends = table[: len(self.parents), END, None]
            tail_rows[: ends.size * frame.tail] = (ends + np.arange(-frame.tail, 0)).ravel()

        positions = positions.reshape(-1, 3)
        counter = np.arange(tokens, dtype=np.int32)
        for segment, bounds in zip(self._segments, self.bounds, strict=True):
            if segment.position != bounds.start:
                counter[bounds.start : bounds.end] += segment.position - bounds.start
        positions[:tokens] = counter[:, None]
        for row, span, _ in self.media:  # a medium moves the counter by less than its length
            after = row + len(span.ids)
            end = table[np.searchsorted(table[:segments, END], row, side="right"), END]
            positions[row:after] = positions[row, 0] + span.positions
            positions[after:end] -= len(span.ids) - span.advance
