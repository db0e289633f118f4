"""OpenAI's Decisions format."""

import json
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

from onepass.server.bodies import Body
from onepass.server.dialects import Call, Json, expect, optional, refuse_lost_content, required
from onepass.server.dialects.system_one import FLAGS, read_options
from onepass.server.dialects.uploads import Uploads, read_data_url
from onepass.server.faults import Location, invalid, spell

ROLES = ("user", "system", "developer", "assistant")
TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
OUTPUTS = ("function_call_output", "custom_tool_call_output")

Wording = Callable[[Json], Json]  # from our answer to the fields of OpenAI's


def decisions(body: Body) -> Call:
    Uploads(body.parts).check_all_used()
    refuse_lost_content(body.document, frozenset({"input", "questions"}), ())
    content, options = _Content(), read_options(body.document, ())
    state = content.state(required(body.document, "input", (), str, list))
    questions: Json = {}
    wordings: list[tuple[str | None, Wording]] = []
    for index, question in enumerate(required(body.document, "questions", (), list)):
        location = ("questions", index)
        questions[str(index)], wording = _question(expect(question, location, dict), content, location)
        wordings.append((optional(question, "name", location, str), wording))
    if not questions:
        raise invalid(("questions",), "must hold at least one question")
    request = {"state": state, "questions": questions, "assets": content.assets}
    request |= {flag: options[flag] for flag in FLAGS if flag in options}
    model, deadline = optional(body.document, "model", (), str), options.get("deadline_ms")
    return Call(model, {(): request}, partial(_reply, wordings), deadline_seconds=deadline and deadline / 1000)


class _Content:
    """Turns input items and parts into System One content. Each image becomes an asset in its place."""

    def __init__(self) -> None:
        self.assets: dict[str, bytes] = {}
        self._tools: dict[str, str] = {}  # by call id

    def state(self, given: str | list[object]) -> Any:
        if isinstance(given, str):
            return given
        items = [self._item(expect(item, ("input", i), dict), ("input", i)) for i, item in enumerate(given)]
        return items[0]["content"] if len(items) == 1 and items[0].get("role") == "user" else items

    def field(self, fields: Json, name: str, location: Location) -> Any:
        """A string stays one, and so do text and image parts. Beside JSON parts, they make a list."""
        given = required(fields, name, location, str, list)
        if isinstance(given, str):
            return given
        parts = [self._part(part, (*location, name, i)) for i, part in enumerate(given)]
        if all(isinstance(part, str) for part in parts):
            return "\n".join(parts)
        return parts[0] if len(parts) == 1 else parts

    def _item(self, item: Json, location: Location) -> Json:
        kind = optional(item, "type", location, str) or "message"
        if kind == "message":
            if (role := required(item, "role", location, str)) not in ROLES:
                raise invalid((*location, "role"), f"must be one of {', '.join(ROLES)}")
            return {"role": role, "content": self.field(item, "content", location)}
        if kind not in CALL_FIELDS and kind not in OUTPUTS:
            raise invalid((*location, "type"), f"must be one of {', '.join(['message', *CALL_FIELDS, *OUTPUTS])}")
        call_id = required(item, "call_id", location, str)
        if kind in CALL_FIELDS:
            self._tools[call_id] = name = required(item, "name", location, str)
            return {"role": "assistant", "tool": name, "input": required(item, CALL_FIELDS[kind], location, str)}
        if call_id not in self._tools:
            raise invalid((*location, "call_id"), "matches no earlier call")
        return {"role": "tool", "tool": self._tools[call_id], "content": self.field(item, "output", location)}

    def _part(self, given: object, location: Location) -> Any:
        part = expect(given, location, dict)
        kind = required(part, "type", location, str)
        if kind in TEXT_FIELDS:
            return required(part, TEXT_FIELDS[kind], location, str)
        if kind == "input_json":
            return required(part, "data", location, dict, list)
        if kind != "input_image":
            raise invalid((*location, "type"), f"must be one of {', '.join(TEXT_FIELDS)}, input_json, input_image")
        reference = f"<{spell(location)} {secrets.token_hex(8)}>"  # says where it stood, and no text can foresee it
        url = required(part, "image_url", location, str)
        self.assets[reference] = read_data_url(url, "image", (*location, "image_url"))
        return reference


def _question(fields: Json, content: _Content, location: Location) -> tuple[Json, Wording]:
    kind = required(fields, "type", location, str)
    refuse_lost_content(fields, frozenset({"type", "name", "instructions", "choices", "levels"}), location)
    question = {"type": kind, "instructions": content.field(fields, "instructions", location)}
    if kind == "predicate":
        return question | {"type": "noul"}, _predicate
    if kind == "choice":
        values, descriptions = _options(fields, "choices", "value", location, str, bool)
        names = [value if isinstance(value, str) else json.dumps(value) for value in values]
        if len(set(names)) < len(names) or "" in names:  # quotes tell true from "true"
            names = [json.dumps(value, ensure_ascii=False) for value in values]
        if len(set(names)) < len(names):
            raise invalid((*location, "choices"), "must have distinct values")
        criteria = dict(zip(names, descriptions, strict=True))
        return question | {"criteria": criteria}, partial(_choice, dict(zip(names, values, strict=True)))
    if kind == "score":
        labels, descriptions = _options(fields, "levels", "label", location, str)
        levels = [f"{label}: {text}" if text else label for label, text in zip(labels, descriptions, strict=True)]
        return question | {"criteria": levels}, partial(_score, labels)
    raise invalid((*location, "type"), "must be predicate, choice or score")


def _options(fields: Json, name: str, key: str, location: Location, *kinds: type) -> tuple[list[Any], list[str | None]]:
    keys, descriptions = [], []
    for index, option in enumerate(required(fields, name, location, list)):
        inside = (*location, name, index)
        keys.append(required(expect(option, inside, dict), key, inside, *kinds))
        descriptions.append(optional(option, "description", inside, str) or None)
    return keys, descriptions


def _predicate(answer: Json) -> Json:
    return {"type": "predicate", "probability": answer["noul"]}


def _choice(values: Json, answer: Json) -> Json:
    shares = [{"value": values[name], "probability": share} for name, share in answer["probabilities"].items()]
    return answer | {"choice": values[answer["choice"]], "probabilities": shares}


def _score(labels: list[str], answer: Json) -> Json:
    shares = [
        {"value": level, "label": labels[level], "probability": share}
        for level, share in enumerate(answer["probabilities"].values())
    ]
    return {"type": "score", "score": answer["score"], "confidence": answer["confidence"], "probabilities": shares}


def _reply(wordings: list[tuple[str | None, Wording]], responses: list[Json]) -> Json:
    [response] = responses
    answers = zip(wordings, response["answers"].values(), strict=True)
    return {
        "model": response["model"],
        "answers": [wording(answer) | {"name": name} for (name, wording), answer in answers],
        "usage": {
            **response["usage"],
            "total_tokens": response["usage"]["input_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }
