"""Writing weights as a folder that timm or transformers loads by itself. Nothing is approximated."""

from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import checksum, read_json, write_json
from swinvit.models import timm_format, transformers_format
from swinvit.models.adapt import with_learned_positions
from swinvit.models.attention import Attention
from swinvit.models.vit import ViT
from swinvit.models.weights import ORIGIN_FILE, load_model
from swinvit.outputs import Format, Output

PREPROCESSOR = "preprocessor_config.json"


def _recognise(folder: Path) -> list[str]:
    if "checksum" not in read_json(folder / ORIGIN_FILE, 1)["origin"]:
        return []
    is_timms = "architecture" in read_json(folder / "config.json")
    return [name for name in EXPORT.files if not (is_timms and name == PREPROCESSOR)]


EXPORT = Format("export", ("config.json", "model.safetensors", PREPROCESSOR, ORIGIN_FILE), recognise=_recognise)


def export(weights: str, out: Path, library: str = "timm", backbone: bool = False, ema: bool = False) -> None:
    output = Output(out, EXPORT)
    model = load_model(weights, ema)
    if isinstance(model, ViT):
        model = with_learned_positions(model)
    card, state = model.card, dict(model.state_dict())
    changes: dict[str, object] = {}
    if backbone:
        state = {name: t for name, t in state.items() if not name.startswith((f"{model.head_name}.", "pre_logits."))}
        changes = {"num_classes": 0} | ({"pre_logits": False} if isinstance(model, ViT) else {})
    elif isinstance(model, ViT) and model.config.pre_logits:
        raise UserError(f"{library}'s classifier has no pre-logits layer. Pass --backbone to export without the head.")

    # A factor on the logits folds into the queries, and LayerScale into the layer before it.
    for name, layer in model.named_modules():
        if isinstance(layer, Attention) and layer.scale != layer.head_dim**-0.5:
            for key in state.keys() & {f"{name}.qkv.weight", f"{name}.qkv.bias"}:
                state[key] = state[key].clone()
                state[key][: len(state[key]) // 3] *= layer.scale * layer.head_dim**0.5
    if library == "transformers" and isinstance(model, ViT):
        for key in [key for key in state if key.endswith(".gamma")]:
            gamma, before = state.pop(key), key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
            state[f"{before}.weight"] = state[f"{before}.weight"] * gamma[:, None]
            state[f"{before}.bias"] = state[f"{before}.bias"] * gamma

    card = replace(card, config=replace(card.config, **changes), classes=None if backbone else card.classes)  # type: ignore[arg-type]
    if value_range := card.preprocessing.value_range:
        warn(f"{library} cannot store data.value_range. Scale deep images from {list(value_range)} to 8 bits for it.")
    files, state = (timm_format if library == "timm" else transformers_format).write(card, state)
    with output.replacing() as folder:
        save_file({name: t.contiguous() for name, t in state.items()}, folder / "model.safetensors", {"format": "pt"})
        files[ORIGIN_FILE] = {
            "version": 1,
            "origin": card.origin,
            "exported": checksum(folder / "model.safetensors"),
            "value_range": card.preprocessing.value_range,
        }
        for name, content in files.items():
            write_json(folder / name, content)
