"""The bundled model: that it answers in its small world, and the demo and the recipe around it."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path
from random import Random

import av
import numpy as np
import pytest
from PIL import Image

import onepass
from onepass.checkpoint import sample
from onepass.checkpoint.locate import locate
from onepass.checkpoint.writing import locate_source
from onepass.cli import main
from onepass.cli.demo import read_examples
from sample_recipe import shapes
from sample_recipe.messages import Messages
from sample_recipe.questions import row


@pytest.fixture(scope="module")
def model():
    with onepass.load("sample", "cpu", "float32") as model:
        yield model


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("a host was looked up"))


def iou(box, edges):
    ours, gold = np.reshape(list(box.values()), (2, 2)), np.reshape(edges, (2, 2))
    overlap = (np.minimum(ours[:, 1], gold[:, 1]) - np.maximum(ours[:, 0], gold[:, 0])).clip(0).prod()
    return overlap / (np.diff(ours).prod() + np.diff(gold).prod() - overlap)


def answered(model, rows, *types):
    for labelled, response in zip(rows, model.system_one_many(labelled.request for labelled in rows), strict=True):
        answers = response["answers"]
        yield from ((answers[name], gold) for name, gold in labelled.targets.items() if answers[name]["type"] in types)


def is_right(answer, gold):
    shares = [1 - answer["noul"], answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
    return gold.probabilities[np.argmax(shares)] == 1


def test_it_is_small_and_whole():
    assert sum(path.stat().st_size for path in sample.FOLDER.iterdir()) <= 12_000_000
    assert main(["verify", "sample", "--device", "cpu"]) == 0


def test_the_name_is_never_a_fallback_and_never_a_folder(tmp_path, base_folder, monkeypatch, offline):
    monkeypatch.chdir(tmp_path)
    assert locate_source("sample") == sample.FOLDER
    for name in ("./sample", "samples", "Sample"):
        with pytest.raises(onepass.CheckpointError):
            locate(name)
    shutil.copytree(base_folder, "sample")
    assert locate("./sample").samefile(tmp_path / "sample")
    with pytest.warns(UserWarning, match="give ./sample"):
        assert locate("sample") == sample.FOLDER


def test_routes_bank_messages(model, data):
    messages, random = Messages(data / "labelled", "test"), Random(0)
    rows = [row(text, [messages.intent_question(random, intent, 8)]) for text, intent in messages.queries[::15]]
    assert np.mean([is_right(*pair) for pair in answered(model, rows, "choice")]) >= 0.85


def test_sees_pictures(model):
    random = Random("pictures")
    rows = [shapes.draw_picture(random, random.choice(shapes.PICTURE_SIZES[:-2]))[0] for _ in range(25)]
    assert np.mean([iou(answer["box"], gold.edges) >= 0.75 for answer, gold in answered(model, rows, "box")]) >= 0.95
    assert np.mean([is_right(*pair) for pair in answered(model, rows, "choice", "noul", "score")]) >= 0.95


def test_follows_shapes(model):
    random = Random("clips")
    rows = [shapes.draw_clip(random, (128, 192), fps=12)[0] for _ in range(12)]
    points = [
        (point, gold.at(point["time"])) for answer, gold in answered(model, rows, "track") for point in answer["track"]
    ]
    assert np.mean([iou(point["box"], edges) for point, edges in points if edges]) >= 0.8
    for visible in (True, False):
        assert np.mean([(p["visible"] > 0.5) == visible for p, edges in points if bool(edges) == visible]) >= 0.9


def test_the_examples_get_the_right_answers(model):
    message, picture, clip = (model.system_one(**request)["answers"] for request in read_examples().values())
    assert message["intent"]["choice"] == "transaction_charged_twice"
    assert message["lost"]["noul"] < 0.1
    assert message["urgency"]["score"] > 1.9
    assert iou(picture["red circle"]["box"], (0.55, 0.85, 0.62, 0.845)) > 0.9
    assert picture["triangle's colour"]["choice"] == "blue"
    assert [round(point["visible"]) for point in clip["green square"]["track"]] == [1, 1, 1, 0, 1, 1]


def test_transformers_tokenizes_a_whole_prompt_alike(model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(sample.FOLDER)
    for request in read_examples().values():
        for tree in model.plan(request).trees:
            for branch in tree.branches:
                ids = np.concatenate([span.ids for span in (*tree.prefix.spans, *branch.spans)]).tolist()
                assert tokenizer.encode(tokenizer.decode(ids)) == ids


def test_demo(tmp_path, capsys, offline):
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    for words in ("no general model", "lost_or_stolen_card", "card_arrival", "change_pin", "serve vllm-sr/d3-edge"):
        assert words in printed
    assert Image.open(tmp_path / "box.png").size == (512, 384)
    with av.open(tmp_path / "track.mp4") as clip:
        assert len(list(clip.decode(video=0))) == 6 * 24


def test_commands_say_what_it_is(capsys):
    assert main(["ask", "sample", "--device", "cpu", "--state", "Hi", "--noul", "Is it raining?", "--json"]) == 0
    assert sample.CAVEAT in capsys.readouterr().err


def test_the_splits_hold_out_the_test_data(data):
    train, validation, test = (Messages(data / "labelled", split) for split in ("train", "validation", "test"))
    assert (len(train.queries) + len(validation.queries), len(test.queries)) == (10_003, 3_080)
    assert [{turn["fold"] for turn in split.turns} for split in (train, validation, test)] == [
        {*range(17)},
        {17},
        {18, 19},
    ]


def test_the_recipe_makes_a_checkpoint_of_the_same_shape(data, model, tmp_path):
    flags = "--seconds", "0.1", "--scale", "0.02", "--workers", "0", "--device", "cpu"
    command = [sys.executable, "-m", "sample_recipe.train", data / "labelled", "--out", tmp_path, *flags]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    with onepass.load(tmp_path / "checkpoint", "cpu") as fresh:
        assert (fresh.config.text, fresh.config.vision) == (model.config.text, model.config.vision)
