"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import math
import re
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.models.attention import Attention
from swinvit.models.config import EncoderConfig
from swinvit.models.cost import BlockShape
from swinvit.models.encoder import NO_DROPS, Adaptation, Drops, Encoder, State
from swinvit.models.insides import AttentionPlaces, Insides
from swinvit.models.layers import INIT_STD, Block, Head, LayerNorm, Mlp, PatchEmbedding, init_dense_layers, sinusoids

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"dim": 192, "depth": 12, "heads": 3},
    "small": {"dim": 384, "depth": 12, "heads": 6},
    "base": {"dim": 768, "depth": 12, "heads": 12},
    "large": {"dim": 1024, "depth": 24, "heads": 16},
    "huge": {"dim": 1280, "depth": 32, "heads": 16},
    "giant": {"dim": 1408, "depth": 40, "heads": 16, "mlp_ratio": 48 / 11},
    "gigantic": {"dim": 1664, "depth": 48, "heads": 16, "mlp_ratio": 64 / 13},
}
NAME = re.compile(rf"vit_(?P<size>{'|'.join(SIZES)})_patch(?P<patch>[1-9]\d*)_(?P<image_size>[1-9]\d*)")
FEATURE_MAPS = 4  # as many as a feature pyramid has levels


@dataclass(frozen=True, kw_only=True)
class ViTConfig(EncoderConfig):
    family = "vit"

    patch: int
    dim: int
    depth: int
    heads: int
    mlp_ratio: float = 4.0
    pool: str = "token"
    positions: str = "learned"
    pre_logits: bool = False
    layer_scale: float | None = None
    qkv_bias: bool = True
    qk_scale: float | None = None
    norm_eps: float = 1e-6
    weight_init: str = "normal"

    @classmethod
    def named(cls, name: str) -> Self | None:
        parts = NAME.fullmatch(name)
        if not parts:
            return None
        return cls(patch=int(parts["patch"]), image_size=int(parts["image_size"]), **SIZES[parts["size"]])

    @classmethod
    def usual_names(cls) -> list[str]:
        smaller = [f"vit_{size}_patch{patch}_224" for size in ("tiny", "small", "base", "large") for patch in (16, 32)]
        return [*smaller, *(f"vit_{size}_patch14_224" for size in ("huge", "giant", "gigantic"))]

    def check(self) -> None:
        if not isinstance(self.depth, int) or not isinstance(self.heads, int):
            raise UserError("model.depth and model.heads are single numbers for a ViT.")
        if self.dim % self.heads or self.dim % 4:
            raise UserError(f"model.dim={self.dim} must be a multiple of 4 and of model.heads={self.heads}.")

    def side(self, image_size: int) -> int:
        """Patches along one side of an image."""
        return math.ceil(image_size / self.patch)

    @property
    def grid(self) -> int:
        return self.side(self.image_size)


def resize_grid(table: Tensor, height: int, width: int) -> Tensor:
    """Resamples [H, W, dim] bicubically, as timm does when it loads weights at another size.

    It is done as a weighted sum, since the gradient of `interpolate` is not deterministic on a GPU.
    """
    if table.shape[:2] == (height, width):
        return table
    for size in (height, width):
        identity = torch.eye(len(table), device=table.device).expand(1, 1, -1, -1)
        weights = F.interpolate(identity, (size, len(table)), mode="bicubic", antialias=True)[0, 0]  # [size, old size]
        table = (weights[:, :, None, None] * table).sum(1).transpose(0, 1)  # the other axis comes first for its turn
    return table


