"""Strict JSON, with values exactly as Python's `json` reads them, parsed without holding the GIL for long."""

import json
import math
from typing import Any, NoReturn

from onepass.data.requests import unique
from onepass.server.faults import invalid, too_large
from onepass.server.settings import MIB

MAX_DEPTH = 64
MAX_TEXT_BYTES = 32 * MIB  # apart from the data URLs in `images` and `videos`
MAX_MARKS = 1_000_000  # commas and opening brackets, which bound the values that parsing would build
LIFT_FROM_BYTES = 64 << 10
MAX_LIFTED = 4096


def _finite(spelling: str) -> float:
    return number if math.isfinite(number := float(spelling)) else _refuse(spelling)


def _refuse(spelling: str) -> NoReturn:
    raise ValueError(f"{spelling:.80} is not a finite number")


# Hooks written in Python also let other threads run in the middle of a long document.
_HOOKS: dict[str, Any] = {"object_pairs_hook": unique, "parse_float": _finite, "parse_int": lambda text: int(text)}
_DECODER = json.JSONDecoder(parse_constant=_refuse, **_HOOKS)


def parse_document(data: bytes) -> dict[str, Any]:
    """The JSON object in `data`. A data URL in `images` or `videos` may come back as a view of its bytes."""
    try:
        document = (len(data) > LIFT_FROM_BYTES and _parse_around_media(data)) or _parse(data, _DECODER)
    except ValueError as error:
        raise invalid((), f"is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise invalid((), "must be a JSON object")
    return document


def _parse(data: bytes, decoder: json.JSONDecoder) -> Any:
    if len(data) > MAX_TEXT_BYTES:
        raise too_large(
            f"the JSON is larger than the limit of {MAX_TEXT_BYTES:,} bytes, which exempts only multipart parts "
            "and data URLs without escapes in `images` and `videos`",
            MAX_TEXT_BYTES,
        )
    containers = data.count(b"[") + data.count(b"{")
    if containers + data.count(b",") > MAX_MARKS:
        message = f"the JSON has over {MAX_MARKS:,} commas and brackets, far past the maximum context length"
        raise too_large(message, MAX_MARKS)
    try:
        document = decoder.decode(data.decode(json.detect_encoding(data)))
        if containers <= MAX_DEPTH or not _too_deep(document):
            return document
    except RecursionError:
        pass
    raise invalid((), f"is nested deeper than the limit of {MAX_DEPTH} levels")


def _too_deep(document: object) -> bool:
    level = [document]
    for _ in range(MAX_DEPTH):
        groups = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
    return bool(level)


def _parse_around_media(data: bytes) -> dict[str, Any] | None:
    """Parse with each data URL lifted out, as the parser would hold the GIL while it copied a clip twice.

    NaN, which no valid document has, marks each place. None unless all of them turn out to be media.
    """
    view, pieces, urls, end = memoryview(data), [], list[memoryview](), 0
    while (start := data.find(b'"data:', end)) >= 0 and len(urls) < MAX_LIFTED:
        close = data.find(b'"', start + 1)
        if close < 0 or data.find(b"\\", start, close) >= 0:
            break
        pieces.append(view[end:start])
        urls.append(view[start + 1 : close])
        end = close + 1
    if not urls:
        return None
    unplaced = iter(urls)
    decoder = json.JSONDecoder(parse_constant=lambda spelling: next(unplaced, None) or _refuse(spelling), **_HOOKS)
    try:
        document = _parse(b"NaN".join([*pieces, view[end:]]), decoder)
    except ValueError:
        return None
    return document if _count_lifted_media(document) == len(urls) else None


def _count_lifted_media(document: object) -> int:
    if not isinstance(document, dict):
        return 0
    batch = document.get("requests")
    requests = [document, *(batch.values() if isinstance(batch, dict) else ())]
    lists = [request.get(key) for request in requests if isinstance(request, dict) for key in ("images", "videos")]
    return sum(isinstance(medium, memoryview) for media in lists if isinstance(media, list) for medium in media)
