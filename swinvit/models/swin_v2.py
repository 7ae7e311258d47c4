"""Swin Transformer V2 (Liu et al., 2022): norms after the branches, cosine attention, and a bias for any window."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.kernels.windows import Windows
from swinvit.models.cost import BlockShape
from swinvit.models.encoder import Adaptation
from swinvit.models.layers import INIT_STD, Block, LayerNorm, PostNormBlock, Region, autocast_off
from swinvit.models.swin import SIZES, Swin, SwinConfig, Windowed, join_neighbours

_NUMBER = r"[1-9]\d*"
NAME = re.compile(
    rf"swinv2_(?P<size>{'|'.join(SIZES)})_window(?:(?P<old_window>{_NUMBER})to)?(?P<window>{_NUMBER})_"
    rf"(?(old_window)(?P<old_size>{_NUMBER})to)(?P<image_size>{_NUMBER})"
)
FIRST_LOGIT_SCALE, MAX_LOGIT_SCALE = 10, 100
BIAS_HIDDEN = 512
MAX_BIAS = 16
OFFSET_RANGE = 8  # what the longest offset in the pretraining window is scaled to


@dataclass(frozen=True, kw_only=True)
class SwinV2Config(SwinConfig):
    family = "swinv2"

    pretrained_windows: list[int] | None = None  # of each stage, if they were not the present ones

    @classmethod
    def named(cls, name: str) -> Self | None:
        parts = NAME.fullmatch(name)
        if not parts:
            return None
        config = cls(patch=4, window=int(parts["window"]), image_size=int(parts["image_size"]), **SIZES[parts["size"]])
        if not parts["old_window"]:
            return config
        earlier = replace(config, window=int(parts["old_window"]), image_size=int(parts["old_size"]))
        return replace(config, pretrained_windows=earlier.reference_windows)

    @classmethod
    def usual_names(cls) -> list[str]:
        return [f"swinv2_{size}_{sizes}" for size in SIZES for sizes in ("window8_256", "window12_192")]

    def similar_names(self) -> list[str]:
        return [f"swinv2_{size}_window{self.window}_{self.image_size}" for size in SIZES]

    def check(self) -> None:
        super().check()
        if self.qk_scale:
            raise UserError("Swin V2 learns the scale of its logits. Unset model.qk_scale.")
        if self.pretrained_windows and len(self.pretrained_windows) != len(self.depth):
            raise UserError("A name such as window12to16 is for four stages. Use one with a single window.")

    def pretrained_with(self, windows: list[int] | None) -> Self:
        """Given the windows as timm and transformers list them, where 0 stands for the present one."""
        plain = replace(self, pretrained_windows=None)
        known = [window or present for window, present in zip(windows or [], plain.reference_windows)]
        return plain if known in ([], plain.reference_windows) else replace(self, pretrained_windows=known)

    @property
    def reference_windows(self) -> list[int]:
        """Those by which each stage scales its offsets."""
        return self.pretrained_windows or [self.stage_window(stage) for stage in range(len(self.depth))]


class _BiasLayer(nn.Module):
    """It is no nn.Linear, since it neither decays nor goes to Muon, and always computes in fp32."""

    def __init__(self, inputs: int, outputs: int, has_bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) * INIT_STD)
        self.bias = nn.Parameter(torch.zeros(outputs)) if has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class CosineAttention(Windowed):
    changes_qk = True

    def __init__(self, dim: int, heads: int, window: int, shifted: bool, reference_window: int, **options: Any) -> None:
        super().__init__(dim, heads, window, shifted, qk_scale=1.0, key_bias=False, **options)
        self.reference_window = reference_window
        self.logit_scale = nn.Parameter(torch.full((heads, 1, 1), math.log(FIRST_LOGIT_SCALE)))
        self.cpb_mlp = nn.Sequential(_BiasLayer(2, BIAS_HIDDEN, True), nn.ReLU(), _BiasLayer(BIAS_HIDDEN, heads, False))

    def bias_table(self) -> Tensor:
        weight = self.logit_scale
        offsets = torch.arange(1 - self.window, self.window, device=weight.device, dtype=weight.dtype)
        offsets = offsets * (OFFSET_RANGE / max(1, self.reference_window - 1))
        offsets = offsets.sign() * (offsets.abs() + 1).log2() / math.log2(OFFSET_RANGE)
        pairs = torch.stack(torch.meshgrid(offsets, offsets, indexing="ij"), dim=-1).flatten(0, 1)  # [offsets, 2]
        with autocast_off(weight.device):
            return MAX_BIAS * self.cpb_mlp(pairs).sigmoid()

    def project_qkv(self, x: Tensor) -> Tensor:
        """Keys have the length 1, and queries that of their head's scale."""
        q, k, v = super().project_qkv(x).unflatten(-1, (3, self.heads, self.head_dim)).unbind(-3)
        scale = self.logit_scale.clamp(max=math.log(MAX_LOGIT_SCALE)).exp().view(-1, 1)
        return torch.stack([_with_length(q, scale), _with_length(k, 1.0), v], dim=-3).flatten(-3)

    def suits_kernel(self, windows: Windows) -> bool:
        """The kernel takes a padded place's query, key and value to be the bias."""
        return windows.padded == (windows.height, windows.width)


def _with_length(x: Tensor, length: Tensor | float) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return (x * (length / norms.clamp(min=1e-12))).to(x.dtype)


class PatchMerging(Region):
    """As Swin's, with the norm after the projection."""

    def __init__(self, dim: int, eps: float) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * dim, 2 * dim, bias=False)
        self.norm = LayerNorm(2 * dim, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.reduction(join_neighbours(x))).to(x.dtype)


class SwinV2(Swin):
    config: SwinV2Config

    def new_merging(self, dim: int) -> nn.Module:
        return PatchMerging(dim, self.config.norm_eps)

    def new_block(self, stage: int, shifted: bool) -> Block:
        config, dim = self.config, self.config.width(stage)
        attention = CosineAttention(
            dim,
            config.heads[stage],
            config.stage_window(stage),
            shifted,
            config.reference_windows[stage],
            qkv_bias=config.qkv_bias,
            attention_dropout=config.attention_dropout,
            dropout=config.dropout,
        )
        block = PostNormBlock(dim, attention, config.mlp_ratio, config.dropout, config.norm_eps)
        for norm in (block.norm1, block.norm2):
            nn.init.zeros_(norm.weight)  # so that each block starts as the identity
        return block

    def block_shapes(self, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
        return [replace(shape, changes_qk=True) for shape in super().block_shapes(image_size, patch_drop)]

    def adaptation(self, keeps_head: bool) -> Adaptation:
        """In another window, each offset keeps the bias that it had."""
        return Adaptation(dict(self.state_dict()), {"pretrained_windows": self.config.reference_windows})
