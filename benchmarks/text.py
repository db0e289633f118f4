"""Text requests beside the eager, graphed and floor baselines: python -m benchmarks.text d3-edge d3-nano

ours     `system_one`, from Python objects to the response, caches off: one request of 1 or 64 questions
many     `system_one_many` over one-question requests, per 64 of them
eager    transformers' backbone on ready tokens
graphed  the same as a CUDA graph
floor    the merged matrix products alone, as a CUDA graph
"""

import argparse
import random
from itertools import repeat

import torch
from torch import nn

from benchmarks import measure, shapes, stock
from onepass import Model

TOKENS = 128


def products(model: Model, tokens: int) -> list[tuple[nn.Linear, torch.Tensor]]:
    linears = [module for module in model.engine.network.language_model.modules() if isinstance(module, nn.Linear)]
    widths = {linear.in_features for linear in linears}
    inputs = {width: torch.randn(tokens, width, device=model.device, dtype=model.dtype) for width in widths}
    return [(linear, inputs[linear.in_features]) for linear in linears]


def compare(model: Model, baseline: nn.Module, rows: int) -> str:
    on_gpu = model.device.type == "cuda"
    repeats = 3 if not on_gpu else 100 if rows == 1 else 12
    requests = measure.text_requests(model, rows, TOKENS, repeats)
    times = {"ours": measure.median_ms(lambda request: model.system_one(**request), requests)}
    if rows > 1:
        streams = [measure.text_requests(model, 1, TOKENS, rows * repeats) for _ in range(3)]
        times["many"] = measure.median_ms(lambda stream: list(model.system_one_many(stream)), streams, 1) / repeats

    [tree] = model.plan(requests[0]).trees
    ids = torch.stack([stock.prompt_ids(tree.prefix, branch) for branch in tree.branches]).to(model.device)
    assert ids.shape == (rows, TOKENS)
    operands = products(model, ids.numel())

    def forward(_: object = None) -> None:
        stock.hidden_states(baseline.language_model, ids)

    def multiply(_: object = None) -> None:
        for linear, x in operands:
            linear(x)

    times["eager"] = measure.median_ms(forward, range(min(repeats, 8)))
    if on_gpu:
        times["graphed"], times["floor"] = measure.graphed_ms(forward, repeats), measure.graphed_ms(multiply, repeats)
    else:
        times["floor"] = measure.median_ms(multiply, repeat(None, repeats))
    best = "graphed" if on_gpu else "eager"
    figures = "  ".join(f"{name} {ms:.2f}" for name, ms in times.items())
    return f"{model.name} {rows} x {TOKENS}, ms:  {figures}  | {times[best] / times['ours']:.2f}x as fast as {best}"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes.add_arguments(parser)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 64], help="prompts per call")
    arguments = parser.parse_args()
    random.seed(0)
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        with shapes.build(shape, arguments) as model:
            baseline = stock.stock_model(model.engine.network, shapes.model_config(shape))
            for rows in arguments.rows:
                print(compare(model, baseline, rows), flush=True)
        del model, baseline
        measure.release_memory()


if __name__ == "__main__":
    main()
