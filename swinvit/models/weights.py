"""Opening weights: a run folder, a checkpoint, an export, or `hf:<repo>`."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from swinvit import checkpoints
from swinvit.errors import UserError
from swinvit.files import checksum, read_json
from swinvit.models import timm_format, transformers_format
from swinvit.models.baseline import BaselineConfig
from swinvit.models.card import Card
from swinvit.models.catalog import build
from swinvit.models.encoder import Encoder
from swinvit.recipe.preprocessing import Preprocessing

State = dict[str, Tensor]
ORIGIN_FILE = "swinvit.json"


def download(repo: str, patterns: list[str]) -> Path:
    """The repository's folder in the hub's cache, which is used as it is where it already has the files."""
    from huggingface_hub import snapshot_download

    try:
        cached = Path(snapshot_download(repo, allow_patterns=patterns, local_files_only=True))
        if (cached / patterns[0]).exists():
            return cached
    except (OSError, ValueError):
        pass
    try:
        return Path(snapshot_download(repo, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the OS's
        reason = str(error).splitlines()[0]
        raise UserError(
            f"Cannot get hf:{repo}: {reason} Check the name or, without internet, run `swinvit stage` on a login node."
        ) from None


def _read_published(folder: Path) -> tuple[Card, State]:
    if not (folder / "model.safetensors").exists():
        raise UserError(f"{folder} has no model.safetensors, and pickled weights are never opened. Convert them first.")
    stored = read_json(folder / "config.json")
    try:
        state = load_file(folder / "model.safetensors")
        if "architecture" in stored:
            card, state = timm_format.read(stored, state)
        else:
            card, state = transformers_format.read(stored, read_json(folder / "preprocessor_config.json"), state)
    except (KeyError, SafetensorError) as error:
        raise UserError(f"{folder} is not a whole timm or transformers model ({error!r}). Fetch it again.") from None
    if (folder / ORIGIN_FILE).exists():
        card = replace(card, origin=read_json(folder / ORIGIN_FILE, 1)["origin"])
    return card, state


def _folder_of(weights: str) -> Path:
    if weights.startswith("hf:"):
        return download(weights.removeprefix("hf:"), ["model.safetensors", "*.json"])
    if not (folder := Path(weights).expanduser()).is_dir():
        raise UserError(f"{weights} is not a folder. Weights are a run folder, a checkpoint, an export, or hf:<repo>.")
    return folder


def read_preprocessing(weights: str) -> Preprocessing:
    """Without the pass over the tensors that a checksum takes."""
    if ((folder := _folder_of(weights)) / "config.json").exists():
        return _read_published(folder)[0].preprocessing
    checkpoint = checkpoints.find_checkpoint(folder, only=checkpoints.MANIFEST)
    return Card.from_json(checkpoints.read_manifest(checkpoint)["card"]).preprocessing


def read_weights(weights: str | Path, ema: bool = False) -> tuple[Card, State]:
    folder, file = _folder_of(str(weights)), "ema.safetensors" if ema else "model.safetensors"
    if not (published := (folder / "config.json").exists()):
        folder = checkpoints.find_checkpoint(folder, only=file)
    if ema and not (folder / file).exists():
        raise UserError(f"{weights} has no moving average of the weights. Leave out --ema, or train with train.ema.")
    if published:
        card, state = _read_published(folder)
        found = {"weights": str(weights), "checksum": checksum(folder / file)}
    else:
        manifest = checkpoints.read_manifest(folder)
        card = Card.from_json(manifest["card"])
        state = {name: t for name, t in load_file(folder / file).items() if not name.startswith("objective.")}
        found = {"weights": str(folder.absolute()), "checksum": manifest["files"][file]}
    return replace(card, origin=card.origin | found), state


def assemble(card: Card, state: State) -> Encoder:
    """The model that a card describes, holding exactly these tensors."""
    # Ours have no buffers, so they need not be initialised first.
    with torch.device("cpu" if isinstance(card.config, BaselineConfig) else "meta"):
        model = build(card.config)
    try:
        model.load_state_dict({k: t.float() if t.is_floating_point() else t for k, t in state.items()}, assign=True)
    except RuntimeError as error:
        raise UserError(f"The weights {card.origin.get('weights', '')} do not fit their own config. {error}") from None
    model.card = card
    return model.eval()


def load_model(weights: str | Path, ema: bool = False) -> Encoder:
    """A model in evaluation mode, with its classes and preprocessing in `.card`."""
    return assemble(*read_weights(weights, ema))
