"""Data files made for the tests."""

import json

from media.made import clip, encoded, moving, picture

from onepass.cli import main

BOX = {"top": 0.1, "bottom": 0.5, "left": 0.2, "right": 0.6}
FIND = {"type": "box", "instructions": "the cat"}
FOLLOW = {"type": "track", "instructions": "the cat"}


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def write_picture(path, seed=0):
    path.write_bytes(encoded(picture(64, 64, seed)))
    return path


def write_clip(path):
    path.write_bytes(clip(moving(30)))  # three seconds
    return path


def run_json(capsys, *arguments):
    assert main([*map(str, arguments), "--device", "cpu", "--dtype", "float32", "--json"]) == 0
    return json.loads(capsys.readouterr().out)
