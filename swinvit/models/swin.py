"""The Swin Transformer (Liu et al., 2021). Feature maps are [B, H, W, C] throughout."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.kernels.windows import Windows, from_windows, logit_bias, lookup, relative_bias, to_windows
from swinvit.models.attention import Projections
from swinvit.models.config import EncoderConfig
from swinvit.models.cost import BlockShape
from swinvit.models.encoder import NO_DROPS, Drops, Encoder, Patching
from swinvit.models.insides import AttentionPlaces, Insides
from swinvit.models.layers import (
    INIT_STD,
    Block,
    DropPaths,
    Head,
    LayerNorm,
    PatchEmbedding,
    Region,
    init_dense_layers,
    last_of,
)

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"dim": 96, "depth": [2, 2, 6, 2], "heads": [3, 6, 12, 24]},
    "small": {"dim": 96, "depth": [2, 2, 18, 2], "heads": [3, 6, 12, 24]},
    "base": {"dim": 128, "depth": [2, 2, 18, 2], "heads": [4, 8, 16, 32]},
    "large": {"dim": 192, "depth": [2, 2, 18, 2], "heads": [6, 12, 24, 48]},
}
NAME = re.compile(rf"swin_({'|'.join(SIZES)})_patch([1-9]\d*)_window([1-9]\d*)_([1-9]\d*)")


@dataclass(frozen=True, kw_only=True)
class SwinConfig(EncoderConfig):
    family = "swin"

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

    @classmethod
    def named(cls, name: str) -> Self | None:
        parts = NAME.fullmatch(name)
        if not parts:
            return None
        patch, window, image_size = map(int, parts.groups()[1:])
        return cls(patch=patch, window=window, image_size=image_size, **SIZES[parts[1]])

    @classmethod
    def usual_names(cls) -> list[str]:
        return [f"swin_{size}_patch4_window7_224" for size in SIZES]

    def similar_names(self) -> list[str]:
        return [f"swin_{size}_patch{self.patch}_window{self.window}_{self.image_size}" for size in SIZES]

    def check(self) -> None:
        if isinstance(self.depth, int) or isinstance(self.heads, int) or len(self.depth) != len(self.heads):
            raise UserError("model.depth and model.heads are lists of equal length for a Swin, one number a stage.")
        if any(self.width(stage) % heads for stage, heads in enumerate(self.heads)):
            raise UserError(f"model.heads={self.heads} must divide the stages' widths, which start at {self.dim}.")

    def settings_for_size(self, image_size: int) -> dict[str, Any]:
        """The window grows with the image where that comes out whole: 7 at 224 px is 12 at 384."""
        window, rest = divmod(self.window * image_size, self.image_size)
        return {"window": window} if image_size > self.image_size and not rest else {}

    def published_drop_path(self) -> float:
        return 0.1 if sum(self.depth) <= sum(SIZES["tiny"]["depth"]) else 0.2

    def width(self, stage: int) -> int:
        return self.dim * 2**stage

    def pixels(self, stage: int) -> int:
        """Along the side of one token."""
        return self.patch * 2**stage

    def side(self, stage: int, image_size: int) -> int:
        """Tokens along one side of a stage's map."""
        return math.ceil(image_size / self.pixels(stage))

    def tiles(self, image_size: int) -> bool:
        """Whether no stage has to pad its map to whole windows."""
        sides = (self.side(stage, image_size) for stage in range(len(self.depth)))
        return all(side <= self.window or side % self.window == 0 for side in sides)

    def stage_window(self, stage: int) -> int:
        return min(self.window, self.side(stage, self.image_size))


class Windowed(Projections):
    """Attention within windows, shifted by half a window or not, with a bias for each relative position."""

    def __init__(self, dim: int, heads: int, window: int, shifted: bool, **options: Any) -> None:
        super().__init__(dim, heads, **options)
        self.window = window
        self.shifted = shifted

    def bias_table(self) -> Tensor:
        """[offsets, heads], for offsets from 1 - window to window - 1 along both axes."""
        raise NotImplementedError

    def windows_over(self, height: int, width: int) -> Windows:
        return Windows.over(height, width, self.window, self.shifted)

    def suits_kernel(self, windows: Windows) -> bool:
        return True

    def forward(self, x: Tensor, with_bias: bool = True) -> Tensor:
        """Without `with_bias`, the caller adds the output projection's bias."""
        windows = self.windows_over(x.shape[1], x.shape[2])
        table = self.bias_table()
        if self.kernel is not None and self.suits_kernel(windows):
            out = self.by_kernel(x, relative_bias(table, windows).float(), windows.window, windows.shift)
            return self.project(out, with_bias)
        x = to_windows(x, windows)  # [B, windows, N, dim]
        q, k, v = self.split_heads(self.project_qkv(x))
        out = self.attend(q, k, v, logit_bias(table, windows), like=x)
        return from_windows(self.project(out, with_bias), windows)


class WindowAttention(Windowed):
    def __init__(self, dim: int, heads: int, window: int, shifted: bool, **options: Any) -> None:
        super().__init__(dim, heads, window, shifted, **options)
        self.relative_position_bias_table = nn.Parameter(torch.randn((2 * window - 1) ** 2, heads) * INIT_STD)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table


def join_neighbours(x: Tensor) -> Tensor:
    """[B, H, W, C] -> [B, H/2, W/2, 4C], each 2x2 patch by columns."""
    if x.shape[1] % 2 or x.shape[2] % 2:
        x = F.pad(x, (0, 0, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
    x = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))  # [B, H/2, 2, W/2, 2, C]
    return x.permute(0, 1, 3, 4, 2, 5).flatten(3)


