"""Files as people save them: the same rows, or a message that names the cause."""

import json
from pathlib import Path

import pytest
from batch.tables import NOUL, read_csv, write_csv, write_lines
from hypothesis import given
from hypothesis import strategies as st
from support import QUESTIONS, assert_close

from onepass.batch.questions import read_questions
from onepass.batch.sources import TextOptions, open_source

EXPECTED = [{"id": "007", "text": "Café, 1,5"}, {"id": "8", "text": "a; b"}]


def cells(path, size=64, skip=0, **options):
    source = open_source(Path(path), TextOptions(**options))
    return [row.cells for chunk in source.chunks(size, skip) for row in source.rows(chunk)]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('\ufeffid,text\r\n007,"Café, 1,5"\r\n8,a; b', {}),
        ('id;text\r007;Café, 1,5\r8;"a; b"\r', {}),
        ('id, text\n007, "Café, 1,5"\n8, a; b\n', {}),
        ("id\ttext\n007\tCafé, 1,5\n8\ta; b\n", {}),
        ('\n,,,\nid,text,,\n\n007,"Café, 1,5",,\n,,,\n8,a; b,,\n \n', {}),
        ('Report\n\nid,text\n007,"Café, 1,5"\n8,a; b\n', {"skip_lines": 2}),
        ('id,text\n007,"Café, 1,5"\n8,a; b\n', {"encoding": "utf-16"}),
    ],
)
def test_spreadsheets_give_the_same_rows(tmp_path, content, options):
    (tmp_path / "in.csv").write_bytes(content.encode(options.get("encoding", "utf-8")))
    assert cells(tmp_path / "in.csv", **options) == EXPECTED


