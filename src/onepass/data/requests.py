"""A request as it is written in a file."""

import json
from collections import Counter
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

from onepass.errors import OnepassError

LONGEST_FIELD = 64
URL_SCHEMES = ("http://", "https://", "data:")
JSON_KINDS = {list: "a list", str: "a string", bool: "true or false", type(None): "null"}


def parse_object(text: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=unique)
    except OnepassError:
        raise
    except UnicodeDecodeError as error:
        raise OnepassError(f"not UTF-8 ({error.reason} at byte {error.start}); save the file as UTF-8") from None
    except json.JSONDecodeError as error:  # its own "line 1" would mislead beside the line number of a data file
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise OnepassError(f"not one JSON object: {error.msg} at {place}") from None
    except (ValueError, RecursionError) as error:
        raise OnepassError(f"not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise OnepassError(f"not a JSON object but {JSON_KINDS.get(type(fields), 'a number')}")
    return fields


def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated key would silently drop a question, an option, or the text that a guard was to check."""
    if len(fields := dict(pairs)) < len(pairs):
        raise OnepassError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.80} is given twice")
    return fields


def misspelling_of(field: str, known: frozenset[str]) -> str | None:
    """A request may carry fields of its own, but not one like `image`, whose loss would go unnoticed."""
    return _closest(field[:LONGEST_FIELD].lower(), known)


@lru_cache(maxsize=1024)
def _closest(field: str, known: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(field, known, n=1, cutoff=0.85)), None)


def resolve_media(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The request with each medium that is no URL as a `Path`, taken from `folder` if it is relative."""

    def resolve(medium: object) -> object:
        return folder / medium if isinstance(medium, str) and not medium.lower().startswith(URL_SCHEMES) else medium

    resolved = dict(request)
    for field in ("images", "videos"):
        if isinstance(request.get(field), list):
            resolved[field] = list(map(resolve, request[field]))
    if isinstance(request.get("assets"), dict):
        resolved["assets"] = {reference: resolve(medium) for reference, medium in request["assets"].items()}
    return resolved
