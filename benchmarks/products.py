"""One layer's products in each precision on a GPU, to choose tilings by: python -m benchmarks.products d3

Times are microseconds, inside a CUDA graph. Each product runs on several copies of its weight, which outgrow the cache.
FP8's times include a rounding pass, which serving fuses into the norm and SwiGLU.
"""

import argparse
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import starmap

import torch
from torch import Tensor, nn
from triton.errors import TritonError

from benchmarks import measure
from benchmarks.shapes import SHAPES, round_weight
from onepass.kernels.fused import FUSED
from onepass.kernels.fused.quantized import nibbles, slabs
from onepass.quantization.linear import join
from onepass.quantization.projections import LINEARS

COLD_VALUES = 1 << 28
TILINGS = [
    nibbles.ROOMY_TILING,
    *starmap(nibbles.Tiling, [(128, 4, 3, 2), (128, 4, 5, 2), (128, 8, 4, 2), (64, 4, 3, 3)]),
]


def projections(shape: str) -> dict[str, tuple[int, int]]:
    hidden, mlp, _, _, _, value_heads = SHAPES[shape][:6]
    width = 128 * value_heads
    return {
        "in": (4096 + 2 * width, hidden),
        "out": (hidden, width),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
    }


def through_scratch(x: Tensor, linear: slabs.FourBits) -> Tensor:
    x, weight, _ = nibbles.as_dense(x, linear)
    return x @ weight.T


def in_registers(tiling: nibbles.Tiling, x: Tensor, linear: slabs.FourBits) -> Tensor:
    return nibbles.product(x, linear, x.new_empty(len(x), linear.out_features), tiling)


def microseconds(way: Callable[..., Tensor], copies: list[nn.Module], tokens: int) -> float:
    x = torch.randn(tokens, copies[0].in_features, device="cuda", dtype=torch.bfloat16)
    copies = copies * max(1, 2048 // tokens // len(copies))  # enough to outweigh the graph's launch
    return measure.graphed_ms(lambda: [way(x, linear) for linear in copies], 7) * 1000 / len(copies)


def compare(shape: str, scheme: str, lengths: list[int]) -> None:
    layers = {}
    for name, size in projections(shape).items():
        weight = torch.randn(size, device="cuda", dtype=torch.bfloat16) * 0.02
        linear = join([weight], nn.Linear) if scheme == "bf16" else LINEARS[scheme]([round_weight(weight, scheme)])
        slabs.arrange(linear)
        layers[name] = [deepcopy(linear) for _ in range(min(32, 1 + COLD_VALUES // weight.numel()))]
    for tokens in lengths:
        ways = {"project": FUSED.project}
        if scheme in ("int4", "nvfp4") and tokens <= 2 * nibbles.FEW_TOKENS:
            ways |= {"scratch": through_scratch} | {str(tuple(each)): partial(in_registers, each) for each in TILINGS}
        for label, way in ways.items():
            try:
                times = {name: microseconds(way, copies, tokens) for name, copies in layers.items()}
            except TritonError as error:
                print(f"{shape} {scheme} {label}: {error}")
                continue
            figures = "  ".join(f"{name} {time:7.1f}" for name, time in (times | {"all": sum(times.values())}).items())
            print(f"{shape} {scheme:5} {tokens:5} tokens  {label:20} {figures}", flush=True)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--schemes", nargs="+", default=["bf16", "fp8", "int4", "nvfp4"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 256, 384, 8192])
    arguments = parser.parse_args()
    print(measure.machine(torch.device("cuda")))
    for scheme in arguments.schemes:
        compare(arguments.shape, scheme, arguments.tokens)


if __name__ == "__main__":
    main()
