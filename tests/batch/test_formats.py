"""Each kind of input and output, against the Python API."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch.tables import NOUL, read_csv, write_csv, write_lines
from media.made import clip, encoded, moving, picture
from support import QUESTIONS, assert_close, read_records

ROWS = [
    {"id": "00017", "text": 'I was "charged", twice;\r\nplease help'},
    {"id": "1e5", "text": "Grüße\taus Köln"},
    {"id": "NA", "text": ""},
]
WRITERS = {
    "in.csv": lambda path: write_csv(path, [ROWS[0], *map(dict.values, ROWS)]),
    "in.tsv": lambda path: write_csv(path, [ROWS[0], *map(dict.values, ROWS)], delimiter="\t"),
    "in.jsonl": lambda path: write_lines(path, ROWS),
    "in.jsonl.gz": lambda path: Path(path).write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "in.parquet": lambda path: pq.write_table(pa.Table.from_pylist(ROWS), path),
}


def flat(answers):
    team, urgency = answers["team"], answers["urgency"]
    return {
        "team.choice": team["choice"],
        "team.confidence": team["confidence"],
        **{f"team.probabilities.{option}": p for option, p in team["probabilities"].items()},
        "angry.noul": answers["angry"]["noul"],
        "urgency.score": urgency["score"],
        "urgency.confidence": urgency["confidence"],
        **{f"urgency.probabilities.{level}": p for level, p in urgency["probabilities"].items()},
    }


@pytest.mark.parametrize("out", ["out.jsonl", "out.csv", "out.parquet"])
@pytest.mark.parametrize("name", WRITERS)
def test_every_pair_of_formats_keeps_the_columns_and_adds_the_answers(batch, base_model, name, out):
    WRITERS[name](name)
    assert batch(name, out, "--state-column", "text")[0] == 0
    responses = [base_model.system_one(state=row["text"], questions=QUESTIONS) for row in ROWS]
    added = [flat(response["answers"]) for response in responses]
    if out == "out.jsonl":
        written = read_records(Path(out))
        added = [{"answers": response["answers"], "usage": response["usage"]} for response in responses]
    elif out == "out.csv":
        numbers = added[0].keys() - {"team.choice"}
        written = [
            row | {key: float(row[key]) for key in numbers} | {"error": row["error"] or None} for row in read_csv(out)
        ]
    else:
        written = pq.read_table(out).to_pylist()
    assert_close(written, [row | more | {"error": None} for row, more in zip(ROWS, added, strict=True)])
    assert not Path(f"{out}.partial").exists()


def test_the_state_is_the_whole_row_without_its_media(batch, base_model, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").write_bytes(photo := encoded(picture(64, 64)))
    write_csv("data/in.csv", [("id", "photo"), ("1", "a.png"), ("2", ""), ("3", "gone.png")])
    assert batch("data/in.csv", "out.jsonl", "--image-column", "photo")[0] == 1
    seen, blank, gone = read_records(Path("out.jsonl"))
    assert_close(seen["answers"], base_model(state={"id": "1"}, questions=QUESTIONS, images=[photo])["answers"])
    assert_close(blank["answers"], base_model(state={"id": "2"}, questions=QUESTIONS)["answers"])
    assert "gone.png" in gone["error"]


def test_parquet_keeps_its_types_and_may_hold_the_images(batch, base_model):
    photo = encoded(picture(64, 64))
    table = pa.table({
        "when": pa.array([1_700_000_000_000_000_001], pa.timestamp("ns")),
        "day": [datetime.date(2026, 1, 2)],
        "price": [decimal.Decimal("1.10")],
        "ratio": [float("inf")],
        "kind": pa.array(["a"]).dictionary_encode(),
        "image": [{"bytes": photo, "path": "elsewhere.png"}],
    })  # fmt: skip
    pq.write_table(table, "in.parquet")
    for out in ("out.parquet", "out.jsonl"):
        assert batch("in.parquet", out, "--image-column", "image")[0] == 0
    assert pq.read_table("out.parquet").select(table.column_names) == table
    state = {"when": "2023-11-14 22:13:20.000000001", "day": "2026-01-02", "price": "1.10", "ratio": "inf", "kind": "a"}
    [written] = read_records(Path("out.jsonl"))
    assert written.items() >= state.items()
    assert_close(written["answers"], base_model(state=state, questions=QUESTIONS, images=[photo])["answers"])


def test_pandas_reads_its_own_columns_back_as_they_were(batch):
    frame = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")}, index=pd.Index(["k", "l"], name="key"))
    frame.to_parquet("in.parquet")
    assert batch("in.parquet", "out.parquet")[0] == 0
    answered = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(answered[["id"]], frame)
    assert answered["angry.noul"].notna().all()


def test_parquet_numbers_are_written_as_people_read_them(batch):
    table = pa.table({
        "single": pa.array([0.1], pa.float32()),
        "price": pa.array([decimal.Decimal(0)], pa.decimal128(20, 8)),
        "missing": [float("nan")],
    })  # fmt: skip
    pq.write_table(table, "in.parquet")
    assert batch("in.parquet", "out.csv")[0] == 0
    assert read_csv("out.csv")[0].items() >= {"single": "0.1", "price": "0.00000000", "missing": ""}.items()


def test_a_parquet_cell_that_cannot_be_read_fails_only_its_row(batch):
    texts, days = pa.array([b"a", b"\xff", b"c"]).view(pa.string()), pa.array([[1], [], [10**8]], pa.list_(pa.date32()))
    pq.write_table(pa.table({"id": ["1", "2", "3"], "text": texts, "days": days}), "in.parquet")
    assert batch("in.parquet", "out.parquet")[0] == batch("in.parquet", "out.csv")[0] == 1
    assert [(row["id"], row["error"].partition(" cannot")[0]) for row in read_csv("out.csv")] == [
        ("1", ""),
        ("2", "the cell in 'text'"),
        ("3", "the cell in 'days'"),
    ]


def test_json_values_survive_in_every_output(batch):
    lines = ['{"n": 1.10, "id": 12345678901234567890123, "mixed": 1}', '{"n": 2, "mixed": "a", "late": [true]}']
    write_lines("in.jsonl", lines)
    for out in ("out.jsonl", "out.parquet"):
        assert batch("in.jsonl", out)[0] == 0
    assert Path("out.jsonl").read_text().startswith(lines[0][:-1])
    assert pq.read_table("out.parquet").select(range(4)).to_pydict() == {
        "n": [1.1, 2.0],
        "id": ["12345678901234567890123", None],
        "mixed": ["1", "a"],
        "late": [None, "[true]"],
    }


def test_a_folder_is_answered_in_order_of_name(batch, once_folder, once_model, tmp_path):
    (tmp_path / "media/b").mkdir(parents=True)
    files = {"a.PNG": encoded(picture(64, 64)), "b/c.mp4": clip(moving(10)), "d.jpg": b"torn"}
    for name, content in (files | {"notes.txt": b"", ".hidden.png": b""}).items():
        (tmp_path / "media" / name).write_bytes(content)
    questions = {"it": {"type": "box", "instructions": "It"}, "way": {"type": "track", "instructions": "It"}}
    Path("questions.json").write_text(json.dumps(questions))
    status, printed = batch("media", "out.parquet", model=once_folder)
    assert status == 1
    assert "clips: 1, such as 'notes.txt'" in printed
    photo, video, torn = written = pq.read_table("out.parquet").to_pylist()
    assert [row["file"] for row in written] == list(files)
    box = once_model(state="", questions=questions, images=[files["a.PNG"]])["answers"]["it"]["box"]
    assert_close({edge: photo[f"it.box.{edge}"] for edge in box}, box)
    track = once_model(state="", questions=questions, videos=[files["b/c.mp4"]])["answers"]["way"]["track"]
    assert_close(json.loads(video["way.track"]), track)
    assert torn["error"].startswith("images[0]")


def test_bad_requests_get_their_errors_in_place_with_workers_or_without(batch, base_model):
    Path("a.png").write_bytes(encoded(picture(64, 64)))
    good = [{"id": id, "state": f"Order {id}", "questions": NOUL} for id in range(260)]
    bad = {
        "not a JSON object": "[1, 2]",
        "line 2: not one JSON object": '{"state": "cut',
        "is given twice": '{"state": "a", "state": "b"}',
        "lacks `state`": {"questions": NOUL},
        "unpaired surrogate": {"state": "\ud800", "questions": NOUL},
        "odd: `type` must be": {"state": "a", "questions": NOUL | {"odd": {"type": "maybe"}}},
    }
    reordered = {"state": "a", "questions": QUESTIONS, "permutation_average": True}
    pictured = {"state": "a", "questions": NOUL, "images": ["a.png"]}  # in the second chunk, which a worker declines
    write_lines("in.jsonl", [*bad.values(), reordered, *good, pictured])
    status, printed = batch("in.jsonl", "out.jsonl", "--json", questions=None)
    assert (status, json.loads(printed)["failed"]) == (1, len(bad))
    written = read_records(Path("out.jsonl"))
    for cause, row in zip(bad, written, strict=False):
        assert cause in row["error"]
    assert "noul" in written[len(bad) - 1]["answers"]["angry"]
    assert_close(written[len(bad)]["answers"], base_model(**reordered)["answers"])
    assert [row["id"] for row in written[len(bad) + 1 : -1]] == list(range(260))

    assert batch("in.jsonl", "workers.jsonl", "--workers", 1, questions=None)[0] == 1
    assert_close(read_records(Path("workers.jsonl")), written)
    assert batch("in.jsonl", "out.parquet", questions=None)[0] == 1
    assert pq.read_table("out.parquet")["error"].to_pylist() == [row["error"] for row in written]


def test_text_in_csv_cannot_be_a_formula(batch):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1", "\uff1d1"]
    harmless = ["-5", "+1.5e3", "a;=1", "'quoted"]
    write_lines("in.jsonl", [{"=name": text} for text in risky + harmless])
    Path("questions.json").write_text(json.dumps({"q": {"type": "choice", "criteria": {"=only()": None}}}))
    assert batch("in.jsonl", "out.csv")[0] == 0
    written = read_csv("out.csv")
    assert [row["'=name"] for row in written] == [f"'{text}" for text in risky] + harmless
    assert written[0]["q.choice"] == "'=only()"
    assert b'"a;=1"' in Path("out.csv").read_bytes()


def test_a_new_column_never_replaces_one_of_the_input(batch):
    write_csv("in.csv", [("error", "text"), ("E42", "a")])
    status, printed = batch("in.csv", "out.csv")
    assert (status, "--prefix" in printed) == (2, True)
    assert batch("in.csv", "out.csv", "--prefix", "d3.")[0] == 0
    assert read_csv("out.csv")[0].items() >= {"error": "E42", "d3.error": ""}.items()


def test_faults_of_the_input_do_not_wait_for_pytorch(base_folder):
    script = (
        "import sys; from onepass.cli import main; assert main(sys.argv[1:]) == 2; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, "batch", base_folder, "gone.csv", "--out", "out.csv"], check=True)
