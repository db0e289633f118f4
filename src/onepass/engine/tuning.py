"""Turning the tuned path on, once it has been checked against the plain one on this device and these weights."""

import warnings
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onepass.engine.graphs import Graphs
from onepass.engine.openmp import disband_team
from onepass.engine.pinning import pinned_copy
from onepass.engine.runner import Engine
from onepass.engine.work import Part, Shared
from onepass.kernels import PLAIN, Kernels, onednn
from onepass.kernels.operand import Rounded
from onepass.model.packed import PrefixMemory
from onepass.prompt.tokens import Segment, Span
from onepass.quantization.nvfp4 import Nvfp4Linear

# Relative RMS gaps. BF16 rounding alone gives a kernel under 0.01; a graph runs the same kernels on more padding.
KERNEL_TOLERANCE = 0.04
FP8_ROUNDING = 1 / 16  # the most that a kernel adds by rounding its output for the next layer
GRAPH_TOLERANCE = 0.1
GRAPHS = "graphs"
SHORT, LONG = 37, 1031  # tokens; kernels take other tiles on large passes


class TunedPathWarning(RuntimeWarning):
    """The GPU is running a fallback, which is right but several times slower."""


class Mismatch(Exception):
    pass


def tune_for_cpu(engine: Engine) -> None:
    """These are PyTorch's own operations, so they are not checked at every load."""
    if onednn.is_available(engine.device, engine.dtype):
        engine.kernels = onednn.choose_kernels()
        for part in filter(None, (engine.network.language_model, engine.network.visual)):
            onednn.prepack(part)
    disband_team()  # the one that loaded the weights


def can_tune(engine: Engine) -> bool:
    return engine.on_gpu and engine.network.dtype == torch.bfloat16


def tune(engine: Engine, pass_tokens: int) -> dict[str, float]:
    """Switch to fused kernels and graphs, and return their gaps from the plain path. On any fault, warn and stay."""
    try:
        from onepass.kernels.fused import FUSED
        from onepass.kernels.fused.quantized import slabs

        _pin_table(engine)
        if not (gaps := _compare_on_fp4_cores(engine, FUSED)):
            slabs.arrange(engine.network)
            gaps = compare_kernels(engine, FUSED)
        engine.kernels = FUSED
        eager, example = _exercise(engine, SHORT)
        with torch.inference_mode(), engine.on_device():
            engine.graphs = Graphs(engine.network, FUSED, pass_tokens, example)
        gaps[GRAPHS] = _largest_gap(engine, eager)
        if not (gaps[GRAPHS] <= GRAPH_TOLERANCE or _is_magnified_rounding(engine, eager, gaps[GRAPHS])):
            raise Mismatch(f"a CUDA graph's output is {gaps[GRAPHS]:.1%} from that of the same kernels without it")
        return gaps
    except Exception as error:  # no Triton, no C compiler for its launcher, a card that it cannot compile for, ...
        engine.kernels, engine.graphs = PLAIN, None
        _warn(f"using its plain path on {engine.device}", "the tuned path", error)
        return {}


def _pin_table(engine: Engine) -> None:
    """A quantized model's embeddings are on the host, where the GPU can read only pinned memory."""
    table = engine.network.language_model.embed_tokens
    if table.weight.device != engine.device:
        table.weight = nn.Parameter(pinned_copy(table.weight, engine.device), requires_grad=False)


def _compare_on_fp4_cores(engine: Engine, candidate: Kernels) -> dict[str, float]:
    """Send NVFP4's products to FP4 tensor cores, if there are any and they pass. Otherwise it stays emulated."""
    from onepass.kernels.fused.quantized import fp4_cores

    linears = [module for module in engine.network.modules() if isinstance(module, Nvfp4Linear)]
    if not (linears and fp4_cores.is_present(engine.device)):
        return {}
    try:
        for linear in linears:
            fp4_cores.adopt(linear)
        return compare_kernels(engine, candidate)
    except Exception as error:
        for linear in linears:
            linear.core_scales = None
        _warn(f"emulating NVFP4 on {engine.device}", "the FP4 tensor cores' path", error)
        return {}


