"""Streaming the rows of a data file, each checked as far as it can be without a model."""

import gzip
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from onepass.checkpoint.config import Config
from onepass.data.requests import misspelling_of, parse_object, resolve_media
from onepass.data.targets import Target, parse_target
from onepass.data.tasksource import is_tasksource, to_labelled_request
from onepass.errors import OnepassError, QuestionError
from onepass.request import REQUEST_FIELDS, Request, parse_request
from onepass.request.questions import BOX_TYPES

GZIP_MAGIC = b"\x1f\x8b"
ROW_FIELDS = REQUEST_FIELDS | {"expected"}
# What the request parser asks of a model. A row is malformed only if no model could take it.
_FEATURES = SimpleNamespace(question_types=BOX_TYPES, image_placements=("state", "instructions", "criteria"))
ANY_MODEL = cast(Config, SimpleNamespace(vision=True, decision=_FEATURES))


@dataclass(frozen=True, slots=True)
class Row:
    line: int  # from 1; the first, if several lines make the row
    request: dict[str, Any]  # the arguments of `Model.plan`
    targets: dict[str, Target]  # by question id; a question without a gold answer is absent


def read_rows(path: str | os.PathLike[str]) -> Iterator[Row]:
    """Raises `OnepassError` with the file, the line and the cause at the first row that is malformed."""
    folder = Path(path).absolute().parent
    group: Row | None = None  # tasksource rows that may yet gain questions
    group_key = None
    for line, text in _lines(Path(path)):
        try:
            fields = parse_object(text)
            grouped = is_tasksource(fields) and fields.get("group_id") is not None
            row = _row(line, to_labelled_request(fields) if is_tasksource(fields) else fields, folder)
        except OnepassError as error:
            raise OnepassError(f"{path}, line {line}: {error}") from None
        key = (fields["group_id"], row.request | {"questions": None}) if grouped else None
        if group and key == group_key and group.targets.keys().isdisjoint(row.targets):
            group.request["questions"].update(row.request["questions"])
            group.targets.update(row.targets)
            continue
        if group:
            yield group
        group, group_key = row if grouped else None, key
        if not grouped:
            yield row
    if group:
        yield group


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines that are not blank, with their numbers."""
    if path.exists() and not path.is_file():
        raise OnepassError(f"{path} must be a regular file, since it is read more than once")
    line = 0
    try:
        with path.open("rb") as file:
            for line, text in enumerate(gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_MAGIC) else file, 1):
                if stripped := text.strip():
                    yield line, stripped
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise OnepassError(f"{path}, line {line + 1}: the gzip file is damaged or cut short: {error}") from None
    except OSError as error:
        raise OnepassError(f"{path} cannot be read: {error.strerror}") from None


def _row(line: int, fields: dict[str, Any], folder: Path) -> Row:
    for field in fields.keys() - ROW_FIELDS:
        if meant := misspelling_of(field, ROW_FIELDS):
            raise OnepassError(f"{field!r} would be ignored; rename it, to `{meant}` if that is what it holds")
    if missing := {"state", "questions"} - fields.keys():
        raise OnepassError(f"the row lacks `{min(missing)}`")
    request = resolve_media({field: value for field, value in fields.items() if field in REQUEST_FIELDS}, folder)
    parsed = parse_request(ANY_MODEL, **request)
    for medium in (*parsed.images, *parsed.videos, *parsed.assets.values()):
        if not isinstance(medium, Path | str):
            raise OnepassError(f"an image or a video must be a path or a URL, not {medium!r:.80}")
        if isinstance(medium, Path) and not os.path.isfile(medium):  # which is false for impossible paths too
            raise OnepassError(f"there is no file {str(medium)!r:.300}; paths start at the data file's folder")
    return Row(line, request, _targets(parsed, {} if fields.get("expected") is None else fields["expected"]))


def _targets(request: Request, expected: object) -> dict[str, Target]:
    if not isinstance(expected, dict):
        raise OnepassError("`expected` must map question ids to their gold answers")
    if unknown := expected.keys() - request.questions.keys():
        raise OnepassError(f"`expected` names {min(unknown)!r}, which is not among the row's questions")
    targets = {}
    for name, question in request.questions.items():
        if isinstance(question, QuestionError):
            raise OnepassError(f"question {name!r}: {question}")
        if expected.get(name) is not None:
            try:
                targets[name] = parse_target(question, expected[name])
            except OnepassError as error:
                raise OnepassError(f"the gold answer of {name!r}: {error}") from None
    return targets
