"""Writing weights as a folder that timm, transformers or an ONNX runtime loads by itself. Nothing is approximated."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.models.attention import Projections
from swinvit.models.card import Card
from swinvit.models.config import EncoderConfig
from swinvit.models.custom import CustomConfig
from swinvit.models.encoder import Encoder, State
from swinvit.models.formats import onnx_format, readme, timm_format, transformers_format
from swinvit.models.formats.folding import fold_logit_scale
from swinvit.models.formats.weights import ORIGIN_FILE, assemble, load_model, read_weights
from swinvit.models.vit import ViT
from swinvit.models.vit_config import ViTConfig
from swinvit.outputs import Format, Output
from swinvit.runs.tensor_files import in_file_order, write_safetensors

PREPROCESSOR = "preprocessor_config.json"


def _recognise(folder: Path) -> list[str]:
    if "checksum" not in read_json(folder / ORIGIN_FILE, 1)["origin"]:
        return []
    is_timms = "architecture" in read_json(folder / "config.json")
    return [name for name in EXPORT.files if not (is_timms and name == PREPROCESSOR)]


EXPORT = Format("export", ("config.json", "model.safetensors", PREPROCESSOR, ORIGIN_FILE), recognise=_recognise)
Describe = Callable[[Card], str]  # the text of a model card


def _without_head(model: Encoder, config: EncoderConfig, state: State) -> tuple[EncoderConfig, State]:
    config = replace(config, num_classes=0)
    if isinstance(config, ViTConfig):
        config = replace(config, pre_logits=False)
    dropped = f"{model.head_name}.", "pre_logits."
    return config, {name: tensor for name, tensor in state.items() if not name.startswith(dropped)}


def _vit_for(library: str, model: ViT, backbone: bool) -> tuple[ViTConfig, State]:
    config, size = model.config, model.card.preprocessing.size
    if config.pre_logits and not backbone:
        raise UserError(f"{library}'s classifier has no pre-logits layer. Pass --backbone to export without the head.")
    if fault := model.size_fault(size):
        raise UserError(f"{fault}, and {library} would not pad the images as swinvit does. Train at such a multiple.")
    if backbone and config.has_class_token and (library == "transformers" or config.pool == "token_and_mean"):
        config = replace(config, pool="token", keeps_class_token=False, norm_after_pool=False)  # the same tokens
    if config.is_rotary:
        return replace(config, image_size=size), dict(model.state_dict())
    resamples_alike = library == "transformers" and config.is_dinov2 and config.antialias == bool(config.registers)
    config = replace(config, positions="learned", image_size=config.image_size if resamples_alike else size)
    return config, model.state_with_learned_positions(config.grid)


def _as_libraries_have_it(model: Encoder, library: str, backbone: bool) -> tuple[Card, State]:
    config: EncoderConfig
    config, state = _vit_for(library, model, backbone) if isinstance(model, ViT) else (model.config, model.state_dict())
    if getattr(config, "qk_scale", None):
        for name, layer in model.named_modules():
            if isinstance(layer, Projections):
                fold_logit_scale(state, name, layer.scale * layer.head_dim**0.5)
    if backbone:
        config, state = _without_head(model, config, state)
    return replace(model.card, config=config, classes=None if backbone else model.card.classes), state


def _export_to_onnx(weights: str, output: Output, backbone: bool, ema: bool, code: str | None) -> Card:
    model = load_model(weights, ema, code)
    gives_features = backbone or not model.card.config.num_classes
    with output.replacing() as folder:
        onnx_format.write(model, folder, gives_features)
    return (
        replace(model.card, classes=None, config=replace(model.card.config, num_classes=0)) if backbone else model.card
    )


def _export_to_library(weights: str, output: Output, library: str, backbone: bool, ema: bool) -> Card:
    card, state = read_weights(weights, ema)
    if isinstance(card.config, CustomConfig):
        raise UserError(
            f"{library} cannot build {card.config.name}. Share the checkpoint with that code, or use --format onnx."
        )
    card, state = _as_libraries_have_it(assemble(card, state), library, backbone)
    value_range = card.preprocessing.value_range
    if value_range:
        warn(f"{library} cannot store data.value_range. Scale deep images from {list(value_range)} to 8 bits for it.")
    files, state = (timm_format if library == "timm" else transformers_format).write(card, state)
    with output.replacing() as folder:
        state = in_file_order(state)
        exported = write_safetensors(folder / "model.safetensors", state, state.values(), {"format": "pt"})
        files[ORIGIN_FILE] = {
            "version": 1,
            "origin": card.origin.to_json(),
            "exported": exported,
            "value_range": value_range,
        }
        for name, content in files.items():
            write_json(folder / name, content)
    return card


def export(
    weights: str,
    out: Path,
    library: str = "timm",
    backbone: bool = False,
    ema: bool = False,
    code: str | None = None,
    describe: Describe | None = None,
) -> None:
    if library == "onnx":
        card = _export_to_onnx(weights, Output(out, onnx_format.ONNX), backbone, ema, code)
    elif code:
        raise UserError(f"--model is for --format onnx, since {library} cannot build a model of your own.")
    else:
        card = _export_to_library(weights, Output(out, EXPORT), library, backbone, ema)
    if describe:
        readme.write(out, describe(card))
