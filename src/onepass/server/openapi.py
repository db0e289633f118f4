"""The OpenAPI document. It is written out, as requests are checked by the code that reads them and not by a schema."""

from importlib.metadata import version

from onepass.checkpoint.config import READOUT_ROWS
from onepass.request.questions import MAX_LEVELS, TRACK_RATES
from onepass.server.dialects import Json
from onepass.server.dialects.openai import CALL_FIELDS, OUTPUTS, ROLES, TEXT_FIELDS
from onepass.server.dialects.system_one import FLAGS, MAX_DEADLINE_MS

STRING, NUMBER, INTEGER, BOOLEAN = ({"type": kind} for kind in ("string", "number", "integer", "boolean"))
NAME = {"type": "string", "minLength": 1}
SHARE = {"type": "number", "minimum": 0, "maximum": 1}
CONTENT = {"type": ["string", "object", "array"]}
DESCRIPTION = {"type": ["string", "object", "array", "null"]}
MODEL = {"type": "string", "description": "A name that /v1/models lists", "examples": ["jev-latest"]}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: Json, optional: Json | None = None, **rules: object) -> Json:
    return {"type": "object", "required": list(required), "properties": required | (optional or {}), **rules}


def _map(values: Json, **rules: object) -> Json:
    return {"type": "object", "additionalProperties": values, **rules}


def _list(items: Json, **rules: object) -> Json:
    return {"type": "array", "items": items, **rules}


def _any(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def _typed(kind: str, required: Json, optional: Json | None = None, **rules: object) -> Json:
    return _object({"type": {"const": kind}} | required, optional, **rules)


def _system_one_schemas() -> Json:
    flags = dict.fromkeys(FLAGS, BOOLEAN)
    deadline = {"type": "number", "exclusiveMinimum": 0, "maximum": MAX_DEADLINE_MS}
    covered = {"require_full_input": BOOLEAN}
    decision = {"instructions": DESCRIPTION} | covered
    options = _map(DESCRIPTION, minProperties=1, maxProperties=READOUT_ROWS, propertyNames=NAME)
    choices = _list(_object({"key": NAME}, {"description": DESCRIPTION}), minItems=1, maxItems=READOUT_ROWS)
    levels = _list(CONTENT, minItems=2, maxItems=MAX_LEVELS, uniqueItems=True, description="Lowest first")
    sides = _object({}, {"true": DESCRIPTION, "false": DESCRIPTION}, additionalProperties=False)
    at = {"type": "number", "minimum": 0, "description": "Seconds into the video"}
    rate = {"enum": list(TRACK_RATES), "description": "Boxes a second"}
    asking = {"state": CONTENT, "questions": _map(_ref("Question"), minProperties=1, propertyNames=NAME)}
    beside = {"images": _list(_ref("Medium")), "videos": _list(_ref("Medium")), "assets": _map(_ref("Medium"))} | flags
    call = {"model": MODEL, "options": _ref("Options")}
    located = {"box": _object(dict.fromkeys(("top", "bottom", "left", "right"), SHARE)), "confidence": SHARE}
    weighed = {"probabilities": _map(SHARE), "confidence": SHARE}
    usage = _object({"input_tokens": INTEGER, "output_tokens": INTEGER})
    return {
        "Question": _any(
            _typed("noul", {}, decision | {"criteria": _any(sides, {"type": "null"})}),
            _typed("choice", {"criteria": options}, decision),
            _typed("choice", {"choices": choices}, decision),
            _typed("score", {"criteria": levels}, decision),
            _typed("score", {"levels": levels}, decision),
            _typed("box", {"instructions": STRING}, covered | {"at": at}, additionalProperties=False),
            _typed("track", {"instructions": STRING}, covered | {"rate": rate}, additionalProperties=False),
        ),
        "Medium": _any(
            _ref("DataUrl"),
            _object({"data_base64": STRING}),
            _object({"part": STRING | {"description": "The name of a part of a multipart body"}}),
        ),
        "DataUrl": {"type": "string", "pattern": "^data:[^,]*;base64,"},
        "Options": _object({}, flags | {"deadline_ms": deadline, "return_meta": BOOLEAN}, additionalProperties=False),
        "Request": _object(asking, beside | call),
        "BatchRequest": _object({"requests": _map(_object(asking, beside), minProperties=1)}, flags | call),
        "Answer": _any(
            _typed("noul", {"noul": SHARE}),
            _typed("choice", {"choice": STRING} | weighed),
            _typed("score", {"score": NUMBER, "legend": _map(CONTENT)} | weighed),
            _typed("box", located, {"time": NUMBER}),
            _typed("track", {"track": _list(_object({"time": NUMBER, "visible": SHARE} | located))}),
        ),
        "FailedAnswer": _object({"type": {}, "error": STRING, "message": STRING}, {"reason": STRING}),
        "Response": _object({"model": STRING, "answers": _map(_ref("Answer")), "usage": usage}, {"meta": _map({})}),
        "PartialResponse": _object(
            {"model": STRING, "answers": _map(_any(_ref("Answer"), _ref("FailedAnswer"))), "usage": usage}
        ),
        "BatchResponse": _object({"model": STRING, "responses": _map(_ref("Response")), "usage": usage}),
        "TokenCount": _object({"model": STRING, "input_tokens": INTEGER}),
    }


def _openai_schemas() -> Json:
    content, name = _ref("OpenAIContent"), {"name": STRING}
    value, described = {"value": {"type": ["string", "boolean"]}}, {"description": STRING}
    choices = _list(_object(value, described), minItems=1, maxItems=READOUT_ROWS)
    levels = _list(_object({"label": NAME}, described), minItems=2, maxItems=MAX_LEVELS)
    part = _any(
        *(_typed(kind, {field: STRING}) for kind, field in TEXT_FIELDS.items()),
        _typed("input_json", {"data": {"type": ["object", "array"]}}),
        _typed("input_image", {"image_url": _ref("DataUrl")}),
    )
    item = _any(
        _object({"role": {"enum": list(ROLES)}, "content": content}, {"type": {"const": "message"}}),
        *(_typed(kind, {"call_id": STRING, field: STRING} | name) for kind, field in CALL_FIELDS.items()),
        *(_typed(kind, {"call_id": STRING, "output": content}) for kind in OUTPUTS),
    )
    question = _any(
        _typed("predicate", {"instructions": content}, name),
        _typed("choice", {"instructions": content, "choices": choices}, name),
        _typed("score", {"instructions": content, "levels": levels}, name),
    )
    named, share = {"name": {"type": ["string", "null"]}}, {"probability": SHARE}
    by_value, by_level = _list(_object(value | share)), _list(_object({"value": INTEGER, "label": STRING} | share))
    answer = _any(
        _typed("predicate", named | share),
        _typed("choice", named | {"choice": value["value"], "confidence": SHARE, "probabilities": by_value}),
        _typed("score", named | {"score": NUMBER, "confidence": SHARE, "probabilities": by_level}),
    )
    usage = _object(dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), INTEGER))
    return {
        "OpenAIContent": _any(STRING, _list(part)),
        "OpenAIRequest": _object(
            {"input": _any(STRING, _list(item)), "questions": _list(question, minItems=1)}, {"model": MODEL}
        ),
        "OpenAIResponse": _object({"model": STRING, "answers": _list(answer), "usage": usage}),
    }


