"""JSON values as prompt text, and the asset references inside them."""

import json
import re
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from onepass.errors import QuestionError, RequestError

MAX_REFERENCE_BYTES = 1024
MAX_TOTAL_REFERENCE_BYTES = 65536
MAX_USES = 4096  # in one field; the longest context holds fewer of even the smallest images

# An inline image is written OPEN, its reference in hex, CLOSE. These are lone surrogates, which `show` lets no user
# text hold, so a marker cannot be forged. WHOLE opens a marker that is an entire JSON string, which loses its quotes.
OPEN, WHOLE, CLOSE = "\ud800", "\ud801", "\ud802"
_MARKER = re.compile(f"{OPEN}([0-9a-f]+){CLOSE}")
_WHOLE_MARKER = re.compile(f'"?{WHOLE}([0-9a-f]+{CLOSE})"?')
_FORBIDDEN_IN_REFERENCE = re.compile("[\ue000-\ue002\ud800-\udfff]")

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def show(value: Any, field: str) -> str:
    """A string as it is, and anything else as JSON."""
    try:
        text = value if isinstance(value, str) else _to_json(value)
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        raise QuestionError(f"{field} holds an unpaired surrogate, which is not valid Unicode") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise QuestionError(f"{field} is not strict JSON: {error}") from None
    return text


def split_images(text: str) -> tuple[list[str], list[str]]:
    """The n references marked in `text`, and the n + 1 pieces of text around them."""
    parts = _MARKER.split(text)
    return [bytes.fromhex(reference).decode() for reference in parts[1::2]], parts[::2]


class References:
    """Finds a request's asset references in string values: left to right, longest first, never in keys."""

    def __init__(self, references: Iterable[object]) -> None:
        valid, total = [], 0
        for reference in references:
            if not isinstance(reference, str) or not reference.strip() or _FORBIDDEN_IN_REFERENCE.search(reference):
                raise RequestError(
                    f"asset reference {reference!r:.80} must be non-blank text without U+E000 to U+E002",
                    "asset_reference",
                )
            size = len(reference.encode())
            total += size
            if size > MAX_REFERENCE_BYTES or total > MAX_TOTAL_REFERENCE_BYTES:
                raise RequestError(
                    f"asset reference {reference!r:.80} passes the limit of {MAX_REFERENCE_BYTES:,} bytes each "
                    f"and {MAX_TOTAL_REFERENCE_BYTES:,} together",
                    "asset_reference",
                )
            valid.append(reference)
        self._pattern = re.compile("|".join(map(re.escape, sorted(valid, key=len, reverse=True))))

    def number(self, state: Any, first: int) -> tuple[str, list[str]] | None:
        """The state with each use written `[image k]`, and the uses. None if there is none."""
        uses: list[str] = []

        def label(match: re.Match[str]) -> str:
            uses.append(match[0])
            return f"[image {first + len(uses) - 1}]"

        text = self._show(state, label, "state")
        return (text, uses) if uses else None

    def mark(self, value: Any, field: str) -> str:
        """Like `show`, with a marker where each image stands."""

        def marker(match: re.Match[str]) -> str:
            return f"{WHOLE if match[0] == match.string else OPEN}{match[0].encode().hex()}{CLOSE}"

        show(value, field)
        return _WHOLE_MARKER.sub(OPEN + r"\1", self._show(value, marker, field))

    def _show(self, value: Any, replacement: Callable[[re.Match[str]], str], field: str) -> str:
        uses = count(1)

        def counted(match: re.Match[str]) -> str:
            if next(uses) > MAX_USES:
                raise RequestError(
                    f"{field} refers to assets over {MAX_USES:,} times; is a reference too short?", "asset_uses"
                )
            return replacement(match)

        def replace(node: Any) -> Any:
            if isinstance(node, dict):
                return {key: replace(child) for key, child in node.items()}
            if isinstance(node, list | tuple):
                return [replace(child) for child in node]
            return self._pattern.sub(counted, node) if isinstance(node, str) else node

        try:
            replaced = replace(value)
        except RecursionError:
            raise QuestionError(f"{field} is nested too deeply") from None
        return replaced if isinstance(replaced, str) else _to_json(replaced)
