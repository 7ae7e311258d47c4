"""The settings of a ViT, and timm's names for the published ones."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from swinvit.errors import UserError
from swinvit.models.config import EncoderConfig

Settings = dict[str, Any]
SIZES: dict[str, Settings] = {
    "tiny": {"dim": 192, "depth": 12, "heads": 3},
    "small": {"dim": 384, "depth": 12, "heads": 6},
    "base": {"dim": 768, "depth": 12, "heads": 12},
    "large": {"dim": 1024, "depth": 24, "heads": 16},
    "huge": {"dim": 1280, "depth": 32, "heads": 16},
    "giant": {"dim": 1408, "depth": 40, "heads": 16, "mlp_ratio": 48 / 11},
    "gigantic": {"dim": 1664, "depth": 48, "heads": 16, "mlp_ratio": 64 / 13},
}
_PATCH, _IMAGE = r"patch(?P<patch>[1-9]\d*)", r"(?P<image_size>[1-9]\d*)"


@dataclass(frozen=True)
class Series:
    """Published models that differ only in their size."""

    name: str  # with {size}, {patch} and {image} to fill in
    sizes: dict[str, Settings]
    settings: Settings

    def read(self, name: str) -> Settings | None:
        pattern = self.name.format(size=f"(?P<size>{'|'.join(self.sizes)})", patch=_PATCH, image=_IMAGE)
        parts = re.fullmatch(pattern, name)
        if not parts:
            return None
        numbers = {key: int(value) for key, value in parts.groupdict().items() if key != "size"}
        return self.settings | self.sizes[parts["size"]] | numbers

    def names(self, patch: int, image_size: int) -> list[str]:
        return [self.name.format(size=size, patch=f"patch{patch}", image=image_size) for size in self.sizes]


def _sizes(*names: str, **own: Settings) -> dict[str, Settings]:
    return {name: SIZES[name] for name in names} | own


_DEIT3_SIZES = _sizes("small", "base", "large", "huge", medium={"dim": 512, "depth": 12, "heads": 8})
_DINOV2_GIANT = {"dim": 1536, "depth": 40, "heads": 24, "gated_mlp": True, "mlp_ratio": 8 / 3}
_DINOV2_SIZES = _sizes("small", "base", "large", giant=_DINOV2_GIANT)
_DINOV2 = {"image_size": 518, "layer_scale": 1e-5, "is_dinov2": True}
_DINOV3_SIZES = _sizes("tiny", "small", "base", "large") | {
    "small_plus": SIZES["small"] | {"gated_mlp": True},
    "huge_plus": SIZES["huge"] | {"heads": 20, "gated_mlp": True},
    "7b": {"dim": 4096, "depth": 40, "heads": 32, "gated_mlp": True, "mlp_ratio": 2.0},
}
_DINOV3 = {"image_size": 256, "layer_scale": 1e-5, "registers": 4, "positions": "rotary", "norm_eps": 1e-5}
_DINOV3 |= {"pool": "mean", "keeps_class_token": True}  # as timm has it
SERIES = [
    Series("vit_{size}_{patch}_{image}", SIZES, {}),
    Series("deit3_{size}_{patch}_{image}", _DEIT3_SIZES, {"layer_scale": 1e-6, "class_position": False}),
    Series("vit_{size}_{patch}_dinov2", _DINOV2_SIZES, _DINOV2),
    Series("vit_{size}_{patch}_reg4_dinov2", _DINOV2_SIZES, _DINOV2 | {"registers": 4, "class_position": False}),
    Series("vit_{size}_{patch}_dinov3", _DINOV3_SIZES, _DINOV3 | {"qkv_bias": False}),
    Series("vit_{size}_{patch}_dinov3_qkvb", _DINOV3_SIZES, _DINOV3),
]


@dataclass(frozen=True, kw_only=True)
class ViTConfig(EncoderConfig):
    family = "vit"

    patch: int
    dim: int
    depth: int
    heads: int
    mlp_ratio: float = 4.0
    gated_mlp: bool = False
    pool: str = "token"
    positions: str = "learned"
    registers: int = 0
    pre_logits: bool = False
    layer_scale: float | None = None
    qkv_bias: bool = True
    qk_scale: float | None = None
    qk_norm: bool = False
    norm: str = "layer"
    weight_init: str = "normal"
    # These come with a name or with weights, and are no keys of a recipe.
    norm_eps: float = 1e-6
    keeps_class_token: bool = False  # even where the pooling does not read it
    class_position: bool = True  # whether the table of learned positions has a row for the class token
    norm_after_pool: bool = False
    antialias: bool = True  # when positions are resampled
    is_dinov2: bool = False  # which only chooses the class that an export names to transformers

    @classmethod
    def named(cls, name: str) -> Self | None:
        found = (series.read(name) for series in SERIES)
        return next((cls(**settings) for settings in found if settings), None)

    @classmethod
    def usual_names(cls) -> list[str]:
        return [name for series in SERIES for patch in (14, 16, 32) for name in series.names(patch, 224)]

    def similar_names(self) -> list[str]:
        return [name for series in SERIES for name in series.names(self.patch, self.image_size)]

    def check(self) -> None:
        if not isinstance(self.depth, int) or not isinstance(self.heads, int):
            raise UserError("model.depth and model.heads are single numbers for a ViT.")
        if self.dim % self.heads or self.dim % 4:
            raise UserError(f"model.dim={self.dim} must be a multiple of 4 and of model.heads={self.heads}.")
        if self.is_rotary and self.dim % (4 * self.heads):
            raise UserError("Rotary positions need heads whose width is a multiple of 4. Change model.heads.")

    def settings_for_pool(self, pool: str) -> Settings:
        """Mean pooling is normalised afterwards, as MAE's and timm's fine-tuning have it."""
        if pool == self.pool:
            return {}
        if self.pool == "attention" or not self.has_class_token:
            raise UserError(f"Weights with {self.pool} pooling and no class token keep it. Unset model.init_pool.")
        return {"pool": pool, "keeps_class_token": pool == "mean", "norm_after_pool": pool == "mean"}

    def nearest_size(self, image_size: int) -> int:
        return self.patch * max(1, round(image_size / self.patch))

    @property
    def has_class_token(self) -> bool:
        return self.keeps_class_token or self.pool in ("token", "token_and_mean")

    @property
    def is_rotary(self) -> bool:
        return self.positions == "rotary"

    @property
    def prefix(self) -> int:
        """Tokens that come before the patches."""
        return self.registers + (1 if self.has_class_token else 0)

    @property
    def class_rows(self) -> int:
        """Rows of the table of learned positions that come before the patches'."""
        return 1 if self.has_class_token and self.class_position else 0

    def side(self, image_size: int) -> int:
        """Patches along one side of an image."""
        return math.ceil(image_size / self.patch)

    @property
    def grid(self) -> int:
        return self.side(self.image_size)
