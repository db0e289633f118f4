"""The operations as Triton kernels, in portable Triton only: no inline assembly and no vendor extension.

Sizes that a checkpoint fixes are compile-time constants. Whatever a request decides is a run-time value that is
never specialised on, so no length or batch size compiles anything. Rows outside every segment are left unwritten.
"""

from onepass.kernels import Kernels
from onepass.kernels.fused import attention, delta, linear, resize, rowwise, swiglu

FUSED = Kernels(
    rowwise.look_up, linear.project, rowwise.add_norm, swiglu.swiglu, rowwise.rotate, attention.attend,
    delta.delta_rule, resize.resize,
)  # fmt: skip
