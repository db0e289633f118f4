import subprocess
import sys
import weakref
from html.parser import HTMLParser

import pytest
from evaluation.labelled import BOX, FIND, FOLLOW, run_json, write_clip, write_picture, write_rows
from support import QUESTIONS

import onepass
from onepass.checkpoint.synthetic import READ_ONCE, write_random_checkpoint
from onepass.cli import main
from onepass.data import Row
from onepass.evaluation import intervals
from onepass.evaluation.running import run_rows
from onepass.feeder import IMAGE_REQUESTS

MARKUP = '</td><script>alert(1)</script><img src="x">{{ 7 * 7 }}'


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 5)


def test_own_answers_are_right_and_failures_are_wrong(once_folder, once_model, tmp_path, capsys):
    requests = [
        {"state": "Refund me", "questions": QUESTIONS},
        {"state": "", "questions": {"where": FIND}, "images": [str(write_picture(tmp_path / "a.png"))]},
        {"state": "", "questions": {"path": FOLLOW}, "videos": [str(write_clip(tmp_path / "a.mp4"))]},
    ]
    rows = [request | {"expected": once_model.system_one(**request)["answers"]} for request in requests]
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])  # opens, but cannot be decoded
    (tmp_path / "text.png").write_text("no picture")
    rows[1:1] = [rows[0] | {"images": ["cut.png"]}, rows[0] | {"images": ["text.png"]}, rows[1] | {"images": []}]
    result = run_json(capsys, "eval", once_folder, write_rows(tmp_path / "data.jsonl", rows))
    assert [result[kind]["accuracy"] for kind in ("choice", "noul", "score", "box")] == [1 / 3, 1 / 3, 1 / 3, 1 / 2]
    assert (result["track"]["moments"], result["track"]["presence_f1"]) == (3, 1)
    assert [failure["line"] for failure in result["failures"]] == [2, 2, 2, 3, 3, 3, 4]
    low, high = result["intervals"]["box"]["accuracy"]
    assert low < 0.5 < high


@pytest.mark.parametrize("layout", [None, "header-v1"])
def test_flip_rate(layout, tmp_path, capsys):
    folder = write_random_checkpoint(tmp_path / "model", prompt_layout=layout, **READ_ONCE)
    rows, flips = [], []
    with onepass.load(folder, "cpu", "float32") as model:
        for number in range(15):
            options = list("abcdefghijklmnop"[: number + 2])
            asks = [QUESTIONS | {"team": {"type": "choice", "criteria": dict.fromkeys(options[::s])}} for s in (1, -1)]
            chosen = {model.system_one(state=number, questions=ask)["answers"]["team"]["choice"] for ask in asks}
            flips.append(len(chosen) - 1)
            rows.append({"state": number, "questions": asks[0], "expected": {"team": options[0]}})
    assert 0 < sum(flips) < 15
    data = write_rows(tmp_path / "data.jsonl", rows)
    assert run_json(capsys, "eval", folder, data)["choice"]["flip_rate"] == sum(flips) / 15
    assert "flip_rate" not in run_json(capsys, "eval", folder, data, "--no-flips")["choice"]


