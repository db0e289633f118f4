"""GPU memory in BF16, FP8 and INT4, from loading to answering 2,048 tokens: python -m benchmarks.memory d3-nano

It is the most that PyTorch has reserved, with default options, so it counts graphs and gaps but not the CUDA context.
Gaps depend on how weights are loaded, so each figure is from a checkpoint on disk and a process of its own.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import onepass
from benchmarks import measure, shapes
from onepass.bench.machine import peak_memory


def serve(folder: Path, device: torch.device, quantize: str | None) -> str:
    with onepass.load(folder, device, quantize=quantize) as model:
        model.system_one(**measure.text_requests(model, 1, 2048, 1)[0])
        held = sum(tensor.nbytes for tensor in model.engine.network.state_dict().values() if tensor.device == device)
        return f"{model}  weights there {held / 1e9:.2f} GB  peak {peak_memory(device)[0] / 1e9:.2f} GB"


def main() -> None:
    arguments = shapes.make_parser(__doc__).parse_args()
    print(measure.machine(arguments.device))
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as scratch:
            source, package = Path(scratch, shape), Path(scratch, f"{shape}-int4")
            source.mkdir()
            shapes.write(source, shape, arguments)
            quantize = "quantize", source, "--scheme", "int4", "--round-only", "--device", str(arguments.device)
            subprocess.run([sys.executable, "-m", "onepass", *quantize, "--out", package], check=True)
            ways = {"bf16": (source, None), "fp8": (source, "fp8"), "int4": (package, None)}
            for scheme, (folder, rounding) in ways.items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    print(f"{scheme:5}", process.submit(serve, folder, arguments.device, rounding).result(), flush=True)


if __name__ == "__main__":
    main()
