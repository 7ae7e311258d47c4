"""transformers' config.json and preprocessor_config.json, read and written."""

from dataclasses import replace
from typing import Any

import torch

from swinvit.data.images.preprocessing import Preprocessing
from swinvit.errors import UserError
from swinvit.models.card import Card
from swinvit.models.catalog import build
from swinvit.models.encoder import State
from swinvit.models.formats.transformers_models import KINDS, MASK_TOKEN, Kind, kind_for
from swinvit.models.formats.transformers_names import their_names

_RESAMPLE = {2: "bilinear", 3: "bicubic"}


def _read_preprocessing(stored: dict[str, Any]) -> Preprocessing:
    sides = {"height": stored["size"]} if isinstance(stored["size"], int) else stored["size"]
    size = sides.get("height") or sides["shortest_edge"]
    crop = stored["crop_size"]["height"] if stored.get("do_center_crop") else size
    mean, std = tuple(stored["image_mean"]), tuple(stored["image_std"])
    if not stored.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    return Preprocessing(crop, mean, std, crop / size, "height" in sides, _RESAMPLE[stored.get("resample", 2)])


def _write_preprocessing(inputs: Preprocessing) -> dict[str, Any]:
    resized = int(inputs.size / inputs.crop)
    return {
        "image_processor_type": "BitImageProcessor",  # the one that can both keep the aspect ratio and crop
        "size": {"height": resized, "width": resized} if inputs.squash else {"shortest_edge": resized},
        "resample": {name: code for code, name in _RESAMPLE.items()}[inputs.interpolation],
        "do_center_crop": True,
        "crop_size": {"height": inputs.size, "width": inputs.size},
        "image_mean": inputs.mean,
        "image_std": inputs.std,
    }


def _kind_of(stored: dict[str, Any]) -> Kind:
    model_type, activation = stored.get("model_type"), stored.get("hidden_act", "gelu")
    if model_type not in KINDS:
        raise UserError(f"Of transformers' models {', '.join(KINDS)} open, and not {model_type}. Use timm's copy.")
    if activation != "gelu" and not stored.get("use_gated_mlp"):
        raise UserError(f"swinvit's MLP uses GELU, and that of these weights {activation}. Use timm's copy.")
    return KINDS[model_type]


def _of_the_encoder(state: State, kind: Kind) -> State:
    """Without what is derived from the settings, or served only the pretraining."""
    left_out = ("position_index", "relative_coords_table", MASK_TOKEN)
    theirs = {name.removeprefix(kind.prefix): tensor for name, tensor in state.items() if tensor.numel()}
    return {name: t for name, t in theirs.items() if not (name.endswith(left_out) or name.startswith("decoder."))}


def read(stored: dict[str, Any], processor: dict[str, Any], state: State) -> tuple[Card, State]:
    kind = _kind_of(stored)
    theirs = _of_the_encoder(state, kind)
    config = replace(kind.read(stored, theirs), num_classes=len(theirs.get("classifier.bias", ())))
    with torch.device("meta"):
        names = list(build(config).state_dict())
    ours = {}
    for name in names:
        parts = [theirs.pop(part) for part in their_names(name, kind.rules_for(config))]
        ours[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
    labels = stored.get("id2label", {})
    classes = [labels[str(label)] for label in range(config.num_classes)] if labels and config.num_classes else None
    # What is left in `theirs` makes the strict load fail, by name.
    return Card(config, _read_preprocessing(processor), classes), ours | theirs


def write(card: Card, state: State) -> tuple[dict[str, Any], State]:
    """The files' contents, by name, and the tensors. A ViT must come with rotary or learned 1-D positions."""
    kind = kind_for(card.config)
    config, state, settings = kind.write(card.config, state)
    architecture = kind.title + ("ForImageClassification" if config.num_classes else "Model")
    stored = {"model_type": kind.model_type, "architectures": [architecture], "hidden_act": "gelu"} | settings
    theirs = kind.unused_tensors(config)
    for name, tensor in state.items():
        parts = their_names(name, kind.rules_for(config))
        theirs.update(zip(parts, tensor.chunk(len(parts))))
    if config.num_classes:
        classes = card.classes or [str(label) for label in range(config.num_classes)]
        stored |= {"id2label": dict(enumerate(classes)), "label2id": {name: i for i, name in enumerate(classes)}}
        theirs = {name if name.startswith("classifier") else kind.prefix + name: t for name, t in theirs.items()}
    return {"config.json": stored, "preprocessor_config.json": _write_preprocessing(card.preprocessing)}, theirs
