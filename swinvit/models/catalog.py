"""From timm's model names to architectures, and from those to models."""

import re
from dataclasses import fields, replace
from typing import Any

from swinvit.errors import UserError, nearest
from swinvit.models.baseline import Baseline, BaselineConfig
from swinvit.models.encoder import Encoder, EncoderConfig
from swinvit.models.swin import Swin, SwinConfig
from swinvit.models.vit import ViT, ViTConfig

VIT_SIZES = {  # dim, depth, heads
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
SWIN_SIZES = {
    "tiny": (96, [2, 2, 6, 2], [3, 6, 12, 24]),
    "small": (96, [2, 2, 18, 2], [3, 6, 12, 24]),
    "base": (128, [2, 2, 18, 2], [4, 8, 16, 32]),
    "large": (192, [2, 2, 18, 2], [6, 12, 24, 48]),
}
FAMILIES: dict[str, tuple[Any, Any]] = {
    "vit": (ViTConfig, ViT),
    "swin": (SwinConfig, Swin),
    "timm": (BaselineConfig, Baseline),
}
_NUMBER = r"([1-9]\d*)"
VIT_NAME = re.compile(rf"vit_({'|'.join(VIT_SIZES)})_patch{_NUMBER}_{_NUMBER}")
SWIN_NAME = re.compile(rf"swin_({'|'.join(SWIN_SIZES)})_patch{_NUMBER}_window{_NUMBER}_{_NUMBER}")


def family_of(config: EncoderConfig) -> str:
    return next(name for name, (kind, _) in FAMILIES.items() if isinstance(config, kind))


def named_config(name: str) -> EncoderConfig:
    if name.startswith("timm:"):
        return BaselineConfig(name=name.removeprefix("timm:"))
    if match := VIT_NAME.fullmatch(name):
        dim, depth, heads = VIT_SIZES[match[1]]
        return ViTConfig(dim=dim, depth=depth, heads=heads, patch=int(match[2]), image_size=int(match[3]))
    if match := SWIN_NAME.fullmatch(name):
        dim, depths, stage_heads = SWIN_SIZES[match[1]]
        patch, window, size = map(int, match.groups()[1:])
        return SwinConfig(dim=dim, depth=depths, heads=stage_heads, patch=patch, window=window, image_size=size)
    usual = [f"vit_{size}_patch{patch}_224" for size in VIT_SIZES for patch in ((14,) if size == "huge" else (16, 32))]
    usual += [f"swin_{size}_patch4_window7_224" for size in SWIN_SIZES]
    raise UserError(f"model.name: there is no model {name}. {nearest(name, usual)}")


def adjusted(config: EncoderConfig, **changes: Any) -> Any:
    """The architecture with some settings changed, refusing those that it cannot have."""
    family = family_of(config)
    if foreign := sorted(changes.keys() - {field.name for field in fields(config)}):
        raise UserError(f"model.{foreign[0]} is not a setting of a {family} model. Remove it, or set it to null.")
    config = replace(config, **changes)
    if isinstance(config, ViTConfig):
        if not isinstance(config.depth, int) or not isinstance(config.heads, int):
            raise UserError("model.depth and model.heads are single numbers for a ViT.")
        if config.dim % config.heads or config.dim % 4:
            raise UserError(f"model.dim={config.dim} must be a multiple of 4 and of model.heads={config.heads}.")
    elif isinstance(config, SwinConfig):
        if isinstance(config.depth, int) or isinstance(config.heads, int) or len(config.depth) != len(config.heads):
            raise UserError("model.depth and model.heads are lists of equal length for a Swin, one number a stage.")
        if any((config.dim << stage) % heads for stage, heads in enumerate(config.heads)):
            raise UserError(f"model.heads={config.heads} must divide the stages' widths, which start at {config.dim}.")
    elif config.dropout or config.attention_dropout or config.drop_path:
        raise UserError("timm's baselines train without dropout and drop-path. Set those keys of `model` to 0.")
    return config


def build(config: EncoderConfig) -> Encoder:
    return FAMILIES[family_of(config)][1](config)


def create_model(name: str, num_classes: int = 1000, **settings: Any) -> Encoder:
    """A newly initialised model by timm's name for it. `settings` are fields of ViTConfig or SwinConfig."""
    return build(adjusted(named_config(name), num_classes=num_classes, **settings))