@given(
    st.lists(st.tuples(st.text(), st.text()), min_size=1),
    st.sampled_from(",;\t"),
    st.integers(1, 4),
    st.integers(0, 4),
)
def test_any_text_is_read_back_from_any_row_on(tmp_path_factory, texts, delimiter, size, skip):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    rows = [{"id": str(id), "a": a, "b": b} for id, (a, b) in enumerate(texts)]
    write_csv(path, [rows[0], *map(dict.values, rows)], delimiter=delimiter)
    assert cells(path, size, skip) == rows[skip:]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", b"Report\nid,text\n1,a\n2,b\n", "--skip-lines"),
        ("in.csv", b"Report;\n;\nid;text\n1;a\n", "--skip-lines"),
        ("in.csv", b"Report, March\nid;text\n1;a\n2;b\n", "--skip-lines"),
        ("in.csv", b"sep=;\nid;text\n1;a\n", "--skip-lines"),
        ("in.csv", b'id,text\n1,"a\n2,b\n3,c\n', "line 2: a quoted cell is not closed"),
        ("in.csv", b"id,text\n1,Caf\xe9\n", "--encoding cp1252"),
        ("in.csv", "id,text\n1,a".encode("utf-16-le"), "--encoding utf-16-le"),
        ("in.csv", b"id,id\n1,2\n", "2 columns are named 'id'"),
        ("in.csv", b"id,text\n", "nothing to answer"),
        ("in.csv", b"", "no header"),
        ("in.csv.gz", b"id,text\n", "not a whole gzip file"),
        ("in.jsonl", b'[\n{"a":\n1}]\n', "one JSON object on each line"),
        ("in.parquet", b"id,text\n", "cannot be read as Parquet"),
        ("in.xlsx", b"PK", "ends in .jsonl, .csv"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(batch, name, content, cause):
    Path(name).write_bytes(content)
    status, printed = batch(name, "out.csv")
    assert (status, cause in printed) == (2, True), printed
    assert not list(Path().glob("out*"))


def test_a_ragged_row_gets_its_error_in_place(batch):
    Path("in.csv").write_text('id,text\n1,"a\nb"\n2,too,wide\n3\n4,d\n')
    status, printed = batch("in.csv", "out.csv")
    assert (status, "2 failed" in printed, "row 2: line 4" in printed) == (1, True, True)
    assert [(row["id"], bool(row["angry.noul"]), row["error"]) for row in read_csv("out.csv")] == [
        ("1", True, ""),
        ("2", False, "line 4 has 3 cells where the header has 2; the rest are ['wide']"),
        ("3", False, "line 5 has 1 cells where the header has 2"),
        ("4", True, ""),
    ]


def test_a_column_is_found_whatever_its_case_and_spaces(batch, base_model):
    Path("in.csv").write_text("id,Text \n1,late\n")
    assert batch("in.csv", "out.csv", "--state-column", "text")[0] == 0
    [row] = read_csv("out.csv")
    assert row["Text "] == "late"
    assert_close(float(row["angry.noul"]), base_model(state="late", questions=QUESTIONS)["answers"]["angry"]["noul"])


def test_quotes_can_be_plain_text(tmp_path):
    (tmp_path / "in.tsv").write_text('id\ttext\n1\t"Stop," she said\n')
    assert cells(tmp_path / "in.tsv", quotes=False) == [{"id": "1", "text": '"Stop," she said'}]


@pytest.mark.parametrize(
    ("row", "flags", "questions", "cause"),
    [
        ({"text": "a"}, ["--state-column", "body"], "questions.json", "its columns are ['text']"),
        ({"text": "a"}, [], None, "pass --questions"),
        ({"state": "a", "questions": NOUL, "image": "a.png"}, [], None, "would not see the field `image`"),
        ({"state": "a", "questions": NOUL, "Images": ["a.png"]}, [], None, "A request has `images`"),
    ],
)
def test_a_mistake_that_every_row_shares_stops_the_run(batch, row, flags, questions, cause):
    Path("in.jsonl").write_text(json.dumps(row))
    status, printed = batch("in.jsonl", "out.csv", *flags, questions=questions)
    assert (status, cause in printed) == (2, True), printed


def test_a_misnamed_field_fails_its_row_though_other_rows_spell_it_right(batch):
    request = {"state": "a", "questions": NOUL}
    write_lines("in.jsonl", [request | more for more in ({"images": []}, {"image": "a.png"}, {"image": None})])
    assert batch("in.jsonl", "out.csv", questions=None)[0] == 1
    assert ["would not see" in row["error"] for row in read_csv("out.csv")] == [False, True, False]


def test_yaml_keeps_words_as_they_are_written(tmp_path):
    (tmp_path / "q.yaml").write_text(
        "1: {type: choice, criteria: {yes: , no: ~, 010: off}}\n"
        "sure: &sure {type: noul, criteria: {true: It is}}\n"
        "again: {<<: *sure, instructions: 12:30}\n"
        "where: {type: box, instructions: It, at: 1.5}\n"
    )
    assert read_questions(tmp_path / "q.yaml") == {
        "1": {"type": "choice", "criteria": {"yes": None, "no": None, "010": "off"}},
        "sure": {"type": "noul", "criteria": {"true": "It is"}},
        "again": {"type": "noul", "criteria": {"true": "It is"}, "instructions": "12:30"},
        "where": {"type": "box", "instructions": "It", "at": 1.5},
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("q: {type: noul}\nq: {type: noul}", "'q' is given twice"),
        ("q: {type: noul, instruction: So}", "unknown field 'instruction'"),
        ("- type: noul", "not a mapping"),
        ("q: {type: maybe}", "the question 'q' cannot be asked"),
        ("q: {type: noul", "line 1"),
        ("q: {type: noul, instructions: !!int So}", "q.yml must map"),
        ("q: {type: choice, criteria: {a.noul: }}\nq.probabilities.a: {type: noul}", "'q.probabilities.a.noul'"),
    ],
)
def test_bad_questions_are_refused(batch, content, cause):
    Path("in.csv").write_text("text\na\n")
    Path("q.yml").write_text(content)
    status, printed = batch("in.csv", "out.csv", questions="q.yml")
    assert (status, cause in printed) == (2, True), printed


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize(
    ("questions", "flags", "cause"),
    [
        ([{"type": "noul"}], [], "id to the question, in JSON or YAML: not a JSON object but a list"),
        ({"q\ud800": {"type": "noul"}}, [], r"the question id 'q\ud800' holds an unpaired surrogate"),
        ({"q": {"type": "choice", "criteria": {"\ud800": None, "b": None}}}, [], "unpaired surrogate"),
        (QUESTIONS, ["--prefix", "\udcff"], "--prefix holds an unpaired surrogate"),
    ],
)
def test_questions_that_cannot_name_columns_are_refused(batch, questions, flags, cause, out):
    Path("in.csv").write_text("text\na\n")
    Path("q.json").write_text(json.dumps(questions))
    status, printed = batch("in.csv", out, *flags, questions="q.json")
    assert (status, cause in printed) == (2, True), printed
    assert not Path(out).exists()
