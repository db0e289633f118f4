"""`onepass`, with an engine that misbehaves while a file of the fault's name is in the folder given first."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from onepass.cli import main
from onepass.engine.runner import Engine

FOLDER = Path(sys.argv[1])
FITTING_TOKENS = 500
launch = Engine.launch


def sabotaged_launch(engine, parts, *arguments):
    while (FOLDER / "stall").exists():
        (FOLDER / "stalling").touch()
        time.sleep(0.01)
    (FOLDER / "stalling").unlink(missing_ok=True)
    if (FOLDER / "device").exists():
        raise torch.AcceleratorError("an illegal memory access")
    if (FOLDER / "bug").exists():
        raise KeyError((FOLDER / "bug").read_text())
    if (FOLDER / "memory").exists() and any(part.shared.unread > FITTING_TOKENS for part in parts):
        raise torch.OutOfMemoryError
    launched = launch(engine, parts, *arguments)
    if (FOLDER / "nan").exists():
        return SimpleNamespace(wait=lambda: {branch: rows * torch.nan for branch, rows in launched.wait().items()})
    return launched


Engine.launch = sabotaged_launch
sys.exit(main(sys.argv[2:]))
