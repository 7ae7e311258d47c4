"""The Vision Transformer (Dosovitskiy et al., 2021), with the parts that later ones have added."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.models.attention import Attention
from swinvit.models.cost import BlockShape
from swinvit.models.encoder import NO_DROPS, Adaptation, Drops, Encoded, Encoder, Patching, State
from swinvit.models.insides import AttentionPlaces, Insides
from swinvit.models.layers import INIT_STD, NORMS, Block, Head, Mlp, PatchEmbedding, init_dense_layers, last_of
from swinvit.models.positions import crossed, resize_grid, rotary_angles, rotation_by, sinusoids
from swinvit.models.vit_config import ViTConfig

FEATURE_MAPS = 4  # as many as a feature pyramid has levels
FIXED_TABLES = ("sinusoidal", "sincos2d")


class AttentionPool(nn.Module):
    """One learned query reads all tokens (Zhai et al., 2022)."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.latent = nn.Parameter(torch.randn(1, 1, config.dim) * config.dim**-0.5)
        self.attn = Attention(config.dim, config.heads, cross=True)
        self.norm = NORMS[config.norm](config.dim, config.norm_eps)
        self.mlp = Mlp(config.dim, config.mlp_ratio)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.attn(self.latent.expand(tokens.shape[0], -1, -1), tokens)[:, 0]  # [B, dim]
        return x + self.mlp(self.norm(x))


def _block(config: ViTConfig) -> Block:
    norm = NORMS[config.norm]
    attention = Attention(
        config.dim,
        config.heads,
        qkv_bias=config.qkv_bias,
        qk_scale=config.qk_scale,
        attention_dropout=config.attention_dropout,
        dropout=config.dropout,
        qk_norm=(lambda dim: norm(dim, config.norm_eps)) if config.qk_norm else None,
        rotary=config.is_rotary,
    )
    sizes = config.mlp_ratio, config.dropout, config.norm_eps, config.layer_scale
    return Block(config.dim, attention, *sizes, norm=config.norm, gated_mlp=config.gated_mlp)


