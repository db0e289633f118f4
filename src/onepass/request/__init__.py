"""Validating a request, and turning its JSON values into the text that the prompt will hold."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any

from onepass.checkpoint.config import Config
from onepass.errors import QuestionError, RequestError
from onepass.request.questions import BOX_TYPES, DECISION_TYPES, Question, QuestionParser
from onepass.request.text import References, show

MAX_CHARACTERS = 16_000_000  # of state and questions together: over ten times what the longest context holds


@dataclass(frozen=True)
class Request:
    state: str  # as the prompt shows it
    questions: dict[str, Question | QuestionError]
    types: dict[str, Any]  # each question's `type` as it was sent
    images: Sequence[Any]
    videos: Sequence[Any]
    assets: Mapping[str, Any]
    state_assets: list[str]  # the reference of each use in the state, in reading order
    composed: bool  # it has assets, a Box or a Track
    decisions: int  # the count that picks the temperature
    characters: int
    long_context: bool
    permutation_average: bool

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.videos or self.assets)


def parse_request(
    config: Config,
    /,
    *,
    state: Any,
    questions: Mapping[str, Any],
    images: Sequence[Any] | None = None,
    videos: Sequence[Any] | None = None,
    assets: Mapping[str, Any] | None = None,
    long_context: bool = False,
    permutation_average: bool = False,
) -> Request:
    _check_fields(questions, images, videos, assets)
    for name, flag in (("long_context", long_context), ("permutation_average", permutation_average)):
        if not isinstance(flag, bool):
            raise RequestError(f"{name} must be true or false")
    if config.vision is None and (images or videos or assets):
        reason = "video_unsupported" if videos else "image_unsupported"
        raise RequestError("this checkpoint has no vision tower, so it takes no images, videos or assets", reason)

    references = References(assets) if assets else None
    state_assets: list[str] = []
    try:
        shown = "(empty)" if state is None else show(state, "state") or "(empty)"
        if references:
            shown, state_assets = references.number(state, first=len(images or ()) + 1) or (shown, [])
    except QuestionError as error:
        raise RequestError(str(error)) from None

    parser = QuestionParser(config.decision, references)
    parsed: dict[str, Question | QuestionError] = {}
    characters = len(shown)
    for name, question in questions.items():
        try:
            parsed[name] = valid = parser.parse(question)
            characters += valid.characters
        except QuestionError as error:
            parsed[name] = error.with_traceback(None)
        if characters > MAX_CHARACTERS:
            raise RequestError(
                f"the state and questions hold over {MAX_CHARACTERS:,} characters, "
                "far past the maximum context length; nothing was truncated",
                "request_tokens",
            )

    types = {name: q.get("type") if isinstance(q, Mapping) else None for name, q in questions.items()}
    composed = bool(assets) or any(kind in BOX_TYPES for kind in types.values())
    if composed:
        decisions = sum(kind in DECISION_TYPES for kind in types.values())
    else:
        decisions = sum(not isinstance(question, QuestionError) for question in parsed.values())
    return Request(
        shown, parsed, types, images or (), videos or (), assets or {}, state_assets, composed, decisions, characters,
        long_context, permutation_average and not composed,
    )  # fmt: skip


REQUEST_FIELDS = frozenset(signature(parse_request).parameters) - {"config"}


def _check_fields(questions: object, images: object, videos: object, assets: object) -> None:
    if not isinstance(questions, Mapping) or not questions:
        raise RequestError("questions must map at least one id to its question")
    for name in questions:
        if not isinstance(name, str) or not name:
            raise RequestError(f"a question id must be a non-empty string, not {name!r}")
    for field, media in (("images", images), ("videos", videos)):
        if media is not None and not isinstance(media, list | tuple):
            raise RequestError(f"{field} must be a list, not {type(media).__name__}")
    if assets is not None and not isinstance(assets, Mapping):
        raise RequestError(f"assets must map references to images, not be {type(assets).__name__}", "asset_malformed")


def asset_name(reference: str) -> str:
    return f"assets[{json.dumps(reference, ensure_ascii=False)}]"
