"""Every way to spell a request gives the Python API's answers, and every bad one is refused by name."""

import base64
import gzip
import json
import re
import urllib.request

import httpx
import pytest
from media.made import encoded, picture
from server.running import CLIP, MAX_LENGTH, NOUL, PHOTO, REQUEST, data_url, refusal
from support import QUESTIONS, assert_close

from onepass.server.bodies import zstd

BOX = {"cat": {"type": "box", "instructions": "The cat"}}
LARGE_PHOTO = encoded(picture(320, 416))
BODY = json.dumps(REQUEST).encode()


def test_answers_are_those_of_the_python_api(server, once_model):
    response = server.post(REQUEST | {"unknown": 1})
    assert_close(response.json(), once_model.system_one(**REQUEST))
    assert response.headers["x-request-id"] == response.headers["x-typesafe-request-id"]
    assert response.headers["x-request-id"] != server.post(REQUEST).headers["x-request-id"]
    stages = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", response.headers["server-timing"])}
    assert list(stages) == ["parse", "tokenize", "queue", "forward", "post", "serialize", "total"]
    assert stages.pop("total") >= sum(stages.values()) - 0.01


def test_numbers_and_key_order_reach_the_prompt_as_python_reads_them(server, once_model):
    state = '{"z": 1.0, "2": 1E5, "1": 123456789012345678901234567890, "a": [-0.0, 0.10, "\\u00e9"]}'
    response = server.post(content=f'{{"state": {state}, "questions": {json.dumps(NOUL)}}}')
    assert_close(response.json(), once_model.system_one(state=json.loads(state), questions=NOUL))


@pytest.mark.parametrize("padding", [0, 100_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress), ("identity", bytes)]
)
def test_content_encodings(server, encoding, compress, padding):
    answers = server.answers(None, content=compress(BODY + b" " * padding), headers={"content-encoding": encoding})
    assert_close(answers, server.answers(REQUEST))


@pytest.mark.parametrize("photo", [encoded(picture(64, 64)), LARGE_PHOTO], ids=["small", "large"])
def test_every_spelling_of_an_image(server, once_model, photo):
    request = {"state": "A photo.", "questions": BOX}
    expected = once_model.system_one(**request, images=[photo])["answers"]
    inline = json.dumps(request | {"images": [data_url(photo)]})
    form = {"request": (None, json.dumps(request | {"images": [{"part": "p"}]})), "p": photo}
    wrapped = request | {"images": [{"data_base64": base64.encodebytes(photo).decode()}]}
    for options in ({"content": inline}, {"content": inline.replace("/", "\\/")}, {"files": form}):
        assert_close(server.answers(None, **options), expected)
    assert_close(server.answers(wrapped), expected)


def test_assets(server, once_model):
    request = {"state": "Two shots.", "questions": {"cat": {"type": "box", "instructions": "The cat in [left]"}}}
    asset = {"type": "image", "format": "png", "data_base64": base64.b64encode(PHOTO).decode()}
    expected = once_model.system_one(**request, assets={"[left]": PHOTO})
    assert_close(server.post(request | {"assets": {"[left]": asset}}).json(), expected)
    unused = server.post(request | {"assets": {"[left]": asset, "[right]": asset}})
    assert refusal(unused, 400)["reason"] == "asset_unreferenced"


def test_track_and_box_at(server, once_model):
    questions = {"path": {"type": "track", "instructions": "The cat", "rate": 2}, "cat": BOX["cat"] | {"at": 1}}
    request = {"state": "A clip.", "questions": questions}
    expected = once_model.system_one(**request, videos=[CLIP])
    assert len(expected["answers"]["path"]["track"]) > 1
    assert_close(server.post(request | {"videos": [data_url(CLIP, "video/webm")]}).json(), expected)


def test_permutation_average(server, once_model):
    expected = once_model.system_one(**REQUEST, permutation_average=True)
    assert expected["usage"] != once_model.system_one(**REQUEST)["usage"]
    for fields in ({"options": {"permutation_average": True}}, {"permutation_average": True}):
        assert_close(server.post(REQUEST | fields).json(), expected)


