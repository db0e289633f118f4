"""System One's format, with the additions of the publisher's engine."""

from collections.abc import Callable
from functools import partial

from onepass.server.bodies import Body
from onepass.server.dialects import Call, Json, expect, optional, refuse_lost_content, required
from onepass.server.dialects.uploads import Uploads
from onepass.server.faults import Location, invalid

FLAGS = ("long_context", "permutation_average")
OPTIONS = (*FLAGS, "deadline_ms", "return_meta")
ADDED_TO_QUESTIONS = frozenset({"choices", "levels", "require_full_input"})
CALL_FIELDS = frozenset({"model", "options", *FLAGS})
REQUEST_FIELDS = CALL_FIELDS | {"state", "questions", "images", "videos", "assets"}
QUESTION_FIELDS = ADDED_TO_QUESTIONS | {"type", "instructions", "criteria", "at", "rate"}
MAX_DEADLINE_MS = 86_400_000


def single(body: Body) -> Call:
    return _call(body, {(): body.document}, lambda responses: responses[0])


def batch(body: Body) -> Call:
    entries = required(body.document, "requests", (), dict)
    refuse_lost_content(body.document, CALL_FIELDS | {"requests"}, ())
    if not entries:
        raise invalid(("requests",), "must hold at least one request")

    def reply(responses: list[Json]) -> Json:
        tokens = sum(response["usage"]["input_tokens"] for response in responses)
        return {
            "model": responses[0]["model"],
            "responses": dict(zip(entries, responses, strict=True)),
            "usage": {"input_tokens": tokens, "output_tokens": 0},
        }

    return _call(body, {("requests", name): entry for name, entry in entries.items()}, reply)


def _call(body: Body, entries: dict[tuple[str, ...], Json], reply: Callable[[list[Json]], Json]) -> Call:
    options, uploads = read_options(body.document, ()), Uploads(body.parts)
    requests = {}
    for location, entry in entries.items():
        own = options | read_options(expect(entry, location, dict), location) if location else options
        requests[location] = _request(entry, own, uploads, location)
    uploads.check_all_used()
    deadline = options.get("deadline_ms")
    return Call(
        optional(body.document, "model", (), str),
        requests,
        partial(_mark_coverage, [entry["questions"] for entry in entries.values()], reply),
        deadline_seconds=deadline and deadline / 1000,
        return_meta=options.get("return_meta", False),
    )


def read_options(fields: Json, location: Location) -> Json:
    """The options that are set. The flags may also stand beside `state`, as in the Python API."""
    options = {flag: required(fields, flag, location, bool) for flag in FLAGS if fields.get(flag) is not None}
    given, inside = optional(fields, "options", location, dict) or {}, (*location, "options")
    for name, value in given.items():
        if name not in (known := FLAGS if location else OPTIONS):
            raise invalid((*inside, name), f"is not an option here; these are: {', '.join(known)}")
        if value is not None:
            options[name] = required(given, name, inside, *((int, float) if name == "deadline_ms" else (bool,)))
    if not 0 < options.get("deadline_ms", 1) <= MAX_DEADLINE_MS:
        raise invalid((*inside, "deadline_ms"), f"must be above 0 and at most {MAX_DEADLINE_MS:,}")
    return options


def _request(fields: Json, options: Json, uploads: Uploads, location: Location) -> Json:
    state = required(fields, "state", location, str, dict, list)
    questions = required(fields, "questions", location, dict)
    if not questions or "" in questions:
        raise invalid((*location, "questions"), "must map at least one id, none of them empty, to its question")
    refuse_lost_content(fields, REQUEST_FIELDS, location)
    request = {"state": state, "questions": {name: _question(q, location, name) for name, q in questions.items()}}
    for flag in FLAGS:
        if flag in options:
            request[flag] = options[flag]
    for name, kind in (("images", "image"), ("videos", "video")):
        if media := optional(fields, name, location, list):
            request[name] = [uploads.medium(medium, kind, (*location, name, i)) for i, medium in enumerate(media)]
    if assets := optional(fields, "assets", location, dict):
        request["assets"] = {
            reference: uploads.medium(asset, "image", (*location, "assets", reference))
            for reference, asset in assets.items()
        }
    return request


def _question(question: object, location: Location, name: str) -> object:
    """Rewrites the ordered forms of `criteria`. The Python API checks everything else."""
    if not isinstance(question, dict):
        return question
    refuse_lost_content(question, QUESTION_FIELDS, location := (*location, "questions", name))
    if ADDED_TO_QUESTIONS.isdisjoint(question):
        return question
    optional(question, "require_full_input", location, bool)
    plain = {key: value for key, value in question.items() if key not in ADDED_TO_QUESTIONS}
    for field, kind in (("choices", "choice"), ("levels", "score")):
        if (listed := optional(question, field, location, list)) is not None:
            if question.get("type") != kind or question.get("criteria") is not None:
                raise invalid((*location, field), f"is for a {kind} question without `criteria`")
            plain["criteria"] = listed if kind == "score" else _keyed(listed, (*location, field))
    return plain


def _keyed(choices: list[object], location: Location) -> Json:
    criteria: Json = {}
    for index, choice in enumerate(choices):
        fields = expect(choice, (*location, index), dict)
        if (key := required(fields, "key", (*location, index), str)) in criteria:
            raise invalid((*location, index, "key"), "is given twice")
        if unknown := fields.keys() - {"key", "description"}:
            raise invalid((*location, index, min(unknown)), "is not a field of a choice; these are: key, description")
        criteria[key] = fields.get("description")
    return criteria


def _mark_coverage(asked: list[Json], reply: Callable[[list[Json]], Json], responses: list[Json]) -> Json:
    """Nothing is ever truncated, so every answer meets `require_full_input`."""
    for questions, response in zip(asked, responses, strict=True):
        for name, answer in response["answers"].items():
            if "error" not in answer and questions[name].get("require_full_input"):
                answer["input_coverage"] = "complete"
    return reply(responses)
