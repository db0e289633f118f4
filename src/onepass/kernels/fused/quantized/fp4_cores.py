"""NVFP4 on Blackwell's FP4 tensor cores: one kernel rounds and packs the tokens, and PyTorch multiplies.

The cores take block scales in tiles of 128 rows by 4 blocks, each laid out as [row % 32, row // 32, block].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from onepass.kernels.fused.quantized.numbers import nvfp4_levels
from onepass.kernels.fused.tiles import nvidia_capability
from onepass.quantization.config import NVFP4_BLOCK
from onepass.quantization.nvfp4 import Nvfp4Linear

BLOCK, TILE_ROWS, TILE_BLOCKS = map(tl.constexpr, (NVFP4_BLOCK, 128, 4))
PROGRAM_BLOCKS = tl.constexpr(128)


def is_present(device: torch.device) -> bool:
    return nvidia_capability(device) >= (10, 0)


def adopt(linear: Nvfp4Linear) -> None:
    """Give the layer its scales as the cores read them, which sends its products there."""
    if linear.in_features % (BLOCK.value * TILE_BLOCKS.value) == linear.out_features % 16 == 0:
        scales = F.pad(linear.scales, (0, 0, 0, -linear.out_features % TILE_ROWS.value))
        tiled = scales.view(-1, 4, 32, scales.shape[1] // TILE_BLOCKS.value, TILE_BLOCKS.value).transpose(1, 3)
        linear.core_scales = tiled.flatten()
        linear.core_factors = [scale.reciprocal() for scale in (linear.input_scale, linear.weight_scale)]


def product(x: Tensor, linear: Nvfp4Linear) -> Tensor:
    assert linear.core_scales is not None
    packed, scales = pack_tokens(x, linear.input_scale)
    input_factor, weight_factor = linear.core_factors
    recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    swizzle = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    return F.scaled_mm(
        packed.view(torch.float4_e2m1fn_x2), linear.packed.view(torch.float4_e2m1fn_x2).T,
        [scales, input_factor], recipe, [linear.core_scales.view(scales.dtype), weight_factor], recipe,
        swizzle, swizzle, output_dtype=x.dtype,
    )  # fmt: skip


def pack_tokens(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Nibbles [tokens, width / 2], and their tiled E4M3 scales, with zeros for the rows that fill the last tile."""
    length, blocks = len(x), x.shape[1] // NVFP4_BLOCK
    room = length + -length % TILE_ROWS.value
    packed = x.new_empty(length, x.shape[1] // 2, dtype=torch.uint8)
    scales = x.new_empty(room * blocks, dtype=torch.float8_e4m3fn)
    _pack_tokens[(room, triton.cdiv(blocks, PROGRAM_BLOCKS.value))](
        x.contiguous(), global_scale, packed, scales, length, blocks
    )
    return packed, scales


@triton.jit(do_not_specialize=["length"])
def _pack_tokens(
    x: tl.tensor, global_scale: tl.tensor, packed: tl.tensor, scales: tl.tensor, length: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * PROGRAM_BLOCKS + tl.arange(0, PROGRAM_BLOCKS)[:, None]
    real, place = blocks < tl.where(row < length, BLOCKS, 0), row * BLOCKS + blocks
    values = tl.load(x + place * BLOCK + tl.arange(0, BLOCK)[None, :], mask=real, other=0.0)
    levels, block_scales = nvfp4_levels(values, tl.load(global_scale))

    size = tl.abs(levels)  # 0, 0.5, 1, 1.5, 2, 3, 4 or 6
    nibbles = tl.minimum(tl.minimum(2 * size, size + 2), size / 2 + 4).to(tl.int32) + tl.where(levels < 0, 8, 0)
    even, odd = nibbles.reshape(PROGRAM_BLOCKS, BLOCK // 2, 2).split()
    tl.store(packed + place * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], even | odd << 4, mask=real)

    block_scales += tl.sum(levels * 0, axis=1, keep_dims=True)  # a nibble cannot be NaN, so its scale is
    tile = row // TILE_ROWS * (BLOCKS // TILE_BLOCKS) + blocks // TILE_BLOCKS
    cells = (tile * TILE_ROWS + row % 32 * 4 + row % TILE_ROWS // 32) * TILE_BLOCKS + blocks % TILE_BLOCKS
    tl.store(scales + cells, block_scales.to(tl.float8e4nv), mask=blocks < BLOCKS)