class PatchMerging(Region):
    """Joins each 2x2 tokens into one that is twice as wide."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(4 * dim, eps)
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.reduction(self.norm(join_neighbours(x))).to(x.dtype)


class Stage(nn.Module):
    def __init__(self, downsample: nn.Module, blocks: list[Block]) -> None:
        super().__init__()
        self.downsample = downsample
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, paths: list[DropPaths]) -> Tensor:
        x = self.downsample(x)
        for block, own in zip(self.blocks, paths):
            x = block(x, own)
        return x


class Swin(Encoder):
    config: SwinConfig
    head_name = "head.fc"

    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.config = config
        self.branches = 2 * sum(config.depth)
        self.feature_dim = config.width(len(config.depth) - 1)
        self.patch_embed = PatchEmbedding(config.patch, config.dim, LayerNorm(config.dim, config.norm_eps))
        self.pos_drop = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(self._new_stage(stage) for stage in range(len(config.depth)))
        self.norm = LayerNorm(self.feature_dim, config.norm_eps)
        head = Head(self.feature_dim, config.num_classes) if config.num_classes else nn.Identity()
        self.head = nn.ModuleDict({"fc": head})
        init_dense_layers(self, config.weight_init)

    def new_merging(self, dim: int) -> nn.Module:
        return PatchMerging(dim, self.config.norm_eps)

    def new_block(self, stage: int, shifted: bool) -> Block:
        config, dim = self.config, self.config.width(stage)
        attention = WindowAttention(
            dim,
            config.heads[stage],
            config.stage_window(stage),
            shifted,
            qkv_bias=config.qkv_bias,
            qk_scale=config.qk_scale,
            attention_dropout=config.attention_dropout,
            dropout=config.dropout,
        )
        return Block(dim, attention, config.mlp_ratio, config.dropout, config.norm_eps)

    def _new_stage(self, stage: int) -> Stage:
        downsample = self.new_merging(self.config.width(stage - 1)) if stage else nn.Identity()
        blocks = [self.new_block(stage, shifted=index % 2 == 1) for index in range(self.config.depth[stage])]
        return Stage(downsample, blocks)

    def _maps(self, images: Tensor, drops: Drops) -> Iterator[Tensor]:
        """The output of each stage."""
        x = self.patch_embed(images, self.residual_dtype or self.norm.weight.dtype)
        x = self.pos_drop(drops.hidden.apply(x) if drops.hidden else x)
        paths = iter(self.drop_paths(images, drops))
        for stage, depth in zip(self.layers, self.config.depth):
            x = stage(x, list(islice(paths, depth)))
            yield x

    def tokens(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self.norm(last_of(self._maps(images, drops))).flatten(1, 2)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The output of each stage, before any norm."""
        return [x.permute(0, 3, 1, 2) for x in self._maps(images, NO_DROPS)]

    @property
    def patching(self) -> Patching:
        config = self.config
        return Patching(config.patch, config.dim, config.pixels(len(config.depth) - 1))

    def all_blocks(self) -> list[nn.Module]:
        return [block for stage in self.layers for block in stage.get_submodule("blocks").children()]

    def insides(self, image_size: int) -> Insides:
        attention, tables, shifted = [], [], []
        for number, stage in enumerate(self.layers):
            side = self.config.side(number, image_size)
            layers = [part for part in stage.modules() if isinstance(part, Windowed)]
            for layer in layers:
                windows = layer.windows_over(side, side)
                tokens = lookup(windows, torch.device("cpu")).gather.view(-1, math.prod(windows.window))
                tokens = tokens.masked_fill(tokens >= side * side, -1)  # padding
                attention.append(AttentionPlaces(tokens, side, self.config.pixels(number), layer.heads))
                if any(windows.shift):
                    shifted.append(windows)
            table = torch.stack([layer.bias_table().T for layer in layers])  # [blocks, heads, offsets]
            tables.append(table.unflatten(2, (math.isqrt(table.shape[2]), -1)))
        return Insides(self.patch_embed.proj.weight, attention, bias_tables=tables, shifted=next(iter(shifted), None))

    def block_shapes(self, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
        config, shapes = self.config, []
        for stage, (depth, heads) in enumerate(zip(config.depth, config.heads)):
            side = config.side(stage, image_size)
            context = min(side, config.window) ** 2
            shape = BlockShape((side, side), config.width(stage), heads, config.mlp_ratio, context, has_windows=True)
            shapes.append(replace(shape, follows_merging=stage > 0))
            shapes += [shape] * (depth - 1)
        return shapes

    def size_fault(self, image_size: int) -> str | None:
        config = self.config
        if image_size % config.patch:
            return f"{image_size} px is not a multiple of the {config.patch} px patch"
        if config.tiles(image_size):
            return None
        good = list(filter(config.tiles, range(config.patch, config.image_size + 1, config.patch)))
        return f"windows of {config.window} do not tile {image_size} px. Use one of {good}"

    def resized(self, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        """A table of position biases is resampled bicubically for another window, as Swin's authors do."""
        if not name.endswith("relative_position_bias_table"):
            return super().resized(name, tensor, shape)
        old, new = math.isqrt(len(tensor)), math.isqrt(shape[0])
        planes = F.interpolate(tensor.T.reshape(1, -1, old, old), (new, new), mode="bicubic")  # [1, heads, new, new]
        return planes[0].flatten(1).T.contiguous()
