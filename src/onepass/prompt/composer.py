"""Tokenizing drafts of prompts into trees: media expanded, positions counted, and the shared prefix cut off."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onepass.media import Visual
from onepass.prompt import wording
from onepass.prompt.tokens import MediaSpan, Segment, Span
from onepass.prompt.vocabulary import IMAGE_PAD, VIDEO_PAD, VISION_END, VISION_START, Vocabulary

Front = tuple[Visual, ...]  # the media before the state


@dataclass(slots=True)
class Draft:
    """One prompt, before tokenizing."""

    front: Front
    body: Sequence[str | Visual]
    type: str


class Composer:
    def __init__(self, vocabulary: Vocabulary, reads_once: bool) -> None:
        self._vocabulary, self._reads_once = vocabulary, reads_once
        self._opening = Span(vocabulary.literal(*wording.OPENING))
        self._decision_ending = Span(vocabulary.literal(*wording.DECISION_ENDING)), [-1]
        self._endings = {kind: self._location_ending(markers) for kind, markers in wording.MARKERS.items()}

    def compose(self, head: str, drafts: Sequence[Draft]) -> list[tuple[Segment | None, Segment]]:
        """Each draft's prefix and branch. Drafts with one front get the same prefix, and a text is tokenized once."""
        texts = list(dict.fromkeys([head, *(part for draft in drafts for part in draft.body if isinstance(part, str))]))
        spans: dict[str | Visual, Span] = dict(zip(texts, map(Span, self._vocabulary.encode(texts)), strict=True))

        def span(part: str | Visual) -> Span:
            if part not in spans and not isinstance(part, str):
                spans[part] = self._expand(part)
            return spans[part]

        starts: dict[Front, tuple[Segment | None, list[Span], int]] = {}
        prompts = []
        for draft in drafts:
            if draft.front not in starts:
                starts[draft.front] = self._cut([self._opening, *map(span, draft.front), spans[head]])
            prefix, lead, position = starts[draft.front]
            ending, readouts = self._endings.get(draft.type, self._decision_ending)
            prompts.append((prefix, Segment([*lead, *map(span, draft.body), ending], position, readouts)))
        return prompts

    def _cut(self, shared: list[Span]) -> tuple[Segment | None, list[Span], int]:
        """The prefix, the spans that begin every branch, and a branch's first position."""
        if not self._reads_once:
            return None, shared, 0
        # The prefix ends with the state. A token that reaches into the break after it belongs to the branches.
        head = shared[-1].ids
        cut = -1 if self._vocabulary.byte_length(int(head[-1])) >= len(wording.BREAK) else -2
        prefix = [*shared[:-1], Span(head[:cut])]
        return Segment(prefix), [Span(head[cut:])], sum([span.advance for span in prefix])

    def _location_ending(self, markers: Sequence[str]) -> tuple[Span, list[int]]:
        parts = [part for marker in markers for part in ("\n", marker, ":")][1:]
        lines = self._vocabulary.literal(*parts)
        colons = np.flatnonzero(lines == lines[-1]) - len(lines)
        return Span(np.concatenate([self._vocabulary.literal(*wording.LOCATION_ENDING), lines])), colons.tolist()

    def _expand(self, visual: Visual) -> MediaSpan:
        control = self._vocabulary.control
        pad = control[IMAGE_PAD if visual.times is None else VIDEO_PAD]
        ids = np.full(visual.rows * visual.columns + 2, pad, np.int32)
        ids[0], ids[-1] = control[VISION_START], control[VISION_END]
        if visual.times is not None:  # each frame pair follows its time, and one more pair of markers encloses them
            stamps = self._vocabulary.encode([wording.timestamp(time) for time in visual.times])
            ids = np.concatenate([ids[:1], *(part for stamp in stamps for part in (stamp, ids)), ids[-1:]])

        # Text moves the counter by one. A grid's tokens all start from it, and the last moves it by the longer side.
        grids = np.flatnonzero(ids == pad).astype(np.int32).reshape(-1, visual.rows * visual.columns)
        steps = (ids != pad).astype(np.int32)
        steps[grids[:, -1]] = max(visual.rows, visual.columns)
        positions = np.repeat((steps.cumsum(dtype=np.int32) - steps)[:, None], 3, axis=1)
        positions[grids, 1:] += np.indices((visual.rows, visual.columns), np.int32).reshape(2, -1).T
        return MediaSpan(ids, visual, grids.ravel(), positions)
