"""transformers' config files and parameter names for ViT and Swin, read and written."""

import re
from typing import Any

import torch

from swinvit.errors import UserError
from swinvit.models.card import Card
from swinvit.models.catalog import build
from swinvit.models.encoder import State
from swinvit.models.swin import SwinConfig
from swinvit.models.vit import ViTConfig
from swinvit.recipe.preprocessing import Preprocessing

_QKV = ("query", "key", "value")
_RESAMPLE = {2: "bilinear", 3: "bicubic"}
_SHARED = {"image_size": "image_size", "patch_size": "patch", "qkv_bias": "qkv_bias", "layer_norm_eps": "norm_eps"}
_SETTINGS = {
    "vit": _SHARED | {"hidden_size": "dim", "num_hidden_layers": "depth", "num_attention_heads": "heads"},
    "swin": _SHARED
    | {"embed_dim": "dim", "depths": "depth", "num_heads": "heads", "window_size": "window", "mlp_ratio": "mlp_ratio"},
}


def _their_name(name: str, family: str) -> str:
    """Our parameter's name in their files, less the model's prefix. `{}` stands for query, key and value."""
    attention = "attention.attention" if family == "vit" else "attention.self"
    rules: list[tuple[str, Any]] = [
        (r"^head\.(fc\.)?", "classifier."),
        (r"^norm\.", "layernorm."),
        (r"^pre_logits\.fc", "pooler.dense"),
        (r"^cls_token", "embeddings.cls_token"),
        (r"^pos_embed", "embeddings.position_embeddings"),
        (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
        (r"^patch_embed\.norm", "embeddings.norm"),
        # They merge patches at the end of a stage, we at the start of the next.
        (r"^layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
        (r"^layers\.", "encoder.layers."),
        (r"^blocks\.", "encoder.layer."),
        (r"\.norm1", ".layernorm_before"),
        (r"\.norm2", ".layernorm_after"),
        (r"attn\.qkv", attention + ".{}"),
        (r"attn\.relative", attention + ".relative"),
        (r"attn\.proj", "attention.output.dense"),
        (r"mlp\.fc1", "intermediate.dense"),
        (r"mlp\.fc2", "output.dense"),
    ]
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _read_preprocessing(stored: dict[str, Any]) -> Preprocessing:
    sides = {"height": stored["size"]} if isinstance(stored["size"], int) else stored["size"]
    size = sides.get("height") or sides["shortest_edge"]
    crop = stored["crop_size"]["height"] if stored.get("do_center_crop") else size
    mean, std = tuple(stored["image_mean"]), tuple(stored["image_std"])
    return Preprocessing(crop, mean, std, crop / size, "height" in sides, _RESAMPLE[stored.get("resample", 2)])


def read(stored: dict[str, Any], processor: dict[str, Any], state: State) -> tuple[Card, State]:
    family = stored.get("model_type")
    if family not in _SETTINGS or stored.get("hidden_act", "gelu") != "gelu":
        raise UserError(
            f"Of transformers' models only the plain ViT and Swin open, not this {family}. Use timm's copy."
        )
    theirs = {key.removeprefix(f"{family}."): t for key, t in state.items() if not key.endswith("position_index")}
    settings = {ours: stored[key] for key, ours in _SETTINGS[family].items() if key in stored}
    settings["num_classes"] = len(theirs.get("classifier.bias", ()))
    config: ViTConfig | SwinConfig
    if family == "vit":
        ratio = stored["intermediate_size"] / stored["hidden_size"]
        settings.setdefault("norm_eps", 1e-12)
        config = ViTConfig(**settings, mlp_ratio=ratio, pre_logits="pooler.dense.bias" in theirs)
    else:
        config = SwinConfig(**settings)
    with torch.device("meta"):
        names = list(build(config).state_dict())
    ours = {}
    for name in names:
        key = _their_name(name, family)
        ours[name] = torch.cat([theirs.pop(key.format(part)) for part in _QKV]) if "{}" in key else theirs.pop(key)
    labels = stored.get("id2label", {})
    classes = [labels[str(label)] for label in range(config.num_classes)] if labels and config.num_classes else None
    # What is left in `theirs` makes the strict load fail, by name.
    return Card(config, _read_preprocessing(processor), classes), ours | theirs


def write(card: Card, state: State) -> tuple[dict[str, Any], State]:
    """The files' contents, by name, and the tensors. A ViT must come with learned 1-D positions."""
    config, inputs = card.config, card.preprocessing
    if isinstance(config, ViTConfig):
        if config.pool != "token":
            raise UserError("transformers' ViT always has a class token, which this one lacks. Use --format timm.")
        family, extra = "vit", {"intermediate_size": int(config.dim * config.mlp_ratio)}
    elif isinstance(config, SwinConfig):
        sides = [config.side(stage, config.image_size) for stage in range(len(config.depth))]
        if any(side % config.window for side in sides):
            raise UserError(
                f"Windows of {config.window} do not divide maps of {sides}, and transformers treats those "
                "differently. Use --format timm."
            )
        family, extra = "swin", {}
    else:
        raise UserError("A timm baseline can only be exported with --format timm.")
    kind = {"vit": "ViT", "swin": "Swin"}[family] + ("ForImageClassification" if config.num_classes else "Model")
    stored = {key: getattr(config, ours) for key, ours in _SETTINGS[family].items()}
    stored |= extra | {"model_type": family, "architectures": [kind], "hidden_act": "gelu"}
    if config.num_classes:
        classes = card.classes or [str(label) for label in range(config.num_classes)]
        stored |= {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}
    theirs: State = {}
    for name, tensor in state.items():
        key = _their_name(name, family)
        if config.num_classes and not key.startswith("classifier"):
            key = f"{family}.{key}"
        theirs |= {key.format(p): t.clone() for p, t in zip(_QKV, tensor.chunk(3))} if "{}" in key else {key: tensor}
    resized = int(inputs.size / inputs.crop)
    processor = {
        "image_processor_type": "BitImageProcessor",  # the one that can both keep the aspect ratio and crop
        "size": {"height": resized, "width": resized} if inputs.squash else {"shortest_edge": resized},
        "resample": {name: code for code, name in _RESAMPLE.items()}[inputs.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": inputs.size, "width": inputs.size},
        "image_mean": inputs.mean,
        "image_std": inputs.std,
    }
    return {"config.json": stored, "preprocessor_config.json": processor}, theirs
