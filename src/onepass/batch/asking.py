"""From a row to its request."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from onepass.batch.sources.folder import COLUMN, is_video
from onepass.batch.values import jsonable
from onepass.data.requests import misspelling_of, resolve_media
from onepass.errors import OnepassError, RequestError
from onepass.request import REQUEST_FIELDS

Cells = Mapping[str, Any]
Request = dict[str, Any]


@dataclass(frozen=True)
class Asking:
    """Each row is a request. Its other fields, such as an id, are only copied to the output."""

    folder: Path  # where relative paths start
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the fields that a row does not set

    @property
    def has_media(self) -> bool:
        """Whether that is known beforehand."""
        return False

    def fit(self, columns: Sequence[str]) -> Self:
        """The same, for an input with these columns."""
        if "questions" not in columns:
            raise OnepassError("no row has `questions`. To ask every row the same ones, pass --questions FILE")
        _check_spelling(columns)
        return self

    def request(self, cells: Cells) -> Request:
        return resolve_media({**self.defaults, **self._fields(cells)}, self.folder)

    def _fields(self, cells: Cells) -> Request:
        for name in ("state", "questions"):
            _cell(cells, name)
        _check_spelling([name for name, value in cells.items() if value or name in REQUEST_FIELDS])
        return {name: cells[name] for name in REQUEST_FIELDS if name in cells}


@dataclass(frozen=True)
class TableAsking(Asking):
    """The defaults hold the questions."""

    state_column: str | None = None
    image_columns: Sequence[str] = ()
    video_columns: Sequence[str] = ()

    @property
    def has_media(self) -> bool:
        return bool(self.image_columns or self.video_columns)

    def fit(self, columns: Sequence[str]) -> Self:
        find = partial(_find_column, columns)
        return replace(
            self,
            state_column=None if self.state_column is None else find(self.state_column),
            image_columns=list(map(find, self.image_columns)),
            video_columns=list(map(find, self.video_columns)),
        )

    def _fields(self, cells: Cells) -> Request:
        if self.state_column is None:
            named = (*self.image_columns, *self.video_columns)
            state = {name: value for name, value in cells.items() if name not in named} or None
        else:
            state = _cell(cells, self.state_column)
        images, videos = _media(cells, self.image_columns), _media(cells, self.video_columns)
        return {"state": jsonable(state), "images": images, "videos": videos}


@dataclass(frozen=True)
class FolderAsking(TableAsking):
    """A file's name is no part of the state, since it often gives the answer away."""

    @property
    def has_media(self) -> bool:
        return True

    def _fields(self, cells: Cells) -> Request:
        name = cells[COLUMN]
        state = name if self.state_column else None
        return {"state": state, "videos" if is_video(name) else "images": [self.folder / name]}


def _check_spelling(names: Collection[str]) -> None:
    """A field like `image` would only be copied, and its row answered without it."""
    for name in names:
        if (meant := misspelling_of(name, REQUEST_FIELDS)) and meant not in names:
            raise RequestError(f"the model would not see the field `{name}`. A request has `{meant}`; rename it")


def _find_column(columns: Sequence[str], name: str) -> str:
    """A header's case and spaces matter only where they tell two columns apart."""
    alike = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    if name not in alike and len(alike) != 1:
        raise OnepassError(f"the input has no column {name!r}; its columns are {list(columns)!r:.500}")
    return name if name in alike else alike[0]


def _cell(cells: Cells, name: str) -> Any:
    if name not in cells:
        raise RequestError(f"the row lacks `{name}`")
    return cells[name]


def _media(cells: Cells, columns: Sequence[str]) -> list[Any]:
    """A cell holds nothing, a medium or a list of them. Hugging Face data sets write one as `{bytes, path}`."""
    media = []
    for cell in map(cells.get, columns):
        listed = isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
        for medium in cell if listed else [cell]:  # type: ignore[union-attr]
            if isinstance(medium, dict):
                medium = medium.get("bytes") or medium.get("path") or medium
            if medium is not None and not (isinstance(medium, str) and not medium.strip()):
                media.append(medium)
    return media
