"""Writing weights as a folder that timm or transformers loads by itself. Nothing is approximated."""

from dataclasses import replace
from pathlib import Path

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.models.attention import Projections
from swinvit.models.card import Card
from swinvit.models.custom import CustomConfig
from swinvit.models.encoder import Encoder, State
from swinvit.models.formats import timm_format, transformers_format
from swinvit.models.formats.weights import ORIGIN_FILE, assemble, read_weights
from swinvit.models.vit import ViT, ViTConfig
from swinvit.outputs import Format, Output
from swinvit.runs.tensor_files import in_file_order, write_safetensors

PREPROCESSOR = "preprocessor_config.json"


def _recognise(folder: Path) -> list[str]:
    if "checksum" not in read_json(folder / ORIGIN_FILE, 1)["origin"]:
        return []
    is_timms = "architecture" in read_json(folder / "config.json")
    return [name for name in EXPORT.files if not (is_timms and name == PREPROCESSOR)]


EXPORT = Format("export", ("config.json", "model.safetensors", PREPROCESSOR, ORIGIN_FILE), recognise=_recognise)


def _without_head(model: Encoder, card: Card, state: State) -> tuple[Card, State]:
    config = replace(card.config, num_classes=0)
    if isinstance(config, ViTConfig):
        config = replace(config, pre_logits=False)
    dropped = f"{model.head_name}.", "pre_logits."
    body = {name: tensor for name, tensor in state.items() if not name.startswith(dropped)}
    return replace(card, config=config, classes=None), body


def _fold_logit_scales(model: Encoder, state: State) -> None:
    """A factor on the attention logits folds into the queries."""
    for name, layer in model.named_modules():
        if not isinstance(layer, Projections) or layer.scale == layer.head_dim**-0.5:
            continue
        for key in state.keys() & {f"{name}.qkv.weight", f"{name}.qkv.bias"}:
            state[key] = state[key].clone()
            queries = state[key][: len(state[key]) // 3]
            queries *= layer.scale * layer.head_dim**0.5


def _fold_layer_scales(state: State) -> None:
    """LayerScale folds into the layer before it."""
    for key in [key for key in state if key.endswith(".gamma")]:
        gamma = state.pop(key)
        before = key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        state[f"{before}.weight"] = state[f"{before}.weight"] * gamma[:, None]
        state[f"{before}.bias"] = state[f"{before}.bias"] * gamma


def _as_libraries_have_it(model: Encoder, library: str, backbone: bool) -> tuple[Card, State]:
    card, state = model.card, dict(model.state_dict())
    if isinstance(model, ViT):
        if model.config.pre_logits and not backbone:
            raise UserError(
                f"{library}'s classifier has no pre-logits layer. Pass --backbone to export without the head."
            )
        card = replace(card, config=replace(model.config, positions="learned"))
        state = model.state_with_learned_positions()
        if library == "transformers":
            _fold_layer_scales(state)
    _fold_logit_scales(model, state)
    return _without_head(model, card, state) if backbone else (card, state)


def export(weights: str, out: Path, library: str = "timm", backbone: bool = False, ema: bool = False) -> None:
    output = Output(out, EXPORT)
    card, state = read_weights(weights, ema)
    if isinstance(card.config, CustomConfig):
        raise UserError(f"{library} cannot build {card.config.name}. Share the checkpoint together with that code.")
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
