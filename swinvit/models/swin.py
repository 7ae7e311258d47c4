"""The Swin Transformer (Liu et al., 2021). Feature maps are [B, H, W, C] throughout."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.kernels.windows import Windows, from_windows, logit_bias, relative_bias, to_windows
from swinvit.models.attention import Attention
from swinvit.models.encoder import Encoder, EncoderConfig
from swinvit.models.layers import Block, Head, LayerNorm, PatchEmbedding, Paths, Region, init_dense_layers


@dataclass(frozen=True, kw_only=True)
class SwinConfig(EncoderConfig):
    patch: int
    dim: int
    depth: list[int]
    heads: list[int]
    window: int
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    qk_scale: float | None = None
    norm_eps: float = 1e-5
    weight_init: str = "normal"

    def side(self, stage: int, image_size: int) -> int:
        """Tokens along one side of a stage's map."""
        return -(-image_size // (self.patch << stage))

    def tiles(self, image_size: int) -> bool:
        """Whether no stage has to pad its map to whole windows."""
        sides = (self.side(stage, image_size) for stage in range(len(self.depth)))
        return all(side <= self.window or side % self.window == 0 for side in sides)

    def stage_window(self, stage: int) -> int:
        return min(self.window, self.side(stage, self.image_size))


class WindowAttention(Attention):
    """Attention within windows, shifted by half a window or not, with a learned bias for each relative position."""

    def __init__(self, dim: int, heads: int, window: int, shifted: bool, **options: Any) -> None:
        super().__init__(dim, heads, **options)
        self.window, self.shifted = window, shifted
        self.relative_position_bias_table = nn.Parameter(torch.randn((2 * window - 1) ** 2, heads) * 0.02)

    def forward(self, x: Tensor, with_bias: bool = True) -> Tensor:  # type: ignore[override]
        windows = Windows.over(x.shape[1], x.shape[2], self.window, self.shifted)
        table = self.relative_position_bias_table
        if self.kernel is not None:
            out = self._by_kernel(x, relative_bias(table, windows).float(), windows.window, windows.shift)
            return self._project(out, with_bias)
        out = super().forward(to_windows(x, windows), mask=logit_bias(table, windows), with_bias=with_bias)
        return from_windows(out, windows)


class PatchMerging(Region):
    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(4 * dim, eps)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] % 2 or x.shape[2] % 2:
            x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        x = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # [B, H/2, 2, W/2, 2, C]
        x = x.permute(0, 1, 3, 4, 2, 5).flatten(3)  # [B, H/2, W/2, 4C], each 2x2 patch by columns
        return self.reduction(self.norm(x)).to(x.dtype)


class Stage(nn.Module):
    def __init__(self, config: SwinConfig, stage: int) -> None:
        super().__init__()
        dim = config.dim << stage
        self.downsample = PatchMerging(dim // 2, config.norm_eps) if stage else nn.Identity()
        self.blocks = nn.ModuleList()
        for index in range(config.depth[stage]):
            attention = WindowAttention(
                dim,
                config.heads[stage],
                config.stage_window(stage),
                shifted=index % 2 == 1,
                qkv_bias=config.qkv_bias,
                qk_scale=config.qk_scale,
                attention_dropout=config.attention_dropout,
                dropout=config.dropout,
            )
            self.blocks.append(Block(dim, attention, config.mlp_ratio, config.dropout, config.norm_eps))

    def forward(self, x: Tensor, paths: list[Paths]) -> Tensor:
        x = self.downsample(x)
        for block, own in zip(self.blocks, paths):
            x = block(x, own)
        return x


class Swin(Encoder):
    config: SwinConfig
    head_name = "head.fc"

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.config, self.branches = config, 2 * sum(config.depth)
        self.feature_dim = config.dim << (len(config.depth) - 1)
        self.patch_embed = PatchEmbedding(config.patch, config.dim, LayerNorm(config.dim, config.norm_eps))
        self.pos_drop = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Stage(config, stage) for stage in range(len(config.depth)))
        self.norm = LayerNorm(self.feature_dim, config.norm_eps)
        head = Head(self.feature_dim, config.num_classes) if config.num_classes else nn.Identity()
        self.head = nn.ModuleDict({"fc": head})
        init_dense_layers(self, config.weight_init)

    def tokens(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        x = self.pos_drop(self.patch_embed(images, self.residual_dtype or self.norm.weight.dtype))
        paths = self.paths(images, draws)
        for stage, depth in zip(self.layers, self.config.depth):
            x, paths = stage(x, paths[:depth]), paths[depth:]
        return self.norm(x).flatten(1, 2)
