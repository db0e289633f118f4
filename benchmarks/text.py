"""Text requests beside the eager, graphed and floor baselines: python -m benchmarks.text d3-edge d3-nano

ours       `system_one`, from Python objects to the response, caches off: one request with a question for each prompt
sustained  `system_one_many` over such requests
apart      `system_one_many` with each prompt in a request of its own
eager      transformers' backbone in BF16 on ready tokens
graphed    the same as a CUDA graph
floor      the merged BF16 matrix products alone, as a CUDA graph on a GPU
"""

import argparse
import random
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import measure, shapes, stock
from onepass import Model
from onepass.model.network import Network

GPU_SIZES, CPU_SIZES = ["1x128", "64x128"], ["1x128", "8x128", "1x768"]


class Size(NamedTuple):
    prompts: int
    tokens: int

    def repeats(self, device: torch.device) -> int:
        small = self.prompts * self.tokens <= 256
        return (100 if small else 12) if device.type == "cuda" else 17 if small else 7


def time_baselines(shape: str, network: Network, size: Size) -> dict[str, float]:
    baseline, repeats = stock.stock_model(network, shapes.model_config(shape)), size.repeats(network.device)
    ids = torch.randint(network.config.text.vocab_size, size, device=network.device)
    linears = [module for module in network.language_model.modules() if isinstance(module, nn.Linear)]
    widths = {linear.in_features for linear in linears}
    inputs = {width: torch.randn(ids.numel(), width, device=ids.device, dtype=network.dtype) for width in widths}

    def forward(_: object = None) -> None:
        stock.hidden_states(baseline.language_model, ids)

    def multiply(_: object = None) -> None:
        for linear in linears:
            linear(inputs[linear.in_features])

    times = {"eager": measure.median_ms(forward, range(min(repeats, 17)))}
    if network.device.type != "cuda":
        return times | {"floor": measure.median_ms(multiply, range(repeats))}
    return times | {"graphed": measure.graphed_ms(forward, repeats), "floor": measure.graphed_ms(multiply, repeats)}


def time_ours(model: Model, size: Size) -> dict[str, float]:
    repeats = size.repeats(model.device)
    requests = measure.text_requests(model, *size, repeats)
    [tree] = model.plan(requests[0]).trees  # the baselines were timed on this size
    assert [len(stock.prompt_ids(tree.prefix, branch)) for branch in tree.branches] == [size.tokens] * size.prompts
    times = {"ours": measure.median_ms(lambda request: model.system_one(**request), requests)}
    if size.prompts > 1 and model.device.type == "cuda":
        rounds = min(64, max(4, round(1000 / times["ours"])))
        for name, questions in (("sustained", size.prompts), ("apart", 1)):
            stream = measure.text_requests(model, questions, size.tokens, rounds * size.prompts // questions)
            times[name] = measure.median_ms(lambda stream: list(model.system_one_many(stream)), [stream], 0) / rounds
    return times


def compare(shape: str, sizes: list[Size], arguments: argparse.Namespace) -> None:
    """The baselines go first, since our model then repacks or quantizes the same weights."""
    network, planner = shapes.parts(shape, arguments)
    baselines = [time_baselines(shape, network, size) for size in sizes]
    with shapes.finish(shape, network, planner, arguments.quantize) as model:
        for size, theirs in zip(sizes, baselines, strict=True):
            best = "graphed" if "graphed" in theirs else "eager"
            ours = (f"{name} {ms:.2f} ({theirs[best] / ms:.2f}x {best})" for name, ms in time_ours(model, size).items())
            figures = *ours, *(f"{name} {ms:.2f}" for name, ms in theirs.items())
            print(f"{shape} {size.prompts} x {size.tokens}, ms:", *figures, sep="  ", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = shapes.make_parser(__doc__)
    parser.add_argument("--sizes", nargs="+", metavar="PROMPTSxTOKENS", help="default: by the device")
    parser.add_argument("--quantize", choices=shapes.SCHEMES, help="ours alone")
    arguments = parser.parse_args()
    sizes = arguments.sizes or (CPU_SIZES if arguments.device.type == "cpu" else GPU_SIZES)
    random.seed(0)
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        compare(shape, [Size(*map(int, size.split("x"))) for size in sizes], arguments)
        measure.release_memory()


if __name__ == "__main__":
    main()
