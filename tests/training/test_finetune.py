"""`onepass finetune`, from the command line to the checkpoint."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import QUESTIONS

import onepass
from benchmarks import stock
from onepass.checkpoint.manifest import Manifest
from onepass.cli import main
from onepass.training.progress import Progress

CPU = ["--device", "cpu", "--dtype", "float32"]
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
TEAMS = {"plastic": ["card", "pin", "contactless"], "payments": ["transfer", "refund", "cheque"]}  # new to the sample
OPENINGS = ["My {} failed", "A question about a {}", "Where is my {}?", "I need a {}", "Help with the {} please"]


def team_request(opening, word, options=tuple(TEAMS)):
    question = {"type": "choice", "instructions": "Who takes it?", "criteria": dict.fromkeys(options)}
    return {"state": opening.format(word), "questions": {"team": question}}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def teams(tmp_path):
    rows = [
        team_request(opening, word) | {"expected": {"team": team}}
        for team, words in TEAMS.items()
        for word in words
        for opening in OPENINGS
    ]
    return write_rows(tmp_path / "teams.jsonl", rows)


@pytest.fixture
def finetune(capsys):
    def run(model, data, out, *flags):
        status = main(["finetune", *map(str, [model, data, "--out", out, "--json", *CPU, *flags])])
        captured = capsys.readouterr()
        return json.loads(captured.out) if status == 0 else captured.err

    return run


def weights(folder):
    return load_file(folder / "model.safetensors") | load_file(folder / "readout.safetensors")


def team_accuracy(name):
    """On sentences that training never saw, with the options in both orders."""
    cases = [
        (team, team_request("What happened to that {}?", word, options))
        for team, words in TEAMS.items()
        for word in words
        for options in (list(TEAMS), list(reversed(TEAMS)))
    ]
    with onepass.load(name, "cpu", "float32") as model:
        return np.mean([model.system_one(**request)["answers"]["team"]["choice"] == team for team, request in cases])


@pytest.mark.parametrize("method", ["lora", "full"])
def test_learns_a_new_task(finetune, teams, tmp_path, method):
    assert team_accuracy("sample") < 0.75
    summary = finetune("sample", teams, tmp_path / "out", "--method", method, "--batch-size", 4, "--epochs", 8)
    assert team_accuracy(tmp_path / "out") > 0.9
    assert summary["validation_rows"] == 3
    assert Manifest.read(tmp_path / "out").check(tmp_path / "out", hash_all=True)
    assert (tmp_path / "out/NOTICE").exists()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "teams.jsonl"]


def test_learns_to_find_something_new(finetune, tmp_path):
    """A grey square, which the sample has no word for, beside a red one."""
    question, random = {"q": {"type": "box", "instructions": "the card"}}, Random(0)

    def row(index):
        pixels, places = np.full((64, 64, 3), 240, np.uint8), random.sample([4, 38], 2)
        for colour, left in zip([(220, 45, 45), (110, 110, 110)], places, strict=True):
            top = random.randrange(44)
            pixels[top : top + 20, left : left + 20] = colour
        Image.fromarray(pixels).save(path := tmp_path / f"{index}.png")
        gold = {"top": top / 64, "bottom": (top + 20) / 64, "left": left / 64, "right": (left + 20) / 64}
        return {"state": "", "images": [str(path)], "questions": question, "expected": {"q": gold}}

    def worst_edge(name, rows):
        with onepass.load(name, "cpu", "float32") as model:
            boxes = [model(state="", questions=question, images=row["images"])["answers"]["q"]["box"] for row in rows]
        return max(
            abs(box[edge] - row["expected"]["q"][edge]) for box, row in zip(boxes, rows, strict=True) for edge in box
        )

    rows = [row(index) for index in range(38)]
    assert worst_edge("sample", rows[32:]) > 0.2
    data = write_rows(tmp_path / "rows.jsonl", rows[:32])
    finetune("sample", data, tmp_path / "out", "--method", "full", "--batch-size", 2, "--epochs", 2)
    assert worst_edge(tmp_path / "out", rows[32:]) < 0.08


def test_readout_alone_changes_nothing_else_and_keeps_the_best_epoch(finetune, base_folder, tmp_path):
    """The validation row contradicts the training rows, so every further epoch makes it worse."""
    row = {"state": "Hello", "questions": QUESTIONS, "expected": {"angry": 0.9}}
    data = write_rows(tmp_path / "rows.jsonl", [row] * 2)
    other = write_rows(tmp_path / "other.jsonl", [row | {"expected": {"angry": False}}])
    flags = "--method", "readout", "--validation-data", other, "--learning-rate", 0.002
    summary = finetune(base_folder, data, tmp_path / "out", *flags)
    losses = summary["validation_losses"]
    assert summary["kept_epoch"] == 1
    assert losses[1] < losses[3] - 0.01
    with onepass.load(tmp_path / "out", "cpu", "float32") as model:
        yes = model.system_one(state="Hello", questions=QUESTIONS)["answers"]["angry"]["noul"]
    assert -np.log(1 - yes) == pytest.approx(losses[1], abs=1e-4)
    assert (tmp_path / "out/model.safetensors").samefile(base_folder / "model.safetensors")


@pytest.mark.parametrize("family", ["base", "once"])
def test_transformers_loads_the_result(request, finetune, teams, tmp_path, family):
    from transformers import Qwen3_5Model

    source, out = request.getfixturevalue(f"{family}_folder"), tmp_path / "out"
    summary = finetune(source, teams, out, "--epochs", 1, "--validation-data", teams)
    reference, faults = Qwen3_5Model.from_pretrained(out, dtype=torch.float32, output_loading_info=True)
    assert not any(faults.values())
    for module in reference.language_model.modules():
        module.is_causal = False
    with onepass.load(out, "cpu", "float32") as model, torch.no_grad():
        plan = model.plan(team_request("My {}", "card"))
        [(branch, logits)], readout = model.submit(plan).result().items(), model.engine.network.readout
        # 255 rows on 64 dimensions: equal logits mean equal hidden states.
        assert torch.linalg.matrix_rank(readout.weight) == readout.in_features
        np.testing.assert_allclose(
            logits, stock.text_logits(reference, model.engine.network, plan.trees[0].prefix, branch), atol=5e-5
        )
    # The merged weights are the trained ones, up to their rounding to BF16.
    again = finetune(out, teams, tmp_path / "again", "--epochs", 1, "--validation-data", teams, "--method", "readout")
    before, after = summary["validation_losses"]
    assert abs(again["validation_losses"][0] - after) < 0.1 * abs(before - after)


def test_a_killed_run_resumes_to_the_same_weights(finetune, once_folder, teams, tmp_path, monkeypatch):
    flags = ["--batch-size", "3", "--epochs", "3", "--save-seconds", "0"]
    out, record = tmp_path / "out", tmp_path / "out.resume"
    command = [sys.executable, "-m", "onepass", "finetune", once_folder, teams, "--out", out, *CPU, *flags]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as process:
        while not record.exists() or torch.load(record)["progress"]["step"] < 11:  # into the second epoch
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not out.exists()
    assert "differs in its seed" in finetune(once_folder, teams, out, *flags, "--seed", 1)

    reached, saves, save = torch.load(record)["progress"]["step"], [], Progress.save
    monkeypatch.setattr(Progress, "save", lambda self, *rest: saves.append(self.step) or save(self, *rest))
    resumed = finetune(once_folder, teams, out, *flags)
    assert saves == list(range(reached + 1, 28))
    unbroken = finetune(once_folder, teams, tmp_path / "unbroken", *flags)
    assert resumed["validation_losses"] == pytest.approx(unbroken["validation_losses"], abs=1e-4)
    torch.testing.assert_close(weights(out), weights(tmp_path / "unbroken"))
    assert not record.exists()


def test_two_processes_train_like_one(finetune, once_folder, teams, tmp_path):
    """27 rows in steps of 13 end with a step in which the second process has none."""
    flags = ["--batch-size", "13", "--epochs", "1", "--method", "full"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command = [
        *launcher,
        "--master-port",
        port,
        "-m",
        "onepass",
        "finetune",
        once_folder,
        teams,
        "--json",
        *CPU,
        *flags,
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    printed = subprocess.check_output([*command, "--out", tmp_path / "two"], env=ENVIRONMENT | loopback, timeout=120)
    two, one = json.loads(printed.splitlines()[-1]), finetune(once_folder, teams, tmp_path / "one", *flags)
    assert two["validation_losses"] == pytest.approx(one["validation_losses"], abs=1e-4)
    assert one["validation_losses"][0] != pytest.approx(one["validation_losses"][1], abs=1e-2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expected": {"team": "sales"}}, "none of the options"),
        ({"expected": {}}, "no gold answer"),
        ({"images": ["cut.png"]}, "cannot be decoded"),
        (
            {
                "questions": {"q": {"type": "box", "instructions": "it"}},
                "expected": {"q": {"top": 0, "bottom": 1, "left": 0, "right": 1}},
            },
            "does not answer box questions",
        ),
    ],
)
def test_a_bad_row_is_named_before_training(finetune, base_folder, tmp_path, fields, message):
    Image.effect_noise((64, 64), 50).save(picture := tmp_path / "cut.png")
    picture.write_bytes(picture.read_bytes()[:500])  # its header is sound
    good = team_request("A {}", "card") | {"expected": {"team": "plastic"}}
    error = finetune(base_folder, write_rows(tmp_path / "rows.jsonl", [good, good, good | fields]), tmp_path / "out")
    assert error.startswith(f"onepass: {tmp_path / 'rows.jsonl'}, line 3: ")
    assert message in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--epochs", 0], "at least 1"),
        (["--learning-rate", "nan"], "above 0"),
        (["--validation-share", 0.99], "leaves none"),
        (["--learning-rate", 1e30], "not finite"),
    ],
)
def test_mistakes_write_nothing(finetune, once_folder, teams, tmp_path, flags, message):
    assert message in finetune(once_folder, teams, tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_nothing_is_written_over(finetune, base_folder, teams, tmp_path):
    assert "is the source checkpoint" in finetune(base_folder, teams, base_folder)
    assert "not an empty folder" in finetune(base_folder, teams, tmp_path)
    (tmp_path / "out.resume").write_text("notes")
    assert "cannot be read as an unfinished run" in finetune(base_folder, teams, tmp_path / "out")
    assert (tmp_path / "out.resume").read_text() == "notes"


def test_a_pipe_is_refused(finetune, base_folder, teams, tmp_path):
    """Its digest would be that of no bytes, so a run would resume on any data."""
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as file:
            file.write(teams.read_bytes().splitlines()[0])
        assert "must be a regular file" in finetune(base_folder, f"/dev/fd/{reader}", tmp_path / "out")
