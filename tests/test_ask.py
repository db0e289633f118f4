"""`onepass ask`, and what the command line as a whole imports."""

import io
import json
import subprocess
import sys

import av
import PIL.Image
import pytest
from support import QUESTIONS, assert_close

from onepass.cli import main


@pytest.fixture
def ask(once_folder, capsys):
    def run(*arguments):
        status = main(["ask", str(once_folder), "--device", "cpu", "--dtype", "float32", *map(str, arguments)])
        output = capsys.readouterr()
        return status, output.out + output.err

    return run


@pytest.fixture
def picture(tmp_path):
    PIL.Image.new("RGB", (90, 60), "white").save(tmp_path / "picture.png")
    return tmp_path / "picture.png"


def test_importing_and_asking_for_help_do_not_import_torch():
    code = "import sys, onepass.cli\ntry: onepass.cli.main(['--help'])\nfinally: print('torch' in sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "verify" in output
    assert output.endswith("False\n")


def test_flags_make_the_request(ask, once_model):
    status, output = ask(
        *("--state", "Hi", "--json", "--noul", "Is the writer angry?"),
        *("--choice", "Who takes it?", "billing=Refunds", "other", "--score", "How soon?", "Next week", "Today", "Now"),
    )
    questions = {QUESTIONS[name]["instructions"]: QUESTIONS[name] for name in ("angry", "team", "urgency")}
    assert status == 0
    assert_close(json.loads(output), once_model.system_one(state="Hi", questions=questions))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_and_standard_input(ask, once_model, picture, monkeypatch, encoding):
    request = {"model": "any", "state": "Grüße", "questions": QUESTIONS, "images": [picture.name]}
    content = json.dumps(request, ensure_ascii=False).encode(encoding)
    (picture.parent / "request.json").write_bytes(content)
    expected = once_model.system_one(state="Grüße", questions=QUESTIONS, images=[picture])
    assert_close(json.loads(ask("--request", picture.parent / "request.json", "--json")[1]), expected)
    monkeypatch.chdir(picture.parent)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert_close(json.loads(ask("--request", "-", "--json")[1]), expected)


def test_a_failed_question_shows_in_the_table_and_the_status(ask):
    status, output = ask("--noul", "Fine?\x1b[2J", "--score", "Bad?", "only")
    assert status == 1
    assert "Bad?: invalid_question: a score's `criteria`" in output
    assert "Fine?\\x1b[2J" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no question"),
        (["--request", "absent.json"], "absent.json"),
        (["--choice", "Which?", "a", "a"], "'a' is given twice"),
        (["--noul", "Is it?", "--at", "1"], "--at goes with --box"),
        (["--noul", "Is it?", "--image", "absent.png"], "absent.png"),
        (["--noul", "Is it?", "--draw", "out.png"], "--draw needs a box"),
    ],
)
def test_mistakes_are_explained(ask, arguments, message):
    status, output = ask(*arguments)
    assert status == 2
    assert message in output


def test_draw_marks_the_picture_and_spares_the_original(ask, picture):
    out = picture.with_name("out.png")
    assert ask("--image", picture, "--box", "it", "--draw", out)[0] == 0
    assert PIL.Image.open(out).size == (90, 60)
    assert len(PIL.Image.open(out).getcolors(9999)) > 1
    assert "would overwrite" in ask("--image", picture, "--box", "it", "--draw", picture)[1]


def test_draw_writes_a_track_as_a_clip(ask, tmp_path):
    frames = [PIL.Image.new("RGB", (64, 64), (40 * i, 0, 0)) for i in range(6)]
    frames[0].save(tmp_path / "clip.gif", save_all=True, append_images=frames[1:], duration=500)
    assert ask("--video", tmp_path / "clip.gif", "--track", "it", "--draw", tmp_path / "out.mp4")[0] == 0
    with av.open(tmp_path / "out.mp4") as clip:
        assert len(list(clip.decode(video=0))) == 6
