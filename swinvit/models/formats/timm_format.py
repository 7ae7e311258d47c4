"""timm's config.json, read and written."""

from dataclasses import replace
from typing import Any

from swinvit.data.images.preprocessing import Preprocessing
from swinvit.errors import UserError
from swinvit.models.baseline import BaselineConfig, import_timm
from swinvit.models.card import Card
from swinvit.models.encoder import State
from swinvit.models.formats.timm_arguments import Arguments, TimmModel, as_our_model, as_timm_model

LUMA = (0.299, 0.587, 0.114)  # with which Pillow makes an image grey
# With these, create_model would open files that the weights name.
_NAME_FILES = {"pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path", "cache_dir"}


def _side(size: int | list[int]) -> int:
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    if height != width:
        raise UserError(
            f"These weights are for images of {height}x{width} px, and swinvit prepares square ones. "
            "Load them in timm with a square img_size, and save them again."
        )
    return height


def _arguments(stored: dict[str, Any], inputs: dict[str, Any]) -> Arguments:
    arguments = dict(stored.get("model_args") or {})
    if unsafe := sorted(_NAME_FILES & arguments.keys()):
        raise UserError(f"The model_args of these weights have {unsafe[0]}, which is no setting. Remove it.")
    for stated_elsewhere in ("num_classes", "in_chans"):
        arguments.pop(stated_elsewhere, None)
    if "img_size" in arguments:
        arguments["img_size"] = _side(arguments["img_size"])
    elif inputs.get("fixed_input_size"):
        arguments["img_size"] = _side(inputs["input_size"])
    if not arguments.get("global_pool", True):
        del arguments["global_pool"]  # features are always pooled here
    return arguments


def _taking_colour(state: State, inputs: dict[str, Any]) -> State:
    """A model of grey images gets filters that make an image grey themselves."""
    channels = inputs["input_size"][0]
    if channels == len(LUMA):
        return state
    if channels != 1:
        raise UserError(f"These weights are for {channels} channels, and swinvit reads colour or grey images.")
    layers = [inputs["first_conv"]] if isinstance(inputs["first_conv"], str) else inputs["first_conv"]
    filters = {f"{layer}.weight": state[f"{layer}.weight"] for layer in layers}
    return state | {name: grey * grey.new_tensor(LUMA).view(-1, 1, 1) for name, grey in filters.items()}


def _read_preprocessing(inputs: dict[str, Any]) -> Preprocessing:
    repeats = len(LUMA) // len(inputs["mean"])
    return Preprocessing(
        _side(inputs["input_size"]),
        tuple(inputs["mean"]) * repeats,
        tuple(inputs["std"]) * repeats,
        inputs.get("crop_pct", 0.875),
        inputs.get("crop_mode") == "squash",
        inputs.get("interpolation", "bicubic"),
    )


def _classes(stored: dict[str, Any]) -> list[str] | None:
    names = stored.get("label_names")
    if isinstance(names, dict):
        return [names.get(str(label), str(label)) for label in range(stored["num_classes"])]
    return names


def read(stored: dict[str, Any], state: State) -> tuple[Card, State]:
    name, inputs = stored["architecture"], stored.get("pretrained_cfg", stored)
    arguments, state = _arguments(stored, inputs), _taking_colour(state, inputs)
    preprocessing = _read_preprocessing(inputs)
    pool = {"global_pool": stored.get("global_pool") or inputs.get("global_pool")}
    if own := as_our_model(TimmModel(name, pool | arguments, state)):
        config, state = own
    else:
        config = BaselineConfig(name=name, arguments=arguments, image_size=preprocessing.size)
        state = {f"net.{key}": tensor for key, tensor in state.items()}
    return Card(replace(config, num_classes=stored["num_classes"]), preprocessing, _classes(stored)), state


def _adaptable_parts(name: str, is_built_in: bool) -> dict[str, Any]:
    """What timm must know to give the model another head, other channels or another size."""
    if is_built_in:
        classifier = "head.fc" if name.startswith("swin") else "head"
        return {"classifier": classifier, "first_conv": "patch_embed.proj", "fixed_input_size": True}
    known = import_timm(f"The model {name}").get_pretrained_cfg(name)
    return {part: getattr(known, part) for part in ("classifier", "first_conv", "fixed_input_size")}


def write(card: Card, state: State) -> tuple[dict[str, Any], State]:
    """The files' contents, by name, and the tensors."""
    config, inputs = card.config, card.preprocessing
    if isinstance(config, BaselineConfig):
        arguments = config.arguments | ({"img_size": config.image_size} if "img_size" in config.arguments else {})
        model = TimmModel(config.name, arguments, {key.removeprefix("net."): tensor for key, tensor in state.items()})
    else:
        model = as_timm_model(config, state)
    stored = {
        "architecture": model.name,
        "num_classes": config.num_classes,
        "model_args": model.arguments,
        "pretrained_cfg": {
            "input_size": [3, inputs.size, inputs.size],
            "interpolation": inputs.interpolation,
            "crop_pct": inputs.crop,
            "crop_mode": "squash" if inputs.squash else "center",
            "mean": inputs.mean,
            "std": inputs.std,
            "num_classes": config.num_classes,
            **_adaptable_parts(model.name, config.is_built_in),
        },
    }
    if card.classes:
        stored["label_names"] = card.classes
    return {"config.json": stored}, model.state
