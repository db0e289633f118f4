"""The options of every command that loads a model."""

import argparse
from typing import TYPE_CHECKING, Any

import onepass

if TYPE_CHECKING:
    from onepass.api import Model


def add_model_arguments(parser: argparse.ArgumentParser, quantize: bool = True) -> None:
    """`quantize` is false for a command that needs the weights as they are stored."""
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub name such as vllm-sr/d3-edge, a folder, or `sample`, a toy"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the Hub")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:1, mps, ...")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"])
    if quantize:
        parser.add_argument(
            "--quantize", choices=["fp8", "int8"], help="round the weights while loading: fp8 on a GPU, int8 on a CPU"
        )


def load_model(arguments: argparse.Namespace, **options: Any) -> "Model":
    return onepass.load(
        arguments.model, arguments.device, arguments.dtype, arguments.revision, arguments.quantize, **options
    )
