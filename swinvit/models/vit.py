"""The Vision Transformer (Dosovitskiy et al., 2021)."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.models.attention import Attention
from swinvit.models.encoder import Encoder, EncoderConfig
from swinvit.models.layers import Block, Head, LayerNorm, Mlp, PatchEmbedding, init_dense_layers, sinusoids


@dataclass(frozen=True, kw_only=True)
class ViTConfig(EncoderConfig):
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

    @property
    def grid(self) -> int:
        return -(-self.image_size // self.patch)

    def kept_patches(self, image_size: int, patch_drop: float = 0.0) -> int:
        return max(1, round((-(-image_size // self.patch)) ** 2 * (1 - patch_drop)))


def resize_grid(table: Tensor, height: int, width: int) -> Tensor:
    """Resamples [H, W, dim] bicubically, as timm does when it loads weights at another size.

    As a weighted sum, since the gradient of `interpolate` is not deterministic on a GPU.
    """
    for size in (height, width) if table.shape[:2] != (height, width) else ():
        identity = torch.eye(len(table), device=table.device).expand(1, 1, -1, -1)
        weights = F.interpolate(identity, (size, len(table)), mode="bicubic", antialias=True)[0, 0]
        table = (weights[:, :, None, None] * table).sum(1).transpose(0, 1)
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
        x = self.attn(self.latent.expand(len(tokens), -1, -1), tokens)[:, 0]
        return x + self.mlp(self.norm(x))


class ViT(Encoder):
    config: ViTConfig

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.config, self.feature_dim, self.branches = config, config.dim, 2 * config.depth
        dim, grid = config.dim, config.grid
        self.prefix = int(config.pool == "token")
        self.patch_embed = PatchEmbedding(config.patch, dim)
        if self.prefix:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(torch.randn(1, self.prefix + grid * grid, dim) * 0.02)
        elif config.positions == "learned_2d":
            self.pos_rows = nn.Parameter(torch.randn(grid, dim // 2) * 0.02)
            self.pos_columns = nn.Parameter(torch.randn(grid, dim // 2) * 0.02)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(self._block() for _ in range(config.depth))
        self.norm = LayerNorm(dim, config.norm_eps)
        if config.pool == "attention":
            self.attn_pool = AttentionPool(config)
        hidden: OrderedDict[str, nn.Module] = OrderedDict(fc=nn.Linear(dim, dim), act=nn.Tanh())
        self.pre_logits = nn.Sequential(hidden) if config.pre_logits else nn.Identity()
        self.head = Head(dim, config.num_classes) if config.num_classes else nn.Identity()
        init_dense_layers(self, config.weight_init)

    def _block(self) -> Block:
        config = self.config
        attention = Attention(
            config.dim,
            config.heads,
            qkv_bias=config.qkv_bias,
            qk_scale=config.qk_scale,
            attention_dropout=config.attention_dropout,
            dropout=config.dropout,
        )
        return Block(config.dim, attention, config.mlp_ratio, config.dropout, config.norm_eps, config.layer_scale)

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

    def _encode(self, images: Tensor, draws: np.ndarray | None, patches: Tensor | None, first_only: bool) -> Tensor:
        x = self.patch_embed(images, self.residual_dtype or self.norm.weight.dtype)
        x = (x + self.position_table(*x.shape[1:3]).to(x.dtype)).flatten(1, 2)
        if patches is not None:
            x = x.gather(1, patches[..., None].expand(-1, -1, x.shape[-1]))
        if self.prefix:
            token = self.cls_token + self.pos_embed[:, :1] if self.config.positions == "learned" else self.cls_token
            x = torch.cat([token.to(x.dtype).expand(len(x), -1, -1), x], dim=1)
        x = self.pos_drop(x)
        for block, paths in zip(self.blocks, self.paths(images, draws)):
            x = block(x, paths, first_only=first_only and block is self.blocks[-1])
        return self.norm(x)

    def tokens(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        return self._encode(images, draws, patches, first_only=False)

    def features(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        # Where only the class token is read, only it goes through the last block.
        x = self._encode(images, draws, patches, first_only=bool(self.prefix))
        return self.pre_logits(self.attn_pool(x) if self.config.pool == "attention" else x.mean(1))
