"""Compile every kernel of a published shape for a GPU that is not here: compile_for.py cuda|hip ARCH SHARED_BYTES

Prints one line of JSON per kernel. A script of its own, since Triton cannot both interpret and compile in a process.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from onepass.kernels.fused import FUSED, tiles
from onepass.kernels.fused.quantized import fp4_cores, fp8, nibbles, slabs
from onepass.kernels.fused.swiglu import gated_product
from onepass.kernels.layout import TABLE_WIDTH, Layout
from onepass.kernels.plain import DeltaWeights
from onepass.quantization.fp8 import Fp8Linear, quantize
from onepass.quantization.int4 import Int4Grid, Int4Linear
from onepass.quantization.nvfp4 import Nvfp4Grid, Nvfp4Linear


class AbsentDriver:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(kernel, grid):
    def launch(*arguments, **options):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
        waits = list(map(int, re.findall(r"wgmma.wait_group\S* (\d+)", compiled.asm.get("ptx", ""))))
        print(json.dumps({"name": compiled.name, "shared": compiled.metadata.shared, "left_running": waits}))

    return launch


def main(backend, arch, shared_bytes):
    target = GPUTarget("cuda", int(arch), 32) if backend == "cuda" else GPUTarget("hip", arch, 64)
    triton.runtime.driver.set_active(AbsentDriver(target))
    JITFunction.__getitem__ = compile_instead_of_launching
    tiles.is_roomy = lambda device: int(shared_bytes) >= 227 << 10
    tiles.multiprocessors = lambda device: 132
    fp8.has_cores = lambda device: backend == "cuda" and int(arch) >= 89

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    layout = Layout([], empty(2, TABLE_WIDTH, dtype=torch.int32), empty(2, dtype=torch.int32), 1, branching=True)
    q, k, angles = empty(640, 24, 256), empty(64, 4, 256), empty(64, 32, dtype=torch.float32)
    scales = empty(64, 1, dtype=torch.float32), empty(1, 2 * 17408, dtype=torch.float32)
    FUSED.look_up(empty(9, 5120), empty(64, dtype=torch.int32), empty(64, 5120))
    FUSED.add_norm(empty(64, 5120), empty(64, 5120), empty(5120), None, 1e-6)
    FUSED.swiglu(empty(64, 8), torch.nn.Linear(8, 2 * 17408, dtype=torch.bfloat16))
    if tiles.is_roomy(None):
        gated_product(empty(64, 5120), empty(2 * 17408, 5120), 1.0)
        gated_product(empty(64, 5120), empty(2 * 17408, 5120), 0.5)
        gated_product(*(empty(rows, 5120, dtype=torch.float8_e4m3fn) for rows in (64, 2 * 17408)), 1.0, scales)
    FUSED.resize(empty(9, 9, 4, dtype=torch.uint8), 32, 32)
    FUSED.rotate(q, angles, angles, empty(256), 1e-6)
    for at_readouts in (False, True):
        FUSED.attend(q, k, k, q, layout, at_readouts)
    for size in (64, 72):
        FUSED.attend(*empty(64, 3, 16, size).unbind(1), None, layout)
    weights = DeltaWeights(empty(4, 1, 10240).permute(2, 1, 0), empty(48), empty(48), empty(128), 16, 128, 1e-6)
    FUSED.delta_rule(empty(64, 16480), weights, layout, empty(1, 3, 10240), None)

    weight, x = torch.ones(128, 5120), empty(128, 5120)
    emulated = Nvfp4Linear([Nvfp4Grid.spanning(weight, weight).round(weight)])
    for linear in (Int4Linear([Int4Grid(32).round(weight)]), Int4Linear([Int4Grid(128).round(weight)]), emulated):
        slabs.arrange(linear)
        FUSED.project(x, linear)
        nibbles.as_dense(x, linear)
    if fp8.has_cores(None):
        FUSED.add_norm(x, x, empty(5120), None, 1e-6, Fp8Linear([quantize(weight)]))
        for factors in ((None, None), scales):
            fp8.round_rows(empty(64, 2 * 17408), gated=True, factors=factors)
        FUSED.project(x, Fp8Linear([quantize(weight)]))
        fp4_cores.pack_tokens(x, emulated.input_scale)


if __name__ == "__main__":
    main(*sys.argv[1:])
