from dataclasses import replace

import numpy as np
import pytest
from evaluation.labelled import FIND, run_json, write_picture, write_rows
from support import QUESTIONS

import onepass
from onepass.checkpoint import files
from onepass.checkpoint.config import Config
from onepass.checkpoint.synthetic import READ_ONCE
from onepass.checkpoint.writing import write_checkpoint
from onepass.cli import main
from onepass.evaluation import intervals
from onepass.evaluation.box_confidence import BoxSample, fit_knots
from onepass.evaluation.outcomes import DecisionOutcome, LocationOutcome, Moment
from onepass.evaluation.temperatures import DecisionSample, fit_temperatures


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 5)


def rows_from(model, count, questions, **options):
    """Rows whose gold is the model's own distribution, so that its temperature is the right one."""
    requests = [{"state": f"{number}" * (number % 7), "questions": questions, **options} for number in range(count)]
    responses = model.system_one_many(requests)
    return [request | {"expected": response["answers"]} for request, response in zip(requests, responses, strict=True)]


def test_repairs_a_wrong_temperature(base_folder, base_model, tmp_path, capsys):
    """With hard labels, drawn as the model at temperature 1 expects them."""
    rows = rows_from(base_model, 300, {"q": {"type": "choice", "criteria": dict.fromkeys("abcdefgh")}})
    random = np.random.default_rng(0)
    for row in rows:
        options = row["expected"]["q"]["probabilities"]
        row["expected"]["q"] = random.choice(list(options), p=list(options.values()))
    fit, fresh = write_rows(tmp_path / "fit.jsonl", rows[:200]), write_rows(tmp_path / "fresh.jsonl", rows[200:])
    wrong, repaired = tmp_path / "wrong", tmp_path / "repaired"
    write_checkpoint(base_folder, wrong, decision={"temperature": 0.2})

    result = run_json(capsys, "calibrate", wrong, fit, "--out", repaired)
    assert result["changes"] == {"temperature": pytest.approx(1, rel=0.25)}
    assert result["after"]["choice"]["log_loss"] < 0.7 * result["before"]["choice"]["log_loss"]
    before, after = (run_json(capsys, "eval", model, fresh, "--no-flips")["choice"] for model in (wrong, repaired))
    assert after["ece"] < before["ece"] / 2
    assert after["accuracy"] == before["accuracy"]
    assert (repaired / files.WEIGHTS).samefile(base_folder / files.WEIGHTS)
    assert main(["verify", str(repaired), "--device", "cpu"]) == 0


def test_each_entry_of_the_table_is_fitted(once_folder, tmp_path, capsys):
    table = {"max_questions": [1, 4, 16], "temperature": [0.5, 2.0, 1.0, 1.0]}
    write_checkpoint(once_folder, tmp_path / "true", decision={"temperature_by_questions": table})
    with onepass.load(tmp_path / "true", "cpu", "float32") as model:
        single = {"q": {"type": "choice", "criteria": dict.fromkeys("abcdef")}}
        rows = rows_from(model, 70, single, permutation_average=True)
        rows += rows_from(model, 70, {"a": single["q"], "b": single["q"]})
    data = write_rows(tmp_path / "data.jsonl", rows)
    result = run_json(capsys, "calibrate", once_folder, data, "--out", tmp_path / "out")
    config = Config.read(tmp_path / "out").decision
    assert [config.temperature_for(count) for count in (1, 2)] == pytest.approx([0.5, 2], rel=0.25)
    assert config.temperature == 1  # Box and Track read it
    served = run_json(capsys, "eval", once_folder, data, "--no-flips")["choice"]
    assert result["before"]["choice"]["log_loss"] == pytest.approx(served["log_loss"])


def test_box_confidence_is_fitted_on_what_is_served(once_folder, tmp_path, capsys):
    """`temperature` is far from the table, and the old curve far from the identity: confusing either would show."""
    decision = {
        "temperature": 0.05,
        "temperature_by_questions": {"max_questions": [1], "temperature": [5.0, 5.0]},
        "systemone": READ_ONCE["systemone"] | {"box_calibration": [[0, 0], [1, 0.2]]},
    }
    write_checkpoint(once_folder, tmp_path / "old", decision=decision)
    with onepass.load(tmp_path / "old", "cpu", "float32") as model:
        rows = rows_from(model, 30, {"q": FIND}, images=[str(write_picture(tmp_path / "a.png"))])
    data = write_rows(tmp_path / "data.jsonl", rows)
    result = run_json(capsys, "calibrate", tmp_path / "old", data, "--out", tmp_path / "new")
    before, after = (run_json(capsys, "eval", tmp_path / name, data)["box"] for name in ("old", "new"))
    assert list(result["changes"]) == ["systemone"]
    assert result["before"]["box"]["brier"] == pytest.approx(before["brier"], abs=1e-3)
    assert after["mean_iou"] == pytest.approx(1, abs=1e-3)
    assert after["brier"] < result["after"]["box"]["brier"] < before["brier"] / 4  # held-out rows score less well


def test_a_right_temperature_is_left_alone(base_folder, base_model, tmp_path, capsys):
    rows = rows_from(base_model, 20, QUESTIONS)
    rows[0]["expected"]["angry"] = rows[0]["expected"]["angry"]["noul"] < 0.5  # noise, which only harms other rows
    data = write_rows(tmp_path / "data.jsonl", rows)
    assert main(["calibrate", str(base_folder), str(data), "--out", str(tmp_path / "out"), "--dtype", "float32"]) == 0
    assert "did no better" in capsys.readouterr().out
    assert Config.read(tmp_path / "out") == Config.read(base_folder)


def test_too_few_rows_write_nothing(base_folder, base_model, tmp_path, capsys):
    data = write_rows(tmp_path / "data.jsonl", rows_from(base_model, 3, QUESTIONS))
    assert main(["calibrate", str(base_folder), str(data), "--out", str(tmp_path / "out")]) == 2
    assert "needs answers to 10 requests" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_small_sample_without_mistakes_stays_modest():
    right = DecisionOutcome(line=0, name="q", type="noul", labelled=True, gold=np.eye(2)[1], probabilities=np.ones(2))
    samples = [DecisionSample(replace(right, line=n // 40), np.array([[0.0, 3.0]]), 0) for n in range(400)]
    used, unused = fit_temperatures(samples, [1.0, 2.0])
    assert 0.4 < used < unused / 2 < 1


def test_box_curve_rises_and_stands_where_there_are_no_data():
    edges, random = (0, 1, 0, 1), np.random.default_rng(0)
    moments = [Moment(None, edges, edges if random.random() < 0.8 else None, 0.35) for _ in range(500)]
    outcomes = [
        LocationOutcome(line=n, name="q", type="box", labelled=True, moments=[m]) for n, m in enumerate(moments)
    ]
    curve = np.array(fit_knots(list(map(BoxSample, outcomes)), [(0, 0), (1, 1)])).T
    assert (np.diff(curve) >= 0).all()
    assert np.interp([0.1, 0.35, 0.6, 0.9], *curve) == pytest.approx([0.1, 0.8, 0.8, 0.9], abs=0.04)
