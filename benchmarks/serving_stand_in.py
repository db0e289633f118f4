"""The real server on a device that takes no time, for `benchmarks.serving --stand-in`: the host's work alone."""

import argparse
import tempfile
from pathlib import Path

import torch

import onepass
from onepass.checkpoint.synthetic import write_random_checkpoint
from onepass.engine.packing import Frame, Packing
from onepass.engine.runner import Launched
from onepass.loading import GPU_PASS_TOKENS
from onepass.server.process import serve
from onepass.server.settings import Settings


def load_stand_in() -> onepass.Model:
    with tempfile.TemporaryDirectory() as scratch:
        model = onepass.load(write_random_checkpoint(Path(scratch, "stand-in")), "cpu", pass_tokens=GPU_PASS_TOKENS)

    def launch(parts, meanwhile=None) -> Launched:
        packing = Packing(parts)
        frame = Frame(packing.need, model.config)
        packing.write(frame, torch.empty(frame.size, dtype=torch.int32).numpy())
        return Launched(packing.branches, torch.zeros(packing.need.readouts, 255), None)

    model.engine.launch = launch
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=Settings.port)
    serve(load_stand_in, Settings(port=parser.parse_args().port))
