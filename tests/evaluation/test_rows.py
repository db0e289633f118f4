import gzip
import json
import math

import pytest
from evaluation.labelled import BOX, FIND, FOLLOW, write_rows
from hypothesis import given
from hypothesis import strategies as st
from support import QUESTIONS

from onepass import OnepassError
from onepass.data import BoxTarget, TrackTarget, read_rows
from onepass.data.targets import parse_target
from onepass.request.questions import Decision, Location

ALL = QUESTIONS | {"where": FIND, "path": FOLLOW}
GOOD = {"state": "Héllo\u2028", "questions": ALL, "expected": {"team": "other"}}
EDGES = (0.1, 0.5, 0.2, 0.6)


def target(folder, name, gold):
    [row] = read_rows(write_rows(folder / "data.jsonl", [GOOD | {"expected": {name: gold}}]))
    return row.targets.get(name)


@pytest.mark.parametrize(
    ("name", "gold", "probabilities"),
    [
        ("team", "other", (0, 1)),
        ("team", {"other": 0.25, "billing": 0.75}, (0.75, 0.25)),
        ("team", {"type": "choice", "choice": "other", "probabilities": {"billing": 0.1, "other": 0.9}}, (0.1, 0.9)),
        ("angry", True, (0, 1)),
        ("angry", "No", (1, 0)),
        ("angry", 0.2, (0.8, 0.2)),
        ("angry", {"true": 1}, (0, 1)),
        ("angry", {"type": "noul", "noul": 0.7}, (0.3, 0.7)),
        ("urgency", 0, (1, 0, 0)),
        ("urgency", 1.25, (0, 0.75, 0.25)),
        ("urgency", "Now", (0, 0, 1)),
        ("urgency", [0.33, 0.33, 0.33], (1 / 3, 1 / 3, 1 / 3)),
        ("urgency", {"2": 0.5, "0": 0.5}, (0.5, 0, 0.5)),
    ],
)
def test_gold_becomes_a_distribution(tmp_path, name, gold, probabilities):
    assert target(tmp_path, name, gold).probabilities == pytest.approx(probabilities)


def test_boxes_and_null_gold(tmp_path):
    assert target(tmp_path, "where", BOX) == BoxTarget(EDGES)
    assert target(tmp_path, "where", {"type": "box", "box": BOX, "confidence": 0.3}) == BoxTarget(EDGES)
    assert target(tmp_path, "where", None) is None


def test_track_interpolates_only_between_visible_points(tmp_path):
    moved = {edge: value + 0.4 for edge, value in BOX.items()}
    points = [{"time": 5, "box": BOX, "visible": 0.1}, {"time": 1, "box": BOX}, {"time": 3, "box": moved}]
    track = target(tmp_path, "path", points)
    assert track.at(0) == track.at(1) == EDGES
    assert track.at(1.5) == pytest.approx((0.2, 0.6, 0.3, 0.7))
    assert track.at(4) == tuple(moved.values())
    assert track.at(4.1) is track.at(9) is None


def test_track_with_a_repeated_time():
    assert TrackTarget((1, 1, 2), (EDGES, EDGES, None)).at(1) == EDGES


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"expected": {"team": "Billing"}}, '"Billing" is none of the options'),
        ({"expected": {"team": 1}}, "1 is none of the options"),
        ({"expected": {"team": {"billing": 0.5}}}, "add up to 1"),
        ({"expected": {"angry": math.nan}}, "a noul takes"),
        ({"expected": {"urgency": 3}}, "takes 0 to 2"),
        ({"expected": {"urgency": True}}, "takes 0 to 2"),
        ({"expected": {"where": BOX | {"right": 640}}}, "fractions"),
        ({"expected": {"where": BOX | {"bottom": 0.1}}}, "top < bottom"),
        ({"expected": {"path": [{"time": 0}]}}, "needs a `box`"),
        ({"expected": {"path": [{"time": 10**400, "box": None}]}}, "needs a `time`"),
        (b'{"state": "", "question": "", "kind": "choice", "options": ["a", "a"], "target": [2, -1]}', "probabilities"),
        ({"expected": {"tema": "other"}}, "'tema', which is not among"),
        ({"expected": ["other"]}, "`expected` must map"),
        ({"questions": {"team": {"type": "choice"}}}, "question 'team'"),
        ({"images": ["absent.png"]}, "no file .*absent.png"),
        ({"assets": {"<a>": 3}}, "a path or a URL"),
        ({"image": "cat.png"}, "to `images`"),
        (b'{"questions": {}}', "lacks `state`"),
        (b'{"state": 1, "state": 2}', "given twice"),
        (b'{"state": ', "not one JSON object: Expecting value at column 10"),
        (b"[]", "not a JSON object"),
        (b'{"state": "caf\xe9"}', "not UTF-8"),
    ],
)
def test_malformed_row_names_file_line_and_cause(tmp_path, change, cause):
    bad = change if isinstance(change, bytes) else json.dumps(GOOD | change).encode()
    (tmp_path / "data.jsonl").write_bytes(json.dumps(GOOD).encode() + b"\n\n" + bad)
    with pytest.raises(OnepassError, match=f"data.jsonl, line 3: .*{cause}"):
        list(read_rows(tmp_path / "data.jsonl"))


