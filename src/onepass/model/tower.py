"""The vision tower: uint8 frames in, one backbone embedding per 32 x 32 pixels out."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onepass.checkpoint.config import VisionConfig
from onepass.kernels import Kernels
from onepass.kernels.layout import Bounds, Layout
from onepass.model.layers import Norm, Rotary

PATCH = 16
MERGE = 2  # a token is a block of MERGE x MERGE patches
EPS = 1e-6


class Patches(NamedTuple):
    x: Tensor  # [patches, width]
    update: Tensor  # the position embeddings, which the first norm adds
    positions: Tensor  # [patches, 2]: row and column
    layout: Layout


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.heads = config.num_heads
        self.norm1, self.norm2 = Norm(width, EPS, bias=True), Norm(width, EPS, bias=True)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"linear_fc1": nn.Linear(width, inner), "linear_fc2": nn.Linear(inner, width)})

    def forward(
        self, x: Tensor, update: Tensor, angles: tuple[Tensor, Tensor], layout: Layout, kernels: Kernels
    ) -> tuple[Tensor, Tensor]:
        x, y = self.norm1(x, update, kernels)
        qkv = self.attn["qkv"](y).unflatten(1, (3 * self.heads, -1))
        q, k = kernels.rotate(qkv[:, : 2 * self.heads], *angles).chunk(2, dim=1)
        attended = kernels.attend(q, k, qkv[:, 2 * self.heads :], None, layout)
        x, y = self.norm2(x, self.attn["proj"](attended), kernels)
        return x, self.mlp["linear_fc2"](F.gelu(self.mlp["linear_fc1"](y), approximate="tanh"))


class Merger(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width = config.hidden_size * MERGE**2
        self.norm = Norm(config.hidden_size, EPS, bias=True)
        self.linear_fc1, self.linear_fc2 = nn.Linear(width, width), nn.Linear(width, config.out_hidden_size)

    def forward(self, x: Tensor, update: Tensor, kernels: Kernels) -> Tensor:
        blocks = self.norm(x, update, kernels)[1].view(-1, self.linear_fc1.in_features)
        return self.linear_fc2(F.gelu(self.linear_fc1(blocks)))


class PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = nn.Conv3d(3, width, (2, PATCH, PATCH))  # its stride is its size, so it runs as a product

    def forward(self, alike: Sequence[Tensor]) -> Tensor:
        """Media of one shape, uint8 [frames, H, W, 3], to [patches, width]. A lone frame stands for an equal pair."""
        count, height, width, _ = alike[0].shape
        block = MERGE * PATCH
        pairs = (torch.stack(tuple(alike)) if alike[1:] else alike[0][None]).expand(-1, max(count, 2), -1, -1, -1)
        pairs = pairs.view(-1, 2, height // block, MERGE, PATCH, width // block, MERGE, PATCH, 3)
        # Rows: pair, block row, block column, row and column in the block. Columns: channel, frame, y, x.
        patches = pairs.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * 2 * PATCH * PATCH)
        weight = self.proj.weight
        return F.linear(patches.to(weight.dtype).sub_(127.5).div_(127.5), weight.flatten(1), self.proj.bias)


class Tower(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.patch_embed = PatchEmbedding(config.hidden_size)
        self.pos_embed = nn.Embedding.from_pretrained(
            torch.empty(config.num_position_embeddings, config.hidden_size), False
        )
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.merger = Merger(config)
        quarter = config.hidden_size // config.num_heads // 4
        self.rotary = Rotary(
            config.rope_theta, [i / quarter for i in range(quarter)] * 2, [0] * quarter + [1] * quarter
        )

    def forward(self, media: Sequence[Tensor], kernels: Kernels) -> tuple[Tensor, ...]:
        """Each medium's frames [frames, H, W, 3] to its embeddings [tokens, out]."""
        return self.split(self.encode(self.embed(media), kernels), media)

    def embed(self, media: Sequence[Tensor]) -> Patches:
        """Each frame pair is a segment, so pairs do not see each other."""
        grids = [((len(frames) + 1) // 2, frames.shape[1] // PATCH, frames.shape[2] // PATCH) for frames in media]
        x = torch.cat([self.patch_embed(list(run)) for _, run in groupby(media, Tensor.size)])
        places = [self._place(sum(pairs for pairs, *_ in run), *size) for size, run in groupby(grids, itemgetter(1, 2))]
        update, positions = (torch.cat(parts) for parts in zip(*places, strict=True))

        lengths = [rows * columns for pairs, rows, columns in grids for _ in range(pairs)]
        segments = [Bounds(start, end) for start, end in pairwise(accumulate(lengths, initial=0))]
        table = torch.tensor(segments, dtype=torch.int32, pin_memory=x.is_cuda).to(x.device, non_blocking=x.is_cuda)
        return Patches(x, update, positions, Layout(segments, table, readouts=table[0, :0], roots=len(segments)))

    def encode(self, patches: Patches, kernels: Kernels) -> Tensor:
        x, update, positions, layout = patches
        angles = self.rotary(positions)
        for block in self.blocks:
            x, update = block(x, update, angles, layout, kernels)
        return self.merger(x, update, kernels)

    @staticmethod
    def split(embeddings: Tensor, media: Sequence[Tensor]) -> tuple[Tensor, ...]:
        shapes = (frames.shape for frames in media)
        return embeddings.split([(count + 1) // 2 * h * w // (MERGE * PATCH) ** 2 for count, h, w, _ in shapes])

    def _place(self, pairs: int, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Each patch's position embedding [patches, width], and its row and column [patches, 2]."""
        table = self.pos_embed.weight
        side = math.isqrt(len(table))
        square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)
        resized = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        indices = torch.meshgrid(*(torch.arange(n, device=table.device) for n in (rows, columns)), indexing="ij")

        def in_block_order(grid: Tensor) -> Tensor:
            blocks = grid.view(rows // MERGE, MERGE, columns // MERGE, MERGE, -1).transpose(1, 2)
            return blocks.expand(pairs, *blocks.shape).flatten(0, 4)

        return in_block_order(resized.to(table.dtype)), in_block_order(torch.stack(indices, dim=-1))
