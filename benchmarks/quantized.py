"""Each scheme beside BF16, on random weights: python -m benchmarks.quantized d3-edge

weights   all of them, the tower and the embeddings included
distance  the logits' relative RMS gap from BF16's. Weights are rounded to the nearest, and random ones overstate it
times     `system_one`, from Python objects to the response, caches off: one request of 1 or 64 questions
"""

import argparse
import random
import traceback

import numpy as np
import torch
from torch import Tensor

from benchmarks import measure, shapes
from onepass import Model
from onepass.model.network import weight_bytes

TOKENS = 128


def logits(model: Model) -> Tensor:
    random.seed(0)
    plan = model.plan(measure.text_requests(model, 4, TOKENS, 1)[0])
    rows = model.submit(plan).result()
    return torch.from_numpy(np.concatenate([rows[branch] for branch in plan.trees[0].branches]))


def time_ms(model: Model, rows: int) -> float:
    repeats = 30 if model.device.type == "cuda" and rows == 1 else 7
    requests = measure.text_requests(model, rows, TOKENS, repeats)
    return measure.median_ms(lambda request: model.system_one(**request), requests)


def run(shape: str, scheme: str, arguments: argparse.Namespace) -> tuple[str, Tensor, list[float]]:
    with shapes.finish(shape, *shapes.parts(shape, arguments), None if scheme == "bf16" else scheme) as model:
        about = f"{'tuned' if model.tuned else 'plain'} path  weights {weight_bytes(model.engine.network) / 1e9:.2f} GB"
        about += "".join(f"  graph gap {gap:.3f}" for name, gap in model.self_check.items() if name == "graphs")
        return about, logits(model), [time_ms(model, rows) for rows in arguments.rows]


def compare(shape: str, arguments: argparse.Namespace) -> None:
    usual = ["int8"] if arguments.device.type == "cpu" else ["fp8", "int4", "nvfp4"]
    schemes = ["bf16", *(arguments.schemes or usual)]
    for scheme in schemes:
        try:
            about, answers, times = run(shape, scheme, arguments)
        except Exception:
            if scheme == schemes[0]:
                raise
            print(f"{shape} {scheme} failed:\n{traceback.format_exc()}", flush=True)
        else:
            if scheme == schemes[0]:
                reference, reference_times = answers, times
            figures = [f"distance {(answers - reference).norm() / reference.norm():.3f}"]
            for rows, ms, reference_ms in zip(arguments.rows, times, reference_times, strict=True):
                figures.append(f"{rows} x {TOKENS}: {ms:.2f} ms ({reference_ms / ms:.2f}x as fast)")
            print(f"{shape} {scheme:5}", about, *figures, sep="  ", flush=True)
        measure.release_memory()


@torch.inference_mode()
def main() -> None:
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--schemes", nargs="+", choices=shapes.SCHEMES, help="default: by the device")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64], help="prompts per call")
    arguments = parser.parse_args()
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        compare(shape, arguments)


if __name__ == "__main__":
    main()
