"""timm's config.json and parameter names, read and written."""

import re
from dataclasses import replace
from typing import Any

from swinvit.errors import UserError
from swinvit.models.baseline import BaselineConfig
from swinvit.models.card import Card
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import State
from swinvit.models.swin import SwinConfig
from swinvit.models.vit import ViTConfig
from swinvit.recipe.preprocessing import Preprocessing

_SHARED = {"img_size": "image_size", "patch_size": "patch", "embed_dim": "dim", "num_heads": "heads"}
_SHARED |= {"mlp_ratio": "mlp_ratio", "qkv_bias": "qkv_bias"}
_VIT_ARGUMENTS = _SHARED | {"depth": "depth", "init_values": "layer_scale"}
_SWIN_ARGUMENTS = _SHARED | {"depths": "depth", "window_size": "window"}
_POOLS = {"token": "token", "mean": "avg", "attention": "map"}


def _pool_arguments(pool: str) -> dict[str, Any]:
    return {"global_pool": _POOLS[pool], "class_token": pool == "token", "fc_norm": False}


def _own_config(name: str, arguments: dict[str, Any], pool: str | None) -> EncoderConfig | None:
    """Our architecture for timm's, if it is exactly one of ours."""
    config: Any = ViTConfig.named(name) or SwinConfig.named(name)
    if config is None:
        return None
    known = _VIT_ARGUMENTS if isinstance(config, ViTConfig) else _SWIN_ARGUMENTS
    config = replace(config, **{known[key]: value for key, value in arguments.items() if key in known})
    rest = {key: value for key, value in arguments.items() if key not in known}
    if not isinstance(config.image_size, int):
        return None
    if not rest and pool in (None, "token" if isinstance(config, ViTConfig) else "avg"):
        return config
    pools = [ours for ours in _POOLS if rest == _pool_arguments(ours)]
    return replace(config, pool=pools[0]) if pools and isinstance(config, ViTConfig) else None


def read(stored: dict[str, Any], state: State) -> tuple[Card, State]:
    name, arguments, inputs = stored["architecture"], stored.get("model_args", {}), stored.get("pretrained_cfg", stored)
    size = inputs["input_size"][-1]
    config = _own_config(name, arguments, stored.get("global_pool"))
    if config is None:
        config = BaselineConfig(name=name, arguments=arguments, image_size=size)
        state = {f"net.{key}": tensor for key, tensor in state.items()}
    else:
        state = {
            re.sub(r"^attn_pool\.(q|kv|proj)\.", r"attn_pool.attn.\1.", key): tensor
            for key, tensor in state.items()
            if not key.endswith(("relative_position_index", "attn_mask"))  # derived, not learned
        }
    preprocessing = Preprocessing(
        size,
        tuple(inputs["mean"]),
        tuple(inputs["std"]),
        inputs.get("crop_pct", 0.875),
        inputs.get("crop_mode") == "squash",
        inputs.get("interpolation", "bicubic"),
    )
    return Card(replace(config, num_classes=stored["num_classes"]), preprocessing, stored.get("label_names")), state


def write(card: Card, state: State) -> tuple[dict[str, Any], State]:
    """The files' contents, by name, and the tensors. A ViT must come with learned 1-D positions."""
    config, inputs = card.config, card.preprocessing
    if isinstance(config, BaselineConfig):
        name, arguments = config.name, config.arguments
        state = {key.removeprefix("net."): tensor for key, tensor in state.items()}
    else:
        assert isinstance(config, ViTConfig | SwinConfig)
        if config.norm_eps != type(config).norm_eps:
            raise UserError(f"timm cannot be told of LayerNorm's eps={config.norm_eps}. Use --format transformers.")
        known = _VIT_ARGUMENTS if isinstance(config, ViTConfig) else _SWIN_ARGUMENTS
        arguments = {theirs: getattr(config, ours) for theirs, ours in known.items()}
        name = "swin_base_patch4_window7_224"
        if isinstance(config, ViTConfig):
            name, arguments = "vit_base_patch16_224", arguments | _pool_arguments(config.pool)
        state = {key.replace("attn_pool.attn.", "attn_pool."): tensor for key, tensor in state.items()}
    stored = {
        "architecture": name,
        "num_classes": config.num_classes,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [3, inputs.size, inputs.size],
            "interpolation": inputs.interpolation,
            "crop_pct": inputs.crop,
            "crop_mode": "squash" if inputs.squash else "center",
            "mean": inputs.mean,
            "std": inputs.std,
            "num_classes": config.num_classes,
        },
    }
    if card.classes:
        stored["label_names"] = card.classes
    return {"config.json": stored}, state