def test_ordered_criteria_coverage_and_meta(server):
    choices = [{"key": "billing", "description": "Refunds"}, {"key": "other"}]
    questions = {
        "team": {"type": "choice", "instructions": "Who takes it?", "choices": choices},
        "angry": QUESTIONS["angry"] | {"require_full_input": True},
        "urgency": {"type": "score", "instructions": "How soon?", "levels": QUESTIONS["urgency"]["criteria"]},
    }
    response = server.post(REQUEST | {"questions": questions, "options": {"return_meta": True}}).json()
    assert response["answers"]["angry"].pop("input_coverage") == "complete"
    assert_close(response["answers"], server.answers(REQUEST))
    assert (response["meta"]["device"], response["meta"]["dtype"]) == ("cpu", "float32")


def test_batch(server, once_model):
    entries = {"b": REQUEST, "a": {"state": "A photo.", "questions": BOX, "images": [data_url(LARGE_PHOTO)]}}
    expected = {"b": once_model.system_one(**REQUEST), "a": once_model.system_one(**entries["a"])}
    response = server.post({"requests": entries}, "/v1/systemone/batch").json()
    assert_close(response["responses"], expected)
    assert response["usage"]["input_tokens"] == sum(own["usage"]["input_tokens"] for own in expected.values())

    failed = server.post({"requests": entries | {"c": {"state": "", "questions": BOX}}}, "/v1/systemone/batch")
    assert refusal(failed, 422)["reason"] == "box_needs_image"
    assert failed.json()["detail"][0]["loc"] == ["body", "requests", "c", "questions", "cat"]


def test_many_questions(server, once_model):
    request = {"state": "Many.", "questions": {str(n): {"type": "noul", "instructions": f"{n}?"} for n in range(40)}}
    assert_close(server.post(request).json(), once_model.system_one(**request))


def test_counting_tokens_runs_no_pass(server):
    tokens, passes = server.post(REQUEST).json()["usage"]["input_tokens"], server.metric("onepass_passes_total")
    assert server.post(REQUEST, "/v1/systemone/count_tokens").json()["input_tokens"] == tokens
    assert server.metric("onepass_passes_total") == passes > 0


def test_model_names_and_cards(server, keyed):
    listing = server.get("/v1/models").json()
    assert [model["name"] for model in listing["models"]] == ["once", "house", "jev-latest", "default"]
    for model in listing["models"]:
        assert server.post(REQUEST | {"model": model["name"]}).json()["model"] == "once"
    assert "jev-latest" in refusal(server.post(REQUEST | {"model": "other"}), 404)["message"]
    assert listing["data"][0]["question_types"] == ["choice", "noul", "score", "box", "track"]
    assert listing["limits"]["max_length"] == MAX_LENGTH
    assert keyed.get("/v1/models").json()["data"][0]["question_types"] == ["choice", "noul", "score"]


def test_a_bad_question_fails_the_request_except_on_decisions(server):
    request = REQUEST | {"questions": NOUL | {"bad": {"type": "score", "criteria": ["One level"]}}}
    assert refusal(server.post(request), 422)["question"] == "bad"
    answers = server.answers(request, path="/v1/decisions")
    assert 0 < answers["q"]["noul"] < 1
    assert answers["bad"]["error"] == "invalid_question"
    refusal(server.post(REQUEST | {"questions": {"bad": 5}}, "/v1/decisions"), 422)


