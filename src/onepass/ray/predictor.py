"""The model as a step of a user's own Ray Data pipeline."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import onepass
from onepass.batch.asking import TableAsking
from onepass.batch.columns import AnswerColumns
from onepass.batch.questions import check_questions
from onepass.batch.sources import Row
from onepass.batch.sources.parquet import arrow_rows
from onepass.batch.task import answer_with, requests_of


class Predictor:
    """For `Dataset.map_batches`. Adds to each batch the columns that `onepass batch` adds to a table."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        questions: Mapping[str, Any],
        *,
        state_column: str | None = None,
        image_columns: Sequence[str] = (),
        video_columns: Sequence[str] = (),
        prefix: str = "",
        long_context: bool = False,
        permutation_average: bool = False,
        **load_options: Any,
    ) -> None:
        self._model = onepass.load(model, **load_options)
        self._added = AnswerColumns(check_questions(questions, self._model.config), prefix)
        defaults = {"questions": questions, "long_context": long_context, "permutation_average": permutation_average}
        self._asking = TableAsking(Path(), defaults, state_column, image_columns, video_columns)

    def __call__(self, batch: Any) -> pa.Table | dict[str, np.ndarray]:
        """An Arrow table gives one back. A dict of arrays or a data frame gives a dict."""
        if isinstance(batch, pa.Table):
            added = self._answer(batch.column_names, arrow_rows(batch))
            return pa.table([*batch.columns, *added], pa.schema([*batch.schema, *self._added.schema]))
        columns = {name: np.asarray(batch[name]) for name in batch}
        rows = [Row(dict(zip(columns, cells, strict=True))) for cells in zip(*columns.values(), strict=True)]
        added = [array.to_numpy(zero_copy_only=False) for array in self._answer(list(columns), rows)]
        return columns | dict(zip(self._added.schema.names, added, strict=True))

    def _answer(self, names: list[str], rows: list[Row]) -> list[pa.Array]:
        self._added.check(names)
        return self._added.arrays(answer_with(self._model, requests_of(rows, self._asking.fit(names))))
