"""The rows of a run: checked, split, and dealt out as each process's batches."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from tqdm import tqdm

from onepass.checkpoint.config import Config
from onepass.data import Row, read_rows
from onepass.errors import OnepassError
from onepass.media import MediaLimits
from onepass.media.workers import map_ahead
from onepass.prompt.planner import Planner
from onepass.prompt.vocabulary import Vocabulary
from onepass.training.batch import Batch
from onepass.training.examples import Example, fill_passes, shuffle_options
from onepass.training.settings import Settings

LANES = 3  # threads that tokenize and decode ahead of the device


class Lessons:
    """Every order follows from the seed and the step, so a resumed run sees what an unbroken one would have."""

    def __init__(
        self, source: Path, data: Path, validation: Path | None, settings: Settings, pass_tokens: int, share: slice
    ) -> None:
        """`share` picks this process's rows from those of a step."""
        self.config = config = Config.read(source)
        self._planner = Planner(config, Vocabulary(source, config), MediaLimits(), max_length=None)
        self._settings, self._pass_tokens, self._share = settings, pass_tokens, share
        rows = self._read(data)
        Random(settings.seed).shuffle(rows)
        held = 0 if validation else round(len(rows) * settings.validation_share)
        self.training, self.validation = rows[held:], self._read(validation) if validation else rows[:held]
        if not self.training:
            raise OnepassError(f"the validation share leaves none of the {len(rows)} rows of {data} for training")
        self.epoch_steps = math.ceil(len(self.training) / settings.batch_size)
        self.has_media = any(
            row.request.get(field) for row in self.training for field in ("images", "videos", "assets")
        )

    def steps(self, epoch: int, first: int) -> Iterator[list[Batch]]:
        """The passes of each step of an epoch, from its step `first` on."""
        settings = self._settings
        rows = Random(f"{settings.seed} {epoch}").sample(self.training, len(self.training))

        def prepare(step: int) -> list[Batch]:
            own = rows[step * settings.batch_size : (step + 1) * settings.batch_size][self._share]
            if settings.shuffle_options:
                own = [shuffle_options(row, Random(f"{settings.seed} {epoch} {row.line}")) for row in own]
            return list(self._batches(own))

        return map_ahead(prepare, range(first, self.epoch_steps), LANES)

    def validation_batches(self) -> Iterator[Batch]:
        own, size = self.validation[self._share], self._settings.batch_size
        for start in range(0, len(own), size):
            yield from self._batches(own[start : start + size])

    def _batches(self, rows: Sequence[Row]) -> Iterator[Batch]:
        examples = [Example.of(row, self._planner, self.config) for row in rows]
        for packing in fill_passes(examples, self._pass_tokens):
            yield Batch.pack(packing, examples, self.config)

    def _read(self, path: Path) -> list[Row]:
        """Every row is made into its batches once, media and all, so that none can fail hours into the run."""

        def check(row: Row) -> Row:
            try:
                for _ in self._batches([row]):
                    pass
            except OnepassError as error:
                raise OnepassError(f"{path}, line {row.line}: {error}") from None
            return row

        checked = map_ahead(check, read_rows(path), LANES)
        quiet = True if self._share.start else None  # shown by the first process, on a terminal
        if not (rows := list(tqdm(checked, "Checking", unit=" rows", leave=False, disable=quiet))):
            raise OnepassError(f"{path} has no rows")
        return rows
