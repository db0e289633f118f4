"""Every operation in plain, differentiable PyTorch. Arithmetic is FP32; results take the input's type."""

from onepass.kernels.plain.attention import attend
from onepass.kernels.plain.delta import L2_EPS, DeltaWeights, delta_rule
from onepass.kernels.plain.rowwise import add_norm, look_up, project, rotate, swiglu

__all__ = ["L2_EPS", "DeltaWeights", "add_norm", "attend", "delta_rule", "look_up", "project", "rotate", "swiglu"]