class AttentionPool(nn.Module):
    """One learned query reads all tokens (Zhai et al., 2022)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.latent = nn.Parameter(torch.randn(1, 1, config.dim) * config.dim**-0.5)
        self.attn = Attention(config.dim, config.heads, cross=True)
        self.norm = LayerNorm(config.dim, config.norm_eps)
        self.mlp = Mlp(config.dim, config.mlp_ratio)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.attn(self.latent.expand(len(tokens), -1, -1), tokens)[:, 0]  # [B, dim]
        return x + self.mlp(self.norm(x))


def _block(config: ViTConfig) -> Block:
    attention = Attention(
        config.dim,
        config.heads,
        qkv_bias=config.qkv_bias,
        qk_scale=config.qk_scale,
        attention_dropout=config.attention_dropout,
        dropout=config.dropout,
    )
    return Block(config.dim, attention, config.mlp_ratio, config.dropout, config.norm_eps, config.layer_scale)


class ViT(Encoder):
    config: ViTConfig

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        dim, grid = config.dim, config.grid
        self.config = config
        self.feature_dim = dim
        self.branches = 2 * config.depth
        self.prefix = 1 if config.pool == "token" else 0  # tokens that come before the patches

        self.patch_embed = PatchEmbedding(config.patch, dim)
        if self.prefix:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(torch.randn(1, self.prefix + grid * grid, dim) * INIT_STD)
        elif config.positions == "learned_2d":
            self.pos_rows = nn.Parameter(torch.randn(grid, dim // 2) * INIT_STD)
            self.pos_columns = nn.Parameter(torch.randn(grid, dim // 2) * INIT_STD)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_block(config) for _ in range(config.depth))
        self.norm = LayerNorm(dim, config.norm_eps)
        if config.pool == "attention":
            self.attn_pool = AttentionPool(config)
        hidden: OrderedDict[str, nn.Module] = OrderedDict(fc=nn.Linear(dim, dim), act=nn.Tanh())
        self.pre_logits = nn.Sequential(hidden) if config.pre_logits else nn.Identity()
        self.head = Head(dim, config.num_classes) if config.num_classes else nn.Identity()
        init_dense_layers(self, config.weight_init)

    def position_table(self, height: int, width: int) -> Tensor:
        """The embedding of each patch's place, [height, width, dim]."""
        config, grid, device = self.config, self.config.grid, self.norm.weight.device
        if config.positions == "none":
            return torch.zeros(height, width, config.dim, device=device)
        if config.positions == "learned":
            return resize_grid(self.pos_embed[0, self.prefix :].unflatten(0, (grid, grid)), height, width)
        rows: Tensor
        columns: Tensor
        if config.positions == "learned_2d":
            rows, columns = self.pos_rows, self.pos_columns
        else:
            rows = columns = sinusoids(torch.arange(grid, device=device), config.dim // 2)
        table = torch.cat([columns[None].expand(grid, -1, -1), rows[:, None].expand(-1, grid, -1)], dim=-1)
        return resize_grid(table, height, width)

    def _embed(self, images: Tensor, drops: Drops) -> Tensor:
        x = self.patch_embed(images, self.residual_dtype or self.norm.weight.dtype)  # [B, H, W, dim]
        x = x + self.position_table(*x.shape[1:3]).to(x.dtype)
        x = x.flatten(1, 2)  # [B, patches, dim]
        if drops.patches is not None:
            x = x.gather(1, drops.patches[..., None].expand(-1, -1, x.shape[-1]))
        if self.prefix:
            token = self.cls_token + self.pos_embed[:, :1] if self.config.positions == "learned" else self.cls_token
            x = torch.cat([token.to(x.dtype).expand(len(x), -1, -1), x], dim=1)
        return self.pos_drop(x)

    def _encode(self, images: Tensor, drops: Drops, first_only: bool) -> Tensor:
        x = self._embed(images, drops)
        for block, paths in zip(self.blocks, self.drop_paths(images, drops)):
            is_shortened = first_only and block is self.blocks[-1]
            x = block(x, paths, first_only=True) if is_shortened else block(x, paths)
        return self.norm(x)

    def tokens(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self._encode(images, drops, first_only=False)

    def features(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        # Where only the class token is read, only it goes through the last block. A user's block may not know how.
        first_only = bool(self.prefix) and self.made_by is None
        x = self._encode(images, drops, first_only)
        if self.config.pool == "attention":
            return self.pre_logits(self.attn_pool(x))
        return self.pre_logits(x[:, 0] if self.prefix else x.mean(1))

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The outputs of four evenly spaced blocks, before any norm."""
        height, width = map(self.config.side, images.shape[-2:])
        depths = {math.ceil(len(self.blocks) * level / FEATURE_MAPS) for level in range(1, FEATURE_MAPS + 1)}
        x, maps = self._embed(images, NO_DROPS), []
        for depth, (block, paths) in enumerate(zip(self.blocks, self.drop_paths(images, NO_DROPS)), 1):
            x = block(x, paths)
            if depth in depths:
                maps.append(x[:, self.prefix :].mT.unflatten(2, (height, width)))  # [B, dim, H, W]
        return maps

    @property
    def has_learned_pooling(self) -> bool:
        return self.config.pre_logits or self.config.pool == "attention"

    def all_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def insides(self, image_size: int) -> Insides:
        config, side = self.config, self.config.side(image_size)
        tokens = torch.arange(-self.prefix, side * side).clamp(min=-1)[None]
        places = AttentionPlaces(tokens, side, config.patch, config.heads)
        positions = None if config.positions == "none" else self.position_table(config.grid, config.grid)
        return Insides(self.patch_embed.proj.weight, [places] * len(self.blocks), is_global=True, positions=positions)

    def patches_to_keep(self, image_size: int, patch_drop: float = 0.0) -> int:
        return max(1, round(self.config.side(image_size) ** 2 * (1 - patch_drop)))

    def block_shapes(self, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
        config, tokens = self.config, self.prefix + self.patches_to_keep(image_size, patch_drop)

        def shape(is_last: bool) -> BlockShape:
            one_token = is_last and bool(self.prefix)
            return BlockShape((tokens,), config.dim, config.heads, config.mlp_ratio, tokens, passes_one_token=one_token)

        return [shape(block is self.blocks[-1]) for block in self.blocks]

    def size_fault(self, image_size: int) -> str | None:
        patch = self.config.patch
        return f"{image_size} px is not a multiple of the {patch} px patch" if image_size % patch else None

    def state_with_learned_positions(self) -> State:
        """Of a ViT that computes the same, and has its position embedding as one learned table."""
        state = dict(self.state_dict())
        if self.config.positions == "learned":
            return state
        grid = self.config.grid
        table = self.position_table(grid, grid).detach().flatten(0, 1)
        others = {name: tensor for name, tensor in state.items() if not name.startswith("pos_")}
        return others | {"pos_embed": F.pad(table, (0, 0, self.prefix, 0))[None]}

    def adaptation(self, keeps_head: bool) -> Adaptation:
        state, settings = dict(self.state_dict()), dict[str, Any]()
        if self.config.positions == "sinusoidal":  # another grid would give the same places other sinusoids
            state = self.state_with_learned_positions()
            settings["positions"] = "learned"
        if self.config.pre_logits and not keeps_head:  # the paper replaces that layer with the head
            state = {name: tensor for name, tensor in state.items() if not name.startswith("pre_logits.")}
            settings["pre_logits"] = False
        return Adaptation(state, settings)

    def resized(self, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        if name == "pos_embed":
            grid = math.isqrt(shape[1] - self.prefix)
            patches = self.position_table(grid, grid).flatten(0, 1)[None]
            return torch.cat([tensor[:, : self.prefix], patches], dim=1)
        if name in ("pos_rows", "pos_columns"):
            columns, rows = self.position_table(shape[0], shape[0]).chunk(2, dim=-1)
            return rows[:, 0] if name == "pos_rows" else columns[0]
        return super().resized(name, tensor, shape)
