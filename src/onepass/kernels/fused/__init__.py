"""The operations as Triton kernels, in portable Triton only: no inline assembly and no vendor extension.

Sizes that a checkpoint fixes are compile-time constants. Whatever a request decides is a run-time value that is
never specialised on, so no length or batch size compiles anything. Rows outside every segment are left unwritten.
"""

from onepass.kernels import Kernels
from onepass.kernels.fused.attention import attend
from onepass.kernels.fused.delta import delta_rule
from onepass.kernels.fused.rowwise import add_norm, rotate
from onepass.kernels.fused.swiglu import swiglu

FUSED = Kernels(add_norm, swiglu, rotate, attend, delta_rule)