def _server_schemas() -> Json:
    facts = {"reason": STRING, "question": STRING, "question_error": STRING, "limit": INTEGER}
    violation = _object({"loc": _list({"type": ["string", "integer"]}), "msg": STRING, "type": STRING})
    limits = _map(NUMBER)
    card = _object({"id": STRING, "question_types": _list(STRING), "modalities": _list(STRING), "limits": limits})
    listed = _object(dict.fromkeys(("name", "description", "release_date"), STRING))
    return {
        "Error": _object(
            {
                "detail": _any(_object({"error_type": STRING, "message": STRING}, facts), _list(violation)),
                "error": _object({"type": STRING, "code": STRING, "message": STRING}, facts),
            }
        ),
        "Models": _object({"models": _list(listed), "data": _list(card), "limits": limits}),
        "Health": _object({"status": {"enum": ["loading", "warming", "ready", "draining", "failed", "alive"]}}),
    }


def _json(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _get(summary: str, success: Json, failure: str = "Error", **fields: object) -> Json:
    responses = {"200": success, "default": _json("Refused or unavailable", _ref(failure))}
    return {"get": {"summary": summary, "responses": responses, **fields}}


def _post(summary: str, request: Json, response: Json) -> Json:
    form = _object({"request": request}, additionalProperties={"type": "string", "format": "binary"})
    body = _json("May have a Content-Encoding of gzip or zstd", request)
    body["required"] = True
    body["content"]["multipart/form-data"] = {
        "schema": form,
        "encoding": {"request": {"contentType": "application/json"}},
    }
    return {"post": _get(summary, _json("Answered", response), requestBody=body)["get"]}


def document() -> Json:
    health = _json("Healthy", _ref("Health"))
    return {
        "openapi": "3.1.0",
        "info": {"title": "onepass", "version": version("onepass")},
        "security": [{"key": []}, {}],
        "paths": {
            "/v1/systemone": _post("Answer questions about a state", _ref("Request"), _ref("Response")),
            "/v1/systemone/batch": _post("Answer several requests", _ref("BatchRequest"), _ref("BatchResponse")),
            "/v1/systemone/count_tokens": _post("Check a request and count it", _ref("Request"), _ref("TokenCount")),
            "/v1/decisions": _post(
                "OpenAI's format, or System One's with errors in place of answers",
                _any(_ref("OpenAIRequest"), _ref("Request")),
                _any(_ref("OpenAIResponse"), _ref("PartialResponse")),
            ),
            "/v1/models": _get("The model's names, question types and limits", _json("The model", _ref("Models"))),
            "/metrics": _get("Prometheus metrics", {"description": "The metrics", "content": {"text/plain": {}}}),
            "/health": _get("Whether requests are taken", health, "Health", security=[]),
            "/health/live": _get("Whether the engine is alive", health, "Health", security=[]),
        },
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "schemas": _system_one_schemas() | _openai_schemas() | _server_schemas(),
        },
    }
