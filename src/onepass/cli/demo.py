"""Show a request and its answers, offline, on a generated checkpoint with random weights."""

import argparse
import tempfile
from pathlib import Path

import onepass
from onepass.cli.table import format_response

STATE = "I was charged twice for March. Please fix it today!"
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Who takes this ticket?",
        "criteria": {"billing": "Invoices and refunds", "tech": "Faults", "other": None},
    },
    "angry": {"type": "noul", "instructions": "Is the writer angry?"},
    "urgency": {"type": "score", "instructions": "How soon?", "criteria": ["Next week", "Today", "Now"]},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    from onepass.checkpoint.synthetic import READ_ONCE, write_random_checkpoint

    print("This model has RANDOM WEIGHTS: the answers show the format and mean nothing.\n")
    print(f"State: {STATE}\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_random_checkpoint(Path(scratch, "random-weights"), **READ_ONCE)
        with onepass.load(folder, device="cpu") as model:
            print(format_response(model.system_one(state=STATE, questions=QUESTIONS)))
    print("\nFor real answers:\n  onepass serve vllm-sr/d3-edge")
    return 0