def test_a_track_in_frame_numbers_is_reported(once_folder, tmp_path, capsys):
    request = {"state": "", "questions": {"q": FOLLOW}, "videos": [str(write_clip(tmp_path / "a.mp4"))]}
    rows = [request | {"expected": {"q": [{"time": 0, "box": BOX}, {"time": end, "box": BOX}]}} for end in (3.5, 29)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    [failure] = run_json(capsys, "eval", once_folder, data)["failures"]
    assert (failure["line"], "in seconds" in failure["message"]) == (2, True)
    assert main(["finetune", str(once_folder), str(data), "--out", str(tmp_path / "out")]) == 2
    assert "line 2: question 'q': the gold track runs to `time` 29" in capsys.readouterr().err


def test_agreement_needs_no_gold(once_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", [{"state": number, "questions": QUESTIONS} for number in range(4)])
    same = run_json(capsys, "eval", once_folder, data, "--against", once_folder)["agreement"]
    assert (same["questions"], same["top_answer"], same["gap_max"]) == (12, 1, pytest.approx(0, abs=1e-5))
    other = write_random_checkpoint(tmp_path / "other", seed=1, **READ_ONCE)
    assert run_json(capsys, "eval", once_folder, data, "--against", other)["agreement"]["top_answer"] < 1


def test_one_model_is_in_memory_at_a_time(once_folder, tmp_path, capsys, monkeypatch):
    networks, load = [], onepass.load

    def watched(*arguments):
        assert not any(network() for network in networks)
        model = load(*arguments)
        networks.append(weakref.ref(model.engine.network))
        return model

    monkeypatch.setattr(onepass, "load", watched)
    request = {"state": "", "questions": QUESTIONS, "images": [str(write_picture(tmp_path / "a.png"))]}
    run_json(capsys, "eval", once_folder, write_rows(tmp_path / "data.jsonl", [request]), "--against", once_folder)
    assert len(networks) == 2


@pytest.mark.parametrize("states", ["ba", "abc", ""])
def test_data_that_changes_between_two_models_is_refused(once_folder, tmp_path, capsys, monkeypatch, states):
    def write(states):
        return write_rows(tmp_path / "data.jsonl", [{"state": state, "questions": QUESTIONS} for state in states])

    def second_load(*arguments):
        write(states)
        return load(*arguments)

    loads = iter([load := onepass.load, second_load])
    monkeypatch.setattr(onepass, "load", lambda *arguments: next(loads)(*arguments))
    assert main(["eval", str(once_folder), str(write("ab")), "--against", str(once_folder)]) == 2
    assert "changed while it was in use" in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_text_stays_text(once_folder, tmp_path, capsys):
    write_picture(tmp_path / "a.png"), write_clip(tmp_path / "a.mp4")
    choice = {"type": "choice", "instructions": MARKUP, "criteria": {MARKUP: None, "b": None}}
    rows = [{"state": MARKUP, "questions": {MARKUP: choice}, "expected": {MARKUP: gold}} for gold in (MARKUP, "b")]
    rows += [
        {"state": "", "questions": {"q": FIND}, "expected": {"q": BOX}, "images": ["a.png"]},
        {"state": "", "questions": {"q": FOLLOW}, "expected": {"q": [{"time": 0, "box": BOX}]}, "videos": ["a.mp4"]},
        {"state": "", "questions": {"\x1b[2J": FIND}, "expected": {"\x1b[2J": BOX}},
    ]
    data, report = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "report.html"
    assert main(["eval", str(once_folder), str(data), "--report", str(report), "--against", str(once_folder)]) == 0
    page, table = Page(report.read_text()), capsys.readouterr().out
    assert "script" not in page.tags
    assert [link[:23] for link in page.links] == ["data:image/jpeg;base64,"]
    assert page.text.count(MARKUP) == 4  # the state, the question, its id and an option
    assert (page.text.count("Reliability"), page.text.count("Coverage")) == (3, 2)
    assert "a box needs an image" in page.text
    assert "failed line 5" in table
    assert "\x1b" not in table


def test_a_report_says_what_the_sample_is(once_folder, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", [{"state": "", "questions": QUESTIONS, "expected": {"angry": True}}])
    for model in ("sample", str(once_folder)):
        assert main(["eval", model, str(data), "--report", str(report := tmp_path / "report.html")]) == 0
        assert ("no general model" in report.read_text()) == (model == "sample")


def test_few_rows_are_held_at_once_even_if_they_have_no_tokens(once_model, tmp_path):
    request = {"state": "", "questions": {"q": FOLLOW}, "images": [write_picture(tmp_path / "a.png")]}
    rows = iter([Row(line, request, {}) for line in range(100)])
    next(run_rows(once_model, rows))
    assert next(rows).line <= IMAGE_REQUESTS


@pytest.mark.parametrize(
    ("expected", "options", "cause"),
    [
        ({"angry": "maybe"}, [], "line 1: the gold answer of 'angry'"),
        ({}, [], "no rows with gold answers"),
        ({"angry": True}, ["--error-rate", "5"], "between 0 and 1"),
        ({"angry": True}, ["--report", "data.jsonl"], "ends in .html"),
        ({"angry": True}, ["--report", "absent/report.html"], "cannot write"),
    ],
)
def test_faults_come_before_the_model_is_looked_for(tmp_path, capsys, expected, options, cause):
    data = write_rows(tmp_path / "data.jsonl", [{"state": "", "questions": QUESTIONS, "expected": expected}])
    assert main(["eval", str(tmp_path / "absent"), str(data), *options]) == 2
    assert cause in capsys.readouterr().err


def test_without_the_extra():
    script = "import sys; sys.modules.update(torch=None, sklearn=None); from onepass.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, "eval", "model", "data"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        2,
        "onepass: this command needs sklearn. Run: pip install 'onepass[eval]'\n",
    )
