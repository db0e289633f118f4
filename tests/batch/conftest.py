import json

import pytest
from support import QUESTIONS

from onepass.cli import main


@pytest.fixture
def batch(base_folder, tmp_path, monkeypatch, capsys):
    """Runs `onepass batch` in a fresh folder that holds `questions.json`. Gives the status, and what was printed."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))

    def run(input, out, *flags, questions="questions.json", model=base_folder):
        asked = ["--questions", questions] if questions else []
        command = ["batch", model, input, "--out", out, "--device", "cpu", "--dtype", "float32", *asked, *flags]
        status = main(list(map(str, command)))
        return status, "".join(capsys.readouterr())

    return run
