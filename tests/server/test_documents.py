import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onepass.server.documents import LIFT_FROM_BYTES, MAX_DEPTH, MAX_MARKS, MAX_TEXT_BYTES, parse_document
from onepass.server.faults import Fault

URL = "data:image/png;base64,AAAA"
PADDING = b" " * LIFT_FROM_BYTES

tricky = st.lists(st.sampled_from([URL, "data:", '"', "\\", "NaN", "é", "images"]), max_size=3).map("".join)
values = st.recursive(
    tricky | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky, inner, max_size=3),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["state", "images", "videos", "requests"]), st.lists(tricky) | values))
def test_lifting_data_urls_changes_no_value(document):
    parsed = parse_document(json.dumps(document, ensure_ascii=False).encode() + PADDING)
    for key in ("images", "videos"):
        if isinstance(parsed.get(key), list):
            parsed[key] = [bytes(item).decode() if isinstance(item, memoryview) else item for item in parsed[key]]
    assert json.dumps(parsed) == json.dumps(document)


def test_only_media_are_exempt_from_the_limit_on_text():
    url = URL + "A" * MAX_TEXT_BYTES
    document = parse_document(json.dumps({"requests": {"a": {"videos": [url]}}}).encode())
    assert document["requests"]["a"]["videos"] == [url.encode()]
    with pytest.raises(Fault, match="larger than the limit"):
        parse_document(json.dumps({"state": url}).encode())


def nested(depth):
    return f'{{"state": {"[" * (depth - 1)}{"]" * (depth - 1)}, "other": [[]]}}'


def test_depth_at_the_limit_is_taken():
    assert parse_document(nested(MAX_DEPTH).encode()) == json.loads(nested(MAX_DEPTH))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested(MAX_DEPTH + 1), "nested deeper"),
        (nested(100_000), "nested deeper"),
        (f'{{"a": [{"0," * MAX_MARKS}0]}}', "commas and brackets"),
        ('{"a": 1, "a": 2}', "'a' is given twice"),
        ('{"a": 1e999}', "1e999 is not a finite number"),
        (f'{{"a": NaN, "images": ["{URL}"]}}', "NaN is not a finite number"),
        (f'{{"images": ["{URL}", -Infinity]}}', "-Infinity is not a finite number"),
        (f'{{"images": ["{URL}"],}}', r"column 4\d"),
        (f'{{"a": {"9" * 5000}}}', "4300 digits"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(text, words):
    with pytest.raises(Fault, match=words):
        parse_document(text.encode() + PADDING)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(encoding):
    assert parse_document('{"state": "é"}\r\n'.encode(encoding)) == {"state": "é"}
