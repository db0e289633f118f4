"""The checkpoints' resize, in plain PyTorch: antialiased bicubic that stays in uint8."""

from torch import Tensor
from torch.nn import functional as F


def resize(pixels: Tensor, height: int, width: int) -> Tensor:
    """uint8 [H, W, 3], or [H, W, 4] with an unused fourth byte, to [height, width, 3]."""
    # Only the CPU has this filter for uint8. Channels-last selects its SIMD kernel.
    batch = pixels.cpu()[None].permute(0, 3, 1, 2)
    resized = F.interpolate(batch, (height, width), mode="bicubic", antialias=True)
    return resized[0, :3].permute(1, 2, 0).contiguous().to(pixels.device)