def test_gzip_byte_order_mark_and_windows_line_ends(tmp_path):
    content = gzip.compress((f"{json.dumps(GOOD, ensure_ascii=False)}\r\n" * 2).encode("utf-8-sig"))
    (tmp_path / "data").write_bytes(content)
    rows = read_rows(tmp_path / "data")
    assert [(row.line, row.request["state"]) for row in rows] == [(1, GOOD["state"]), (2, GOOD["state"])]
    (tmp_path / "data").write_bytes(content[:-20])
    with pytest.raises(OnepassError, match="cut short"):
        list(read_rows(tmp_path / "data"))


def test_media_lie_beside_the_file_and_annotations_are_dropped(tmp_path):
    (tmp_path / "a.png").touch()
    media = {"images": ["a.png", "data:image/png;base64,AA"], "assets": {"<a>": "a.png"}}
    index_kit = {"id": 1, "family": "f", "split": "s", "metadata": {}, "scoring": {}, "_evaluation": {}}
    [row] = read_rows(write_rows(tmp_path / "data.jsonl", [GOOD | media | index_kit]))
    assert row.request.keys() == {"state", "questions", "images", "assets"}
    assert row.request["images"] == [tmp_path / "a.png", media["images"][1]]
    assert row.request["assets"] == {"<a>": tmp_path / "a.png"}


def test_tasksource_groups(tmp_path):
    columns = ("group_id", "state", "question_id", "kind", "options", "target")
    records = [
        ("g", "a", "q1", "choice", ["x", "y", "x"], [0.5, 0.25, 0.25]),
        ("g", "a", "q2", "noul", [], [0.75]),
        ("g", "b", "q3", "score", ["low", "high"], [0, 1]),
        ("g", "b", "q3", "noul", [], [1]),
        ("h", "b", "q4", "noul", [], [0]),
    ]
    lines = [dict(zip(columns, record, strict=True), question="Which?") for record in records]
    rows = list(read_rows(write_rows(tmp_path / "data.jsonl", lines)))
    assert [(row.line, {name: t.probabilities for name, t in row.targets.items()}) for row in rows] == [
        (1, {"q1": (0.75, 0.25), "q2": (0.25, 0.75)}), (3, {"q3": (0, 1)}), (4, {"q3": (0, 1)}), (5, {"q4": (1, 0)}),
    ]  # fmt: skip
    assert rows[0].request["questions"] == {
        "q1": {"type": "choice", "instructions": "Which?", "criteria": {"x": None, "y": None}},
        "q2": {"type": "noul", "instructions": "Which?"},
    }


def test_public_requests(data):
    rows = list(read_rows(data / "labelled/requests.jsonl.gz"))
    assert (len(rows), sum(len(row.targets) for row in rows)) == (631, 9927)


@given(st.floats(0, 4))
def test_fractional_score_keeps_its_mean(score):
    shares = parse_target(Decision("score", "", list("abcde"), list("abcde")), score).probabilities
    assert (sum(shares), sum(level * share for level, share in enumerate(shares))) == pytest.approx((1, score))


WORDS = st.sampled_from(["type", "box", "time", "visible", "track", "noul", "probabilities", "a", "0", "true", *BOX])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
)


@given(VALUES)
def test_any_gold_is_read_or_refused_in_words(gold):
    decisions = [Decision(kind, "", ["a", "b"], ["a", "b"]) for kind in ("choice", "noul", "score")]
    for question in (*decisions, Location("box", "", None, 1), Location("track", "", None, 1)):
        try:
            read = parse_target(question, gold)
        except OnepassError:
            continue
        assert sum(getattr(read, "probabilities", [1])) == pytest.approx(1)