def _warn(fallback: str, failed: str, error: Exception) -> None:
    cause = f"{failed} failed its check: {type(error).__name__}: {error}"
    warnings.warn(f"onepass is {fallback}, which is right but slower, because {cause}", TunedPathWarning, stacklevel=3)


def compare_kernels(engine: Engine, candidate: Kernels) -> dict[str, float]:
    """The largest gap of each operation from its plain version. This also compiles every variant that serving uses.

    Both get the same inputs at every call, so rounding does not build up with depth and a fault is pinned on a kernel.
    """
    gaps: dict[str, float] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, Rounded):
            return value
        return value.restored(engine.dtype) if value.exact is None else value.exact

    def both(name: str) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            expected, actual = getattr(PLAIN, name)(*map(plain, arguments)), getattr(candidate, name)(*arguments)
            pairs = [(actual, expected)] if isinstance(expected, Tensor) else zip(actual, expected, strict=True)
            for result, gap in ((result, _gap(plain(result), exact)) for result, exact in pairs if exact.numel()):
                if not gap <= KERNEL_TOLERANCE + (FP8_ROUNDING if isinstance(result, Rounded) else 0):
                    raise Mismatch(f"the {name} kernel is {gap:.1%} from its plain version")
                gaps[name] = max(gap, gaps.get(name, 0.0))
            return actual

        return run

    previous, engine.kernels = engine.kernels, Kernels(**{field.name: both(field.name) for field in fields(Kernels)})
    try:
        for length in (SHORT, LONG):
            _exercise(engine, length)
    finally:
        engine.kernels = previous
    return gaps


def _exercise(engine: Engine, length: int) -> tuple[list[Tensor], PrefixMemory | None]:
    """The outputs of each kind of work, on random inputs whose sizes fill no tile exactly; and a kept prefix."""
    config, random = engine.network.config, np.random.default_rng(0)

    def segment(length: int, position: int = 0, readouts: tuple[int, ...] = (-1,)) -> Segment:
        return Segment([Span(random.integers(config.text.vocab_size, size=length, dtype=np.int32))], position, readouts)

    if config.decision.reads_once:  # read and dropped, read and kept, then recalled
        shared, branches = Shared(segment(67, readouts=())), [segment(length, 67), segment(19, 67, (-4, -1))]
        parts = [Part(shared, branches, more) for more in (False, True, False)]
    else:
        parts = [Part(Shared(None), [segment(length), segment(85)])]
    outputs = [torch.from_numpy(np.concatenate(list(engine.launch([part]).wait().values()))) for part in parts]
    if config.vision and length == SHORT:
        with torch.inference_mode(), engine.on_device():
            frames = torch.from_numpy(random.integers(256, size=(4, 96, 224, 3), dtype=np.uint8)).to(engine.device)
            outputs.append(torch.cat(engine.see([engine.kernels.resize(frames[0], 64, 96)[None], frames])).cpu())
    return outputs, parts[0].shared.memory


def _is_magnified_rounding(engine: Engine, eager: list[Tensor], gap: float) -> bool:
    """Quantized activations magnify any change of rounding, such as padding brings. The plain path shows by how much.

    That can allow for nearly any gap, so the graphs must also repeat what their kernels give with the same padding.
    """
    engine.replays = False
    padded = _exercise(engine, SHORT)[0]
    engine.replays = True
    return _largest_gap(engine, padded) <= KERNEL_TOLERANCE and gap <= 2 * _largest_gap(Engine(engine.network), eager)


def _largest_gap(engine: Engine, expected: list[Tensor]) -> float:
    return float(np.max(list(map(_gap, _exercise(engine, SHORT)[0], expected))))


def _gap(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