def test_too_long_gives_the_count_and_the_limit(server, once_model):
    request = {"state": "x" * MAX_LENGTH, "questions": NOUL}
    response = server.post(request)
    detail = response.json()["detail"]
    assert (response.status_code, detail["error_type"]) == (400, "max_tokens_exceeded")
    tokens = once_model.plan(request).input_tokens
    assert f"{tokens} tokens and the maximum context length is {MAX_LENGTH}" in detail["message"]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"state": None}, 422, "state must be a string or an object or a list"),
        ({"state": "\ud800"}, 400, "unpaired surrogate"),
        ({"questions": {}}, 422, "questions must map at least one id"),
        ({"questions": [NOUL]}, 422, "questions must be an object"),
        ({"questions": {"q": {"type": ["noul"]}}}, 422, "`type` must be one of"),
        ({"questions": {"q": {"type": "choice", "choices": [{"key": "a"}] * 2}}}, 422, "choices[1].key is given twice"),
        ({"questions": {"q": {"type": "noul", "levels": ["a", "b"]}}}, 422, "levels is for a score"),
        ({"model": 5}, 422, "model must be a string"),
        ({"long_context": "yes"}, 422, "long_context must be true or false"),
        ({"options": {"long_contxt": True}}, 422, "options.long_contxt is not an option"),
        ({"options": {"deadline_ms": 0}}, 422, "deadline_ms must be above 0"),
        ({"images": data_url(PHOTO)}, 422, "images must be a list"),
        ({"images": [[1]]}, 422, "images[0] must be a string or an object"),
        ({"images": ["data:image/png;base64,é*"]}, 400, "images[0] is not valid base64"),
        ({"images": [data_url(b"text")]}, 400, "images[0] is in none of the formats"),
        ({"images": [data_url(PHOTO[:2000])]}, 400, "images[0] cannot be decoded"),
        ({"videos": [data_url(CLIP[:2000])]}, 400, "videos[0] is cut short"),
        ({"assets": {"I": {"type": "audio", "data_base64": ""}}}, 422, "assets.I.type must be 'image'"),
        ({"assets": {"I": {"part": "asset-0"}}}, 400, "names the part 'asset-0', which is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_fields(server, fields, status, words):
    assert words in refusal(server.post(content=json.dumps(REQUEST | fields)), status)["message"]


def form(*names, end=b"--b--\r\n"):
    parts = (b'--b\r\ncontent-disposition: form-data; name="%s"\r\n\r\n%s\r\n' % (name, BODY) for name in names)
    return b"".join([*parts, end])


FORM = {"content-type": "multipart/form-data; boundary=b"}


@pytest.mark.parametrize(
    ("body", "headers", "status", "words"),
    [
        (b"", {}, 422, "not valid JSON"),
        (b"[]", {}, 422, "must be a JSON object"),
        (b'{"questions": {}}', {}, 422, "state is required"),
        (b'{"state": "\xff"}', {}, 422, "can't decode byte 0xff"),
        (BODY, {"content-type": "application/xml"}, 415, "Content-Type must be"),
        (BODY, {"connection": "Upgrade", "upgrade": "h2c"}, 400, "set the client to HTTP/1.1"),
        (BODY, {"content-encoding": "br"}, 415, "must be gzip or zstd"),
        (BODY, {"content-encoding": "zstd"}, 400, "not valid zstd"),
        (BODY, {"content-encoding": "gzip"}, 400, "not valid gzip"),
        (gzip.compress(BODY)[:-4], {"content-encoding": "gzip"}, 400, "one whole gzip stream"),
        (zstd.compress(BODY) * 2, {"content-encoding": "zstd"}, 400, "one whole zstd stream"),
        (form(b"request"), {"content-type": "multipart/form-data"}, 400, "no boundary"),
        (form(b"request", end=b""), FORM, 400, "ends before its closing boundary"),
        (form(b"json"), FORM, 400, "no part named `request`"),
        (form(b"request", b"request"), FORM, 400, "a name of its own"),
        (form(b"request", b"stray"), FORM, 400, "no medium names the part 'stray'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_bodies(server, body, headers, status, words):
    assert words in refusal(server.post(content=body, headers=headers), status)["message"]


def test_unknown_routes_and_methods(server):
    assert refusal(server.get("/v2"), 404)["code"] == "not_found"
    response = server.get("/v1/systemone")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/systemone", REQUEST | {"image": data_url(PHOTO)}, "image"),
        ("/v1/systemone", REQUEST | {"audio": ["data:audio/wav;base64,AA=="]}, "audio"),
        (
            "/v1/systemone",
            REQUEST | {"questions": {"q": {"type": "noul", "instruction": "Safe?"}}},
            "questions.q.instruction",
        ),
        (
            "/v1/systemone",
            REQUEST | {"questions": {"q": {"type": "noul", "images": [data_url(PHOTO)]}}},
            "questions.q.images",
        ),
        ("/v1/systemone/batch", {"requests": {"a": REQUEST}, "images": [data_url(PHOTO)]}, "images"),
        ("/v1/decisions", {"input": "Hi", "questions": [], "images": [data_url(PHOTO)]}, "images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_content_that_the_model_would_miss_is_refused(server, path, body, field):
    response = httpx.post(server.url + path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (422, field)


def test_a_failed_question_does_not_hide_an_unused_asset(server):
    def status(failing):
        body = {"state": "Hi", "questions": NOUL | {"bad": failing}, "assets": {"[a]": data_url(PHOTO)}}
        return httpx.post(server.url + "/v1/decisions", json=body).status_code

    assert status({"type": "rank"}) == 400
    assert status({"type": "rank", "instructions": "See [a]"}) == 200


def test_an_early_refusal_reaches_a_client_that_closes_its_connection(server):
    request = urllib.request.Request(server.url + "/v1/systemone", bytes(8 << 20), {"origin": "http://example.com"})
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(request)
