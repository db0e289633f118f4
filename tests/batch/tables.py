"""Tables for the tests, and the command as a process of its own."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from server.running import ENVIRONMENT

NOUL = {"angry": {"type": "noul", "instructions": "Angry?"}}


def write_csv(path, rows, **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows(rows)


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_lines(path, rows):
    Path(path).write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


def write_tickets(count):
    """`tickets.csv`, and one short question for it in `questions.json`. Returns the ids."""
    ids = [f"{number:05}" for number in range(count)]
    write_csv("tickets.csv", [("id", "text"), *((id, f"Order {id} is late") for id in ids)])
    Path("questions.json").write_text(json.dumps(NOUL))
    return ids


def start_batch(model, out, *flags, **options):
    command = [sys.executable, "-m", "onepass", "batch", model, "tickets.csv", "--questions", "questions.json"]
    command += ["--out", out, "--device", "cpu", "--dtype", "float32", *flags]
    return subprocess.Popen(list(map(str, command)), **{"env": ENVIRONMENT} | options)


def saved_rows(out):
    progress = Path(f"{out}.partial/progress.json")
    return json.loads(progress.read_bytes())["rows"] if progress.exists() else 0