class ViT(Encoder):
    config: ViTConfig

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        dim, grid = config.dim, config.grid
        self.config = config
        self.feature_dim = 2 * dim if config.pool == "token_and_mean" else dim
        self.branches = 2 * config.depth
        self.prefix = config.prefix

        self.patch_embed = PatchEmbedding(config.patch, dim)
        if config.has_class_token:
            self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))
        if config.registers:
            self.reg_token = nn.Parameter(torch.randn(1, config.registers, dim) * INIT_STD)
        position_std = dim**-0.5 if config.weight_init == "big_vision" else INIT_STD
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(torch.randn(1, config.class_rows + grid * grid, dim) * position_std)
        elif config.positions == "learned_2d":
            self.pos_rows = nn.Parameter(torch.randn(grid, dim // 2) * position_std)
            self.pos_columns = nn.Parameter(torch.randn(grid, dim // 2) * position_std)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(_block(config) for _ in range(config.depth))
        self.norm = NORMS[config.norm](dim, config.norm_eps)
        if config.pool == "attention":
            self.attn_pool = AttentionPool(config)
        hidden: OrderedDict[str, nn.Module] = OrderedDict(fc=nn.Linear(self.feature_dim, self.feature_dim))
        hidden["act"] = nn.Tanh()
        self.pre_logits = nn.Sequential(hidden) if config.pre_logits else nn.Identity()
        self.head = Head(self.feature_dim, config.num_classes) if config.num_classes else nn.Identity()
        init_dense_layers(self, config.weight_init)

    @property
    def token_dim(self) -> int:
        return self.config.dim

    @property
    def patching(self) -> Patching:
        return Patching(self.config.patch, self.config.dim, self.config.patch)

    def position_table(self, height: int, width: int) -> Tensor:
        """What is added to each patch for its place, [height, width, dim]."""
        config, grid, device = self.config, self.config.grid, self.norm.weight.device
        if config.positions == "learned":
            table = self.pos_embed[0, config.class_rows :].unflatten(0, (grid, grid))
        elif config.positions == "learned_2d":
            table = crossed(self.pos_rows, self.pos_columns)
        elif config.positions in FIXED_TABLES:
            waves = sinusoids(torch.arange(grid, device=device), config.dim // 2, config.positions == "sincos2d")
            table = crossed(waves, waves)
        else:
            return torch.zeros(height, width, config.dim, device=device)
        return resize_grid(table, height, width, config.antialias)

    def _prefix_tokens(self) -> list[Tensor]:
        config, tokens = self.config, list[Tensor]()
        if config.class_rows and config.positions == "learned":
            tokens.append(self.cls_token + self.pos_embed[:, :1])
        elif config.has_class_token:
            tokens.append(self.cls_token)
        if config.registers:
            tokens.append(self.reg_token)
        return tokens

    def _embed(self, images: Tensor, drops: Drops) -> Tensor:
        x = self.patch_embed(images, self.residual_dtype or self.norm.weight.dtype)  # [B, H, W, dim]
        if drops.hidden:
            x = drops.hidden.apply(x)
        if not self.config.is_rotary:
            x = x + self.position_table(*x.shape[1:3]).to(x.dtype)
        x = x.flatten(1, 2)  # [B, patches, dim]
        if drops.patches is not None:
            x = x.gather(1, drops.patches[..., None].expand(-1, -1, x.shape[-1]))
        if self.prefix:
            count = x.shape[0]  # `len` would fix the batch size of an exported graph
            x = torch.cat([*(token.to(x.dtype).expand(count, -1, -1) for token in self._prefix_tokens()), x], dim=1)
        return self.pos_drop(x)

    def _rotation(self, images: Tensor, drops: Drops) -> Tensor:
        config = self.config
        height, width = map(config.side, images.shape[-2:])
        angles = rotary_angles(height, width, config.dim // config.heads, images.device)
        if drops.patches is not None:
            angles = F.embedding(drops.patches, angles)[:, None]  # [B, 1, kept, head_dim / 2]
        return rotation_by(F.pad(angles, (0, 0, self.prefix, 0)))  # the tokens before the patches are not turned

    def _outputs(self, images: Tensor, drops: Drops, first_only: bool = False) -> Iterator[Tensor]:
        """Of each block."""
        x = self._embed(images, drops)
        options: dict[str, Any] = {"rotation": self._rotation(images, drops)} if self.config.is_rotary else {}
        has_own_rotations = self.config.is_rotary and drops.patches is not None
        for block, paths in zip(self.blocks, self.drop_paths(images, drops, may_skip=not has_own_rotations)):
            is_shortened = first_only and block is self.blocks[-1]
            x = block(x, paths, first_only=True, **options) if is_shortened else block(x, paths, **options)
            yield x

    def tokens(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self.norm(last_of(self._outputs(images, drops)))

    def _pooled(self, tokens: Tensor) -> Tensor:
        pool, patches = self.config.pool, tokens[:, self.prefix :]
        if pool == "token":
            return tokens[:, 0]
        if pool == "mean":
            return patches.mean(1)
        if pool == "attention":
            return self.attn_pool(patches)
        return torch.cat([tokens[:, 0], patches.mean(1)], dim=1)

    def _features_from(self, x: Tensor) -> Tensor:
        x = self.norm(self._pooled(x)) if self.config.norm_after_pool else self._pooled(self.norm(x))
        return self.pre_logits(x)

    def features(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        # Where only the class token is read, only it goes through the last block. A user's block may not know how.
        first_only = self.config.pool == "token" and self.made_by is None
        return self._features_from(last_of(self._outputs(images, drops, first_only)))

    def encode(self, images: Tensor, drops: Drops = NO_DROPS) -> Encoded:
        x = last_of(self._outputs(images, drops))
        return Encoded(self._features_from(x), self.norm(x[:, self.prefix :]))

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """The outputs of four evenly spaced blocks, before any norm."""
        height, width = map(self.config.side, images.shape[-2:])
        depths = {math.ceil(len(self.blocks) * level / FEATURE_MAPS) for level in range(1, FEATURE_MAPS + 1)}
        chosen = (x for depth, x in enumerate(self._outputs(images, NO_DROPS), 1) if depth in depths)
        return [x[:, self.prefix :].mT.unflatten(2, (height, width)) for x in chosen]  # [B, dim, H, W]

    @property
    def has_learned_pooling(self) -> bool:
        return self.config.pre_logits or self.config.pool == "attention"

    def all_blocks(self) -> list[nn.Module]:
        return list(self.blocks)

    def insides(self, image_size: int) -> Insides:
        config, side = self.config, self.config.side(image_size)
        tokens = torch.arange(-self.prefix, side * side).clamp(min=-1)[None]
        attention = [AttentionPlaces(tokens, side, config.patch, config.heads)] * len(self.blocks)
        positions = None if config.positions in ("none", "rotary") else self.position_table(config.grid, config.grid)
        filters, reads_first = self.patch_embed.proj.weight, config.pool == "token"
        return Insides(filters, attention, is_global=True, reads_first_token=reads_first, positions=positions)

    def patches_to_keep(self, image_size: int, patch_drop: float = 0.0) -> int:
        return max(1, round(self.config.side(image_size) ** 2 * (1 - patch_drop)))

    def block_shapes(self, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
        config, tokens = self.config, self.prefix + self.patches_to_keep(image_size, patch_drop)
        return [
            BlockShape(
                (tokens,),
                config.dim,
                config.heads,
                config.mlp_ratio,
                tokens,
                is_gated=config.gated_mlp,
                changes_qk=config.qk_norm or config.is_rotary,
                keeps_branches=config.layer_scale is not None,
                passes_one_token=block is self.blocks[-1] and config.pool == "token",
            )
            for block in self.blocks
        ]

    def size_fault(self, image_size: int) -> str | None:
        patch = self.config.patch
        return f"{image_size} px is not a multiple of the {patch} px patch" if image_size % patch else None

    def state_with_learned_positions(self, grid: int) -> State:
        """Of a ViT that computes the same on that many patches a side, with one learned table of positions."""
        table = self.position_table(grid, grid).detach().flatten(0, 1)[None]
        of_class = table.new_zeros(1, self.config.class_rows, self.config.dim)
        if self.config.positions == "learned":
            of_class = self.pos_embed.detach()[:, : self.config.class_rows]
        others = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith("pos_")}
        return others | {"pos_embed": torch.cat([of_class, table], dim=1)}

    def adaptation(self, keeps_head: bool) -> Adaptation:
        state, settings = dict(self.state_dict()), dict[str, Any]()
        if self.config.positions in FIXED_TABLES:  # another grid would give the same places other sinusoids
            state = self.state_with_learned_positions(self.config.grid)
            settings["positions"] = "learned"
        if self.config.pre_logits and not keeps_head:  # the paper replaces that layer with the head
            state = {name: tensor for name, tensor in state.items() if not name.startswith("pre_logits.")}
            settings["pre_logits"] = False
        return Adaptation(state, settings)

    def resized(self, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        if name == "pos_embed":
            return self.state_with_learned_positions(math.isqrt(shape[1] - self.config.class_rows))[name]
        if name in ("pos_rows", "pos_columns"):
            columns, rows = self.position_table(shape[0], shape[0]).chunk(2, dim=-1)
            return rows[:, 0] if name == "pos_rows" else columns[0]
        return super().resized(name, tensor, shape)
