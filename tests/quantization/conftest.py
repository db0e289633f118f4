import contextlib
import functools
import io
import json
import shutil

import pytest
from evaluation.labelled import FIND, write_picture, write_rows
from support import QUESTIONS

from onepass.cli import main


@pytest.fixture(scope="session")
def requests_file(tmp_path_factory):
    """Nine texts, and a picture with a Box."""
    folder = tmp_path_factory.mktemp("requests")
    write_picture(folder / "cat.png")
    questions = {"angry": QUESTIONS["angry"]}
    rows = [{"state": f"Order {i**5} is late.", "questions": questions, "expected": {"angry": i > 4}} for i in range(9)]
    rows.append({"state": "See it.", "images": ["cat.png"], "questions": {"cat": FIND} | questions})
    return write_rows(folder / "requests.jsonl", rows)


@pytest.fixture(scope="session")
def quantized(once_folder, requests_file, tmp_path_factory):
    """By scheme: the package that `onepass quantize` makes of the generated read-once checkpoint, and its report."""

    @functools.cache
    def make(scheme):
        out = tmp_path_factory.mktemp("packages") / scheme
        options = ["--scheme", scheme, "--data", requests_file, "--out", out, "--device", "cpu", "--dtype", "float32"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert main(["quantize", str(once_folder), *map(str, options), "--json"]) == 0
        return out, json.loads(printed.getvalue())

    return make


@pytest.fixture
def own_copy(quantized, tmp_path):
    return lambda scheme: shutil.copytree(quantized(scheme)[0], tmp_path / scheme)
