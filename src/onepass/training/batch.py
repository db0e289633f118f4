"""One pass of training as a few host tensors, so that another thread or process can prepare it."""

from collections.abc import Iterable
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepass.checkpoint.config import READOUT_ROWS, Config
from onepass.engine.packing import Capacity, Frame, Packing
from onepass.media import decode
from onepass.training.examples import Example


class Batch(NamedTuple):
    capacity: Capacity
    numbers: Tensor  # as `Frame` lays them out
    bounds: Tensor  # [segments, TABLE_WIDTH]
    pixels: list[Tensor]  # runs of pictures, or of frame pairs, of one size: uint8 [count, 1 or 2, H, W, 3]
    placements: Tensor  # [2, media tokens]: a row of the pass, and the row of the tower's output that goes there
    targets: Tensor  # [readouts, 255]: probabilities, or -1 for a row of the readout that takes no part
    temperatures: Tensor  # [readouts]
    weights: Tensor  # [readouts]
    prompts: int

    @classmethod
    def pack(cls, packing: Packing, examples: Iterable[Example], config: Config) -> "Batch":
        frame = Frame(packing.need, config)
        numbers = np.empty(frame.size, np.int32)
        packing.write(frame, numbers)

        decoded = dict(decode([span.visual for _, span, _ in packing.media]))
        # The tower reads each frame pair by itself, so clips of any length can be joined.
        runs = groupby(decoded.values(), lambda frames: (min(len(frames), 2), *frames.shape[1:]))
        pixels = [torch.cat(list(run)).view(-1, *shape) for shape, run in runs]
        firsts = dict(zip(decoded, accumulate((visual.tokens for visual in decoded), initial=0), strict=False))
        placements = [
            np.stack([row + span.pads, firsts[span.visual] + np.arange(len(span.pads))])
            for row, span, _ in packing.media
        ]

        goals = {branch: own for example in examples for branch, own in example.goals.items()}
        wanted = [goal for branch in packing.branches for goal in goals[branch]]
        targets = np.full((len(wanted), READOUT_ROWS), -1, np.float32)
        for target, goal in zip(targets, wanted, strict=True):
            target[: len(goal.probabilities)] = goal.probabilities
        return cls(
            packing.need,
            torch.from_numpy(numbers),
            torch.tensor(packing.bounds),
            pixels,
            torch.from_numpy(np.concatenate([np.empty((2, 0), np.int64), *placements], axis=1)),
            torch.from_numpy(targets),
            torch.tensor([goal.temperature for goal in wanted], dtype=torch.float32),
            torch.tensor([goal.weight for goal in wanted], dtype=torch.float32),
            len(packing.branches),
        )
