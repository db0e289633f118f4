"""Triton's interpreter holds BF16 and FP8 as bare integers, and computes on them as such. This gives it PyTorch's."""

import numpy as np
import pytest
import torch

tl = pytest.importorskip("triton.language")
interpreter = pytest.importorskip("triton.runtime.interpreter")
NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def widen(handle):
    if handle.dtype not in NARROW:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype][0])
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def narrow(data, dtype):
    real, bits = NARROW[dtype]
    return interpreter.TensorHandle(torch.from_numpy(np.array(data, np.float32)).to(real).view(bits).numpy(), dtype)


def teach_narrow_floats(monkeypatch):
    builder = interpreter.InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def convert(self, source, target, _rounding=None):
        source = widen(source)
        return narrow(source.data, target.scalar) if target.scalar in NARROW else cast(self, source, target)

    def compute(self, left, right, operation):
        result = binary(self, widen(left), widen(right), operation)
        return narrow(result.data, left.dtype) if left.dtype in NARROW and result.data.dtype != bool else result

    monkeypatch.setattr(builder, "cast_impl", convert)
    monkeypatch.setattr(builder, "create_fp_to_fp", convert)
    monkeypatch.setattr(builder, "binary_op", compute)
    monkeypatch.setattr(builder, "create_dot", lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest))
