"""Opening weights: a run folder, a checkpoint, an export, or `hf:<repo>`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from swinvit.console import warn
from swinvit.disks import explain
from swinvit.errors import UserError
from swinvit.files import checksum, read_json
from swinvit.models.card import Card
from swinvit.models.catalog import build, card_from_json
from swinvit.models.encoder import Encoder, State
from swinvit.models.formats import timm_format, transformers_format
from swinvit.runs import checkpoints
from swinvit.runs.provenance import Origin
from swinvit.runs.tensor_files import read_blanks, read_tensor

ORIGIN_FILE = "swinvit.json"


def _remedy_for(missing: str) -> str:
    if missing == "model.safetensors":
        return "Pickled weights are never opened. Save them with safe_serialization=True."
    return "Give an image model that timm or transformers saved, together with its preprocessing."


def _cached_folder(repo: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, name)
    return Path(found).parent if isinstance(found, str) else None


def cached_revision(repo: str) -> str | None:
    """The commit of the weights that `hf:<repo>` would open without a download."""
    with suppress(ValueError):  # no repository has such a name
        folder = _cached_folder(repo, "model.safetensors")
        return folder.name if folder else None
    return None


def _refusal(repo: str, error: Exception, missing: list[str]) -> UserError:
    reason = (str(error) or repr(error)).splitlines()[0]
    lacking = f"the hub's cache lacks {' and '.join(missing)}. " if missing else ""
    return explain(error) or UserError(
        f"Cannot get hf:{repo}: {lacking}{reason} "
        "Check the name or, without internet, run `swinvit stage` on a login node."
    )


def download(repo: str, patterns: list[str], lacks: Callable[[Path], list[str]] = lambda _: []) -> Path:
    """The repository's folder in the hub's cache, which is used as it is where it already has the files.

    The first of `patterns` is a file's name. `lacks` lists the other files that a folder with that one still needs.
    """
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    missing = []
    try:
        folder = _cached_folder(repo, patterns[0]) or Path(snapshot_download(repo, allow_patterns=patterns))
        # Another library may have fetched only what it reads. The rest has to be of the same commit.
        while missing := lacks(folder):
            folder = Path(hf_hub_download(repo, missing[0], revision=folder.name)).parent
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the OS's
        if missing and isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise UserError(f"hf:{repo} has no {missing[0]}. {_remedy_for(missing[0])}") from None
        raise _refusal(repo, error, missing) from None
    return folder


def _missing_files(folder: Path) -> list[str]:
    """What a published model still needs. timm keeps its preprocessing in config.json, and transformers apart."""
    needed = ["model.safetensors", "config.json"]
    if (folder / "config.json").exists() and "architecture" not in read_json(folder / "config.json"):
        needed.append("preprocessor_config.json")
    return [name for name in needed if not (folder / name).exists()]


def _with_origin(card: Card, folder: Path) -> Card:
    """What an export says of its training holds only for the weights that were exported."""
    stored = read_json(folder / ORIGIN_FILE, 1)
    if value_range := stored.get("value_range"):
        card = replace(card, preprocessing=replace(card.preprocessing, value_range=tuple(value_range)))
    if "exported" in stored and stored["exported"] != checksum(folder / "model.safetensors"):
        warn(f"The weights in {folder} are not those that swinvit exported, so what they were trained on is unknown.")
        return card
    return replace(card, origin=Origin.model_validate(stored["origin"]))


def _read_state(paths: list[Path], with_values: bool) -> State:
    """The image model's tensors, in fp32."""
    state = {}
    for path in paths:
        for name, blank in read_blanks(path).items():
            if not name.startswith("objective."):
                tensor = read_tensor(path, name) if with_values else blank
                state[name] = tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)
    return state


def _read_published(folder: Path, with_values: bool) -> tuple[Card, State]:
    if missing := _missing_files(folder):
        raise UserError(f"{folder} has no {missing[0]}. {_remedy_for(missing[0])}")
    stored = read_json(folder / "config.json")
    try:
        state = _read_state([folder / "model.safetensors"], with_values)
        if "architecture" in stored:
            card, state = timm_format.read(stored, state)
        else:
            card, state = transformers_format.read(stored, read_json(folder / "preprocessor_config.json"), state)
    except (KeyError, SafetensorError) as error:
        raise UserError(f"{folder} is not a whole timm or transformers model ({error!r}). Fetch it again.") from None
    if (folder / ORIGIN_FILE).exists():
        card = _with_origin(card, folder)
    return card, state


def _folder_of(weights: str) -> Path:
    if weights.startswith("hf:"):
        return download(weights.removeprefix("hf:"), ["model.safetensors", "*.json"], _missing_files)
    if not (folder := Path(weights).expanduser()).is_dir():
        raise UserError(f"{weights} is not a folder. Weights are a run folder, a checkpoint, an export, or hf:<repo>.")
    return folder


def _is_published(folder: Path) -> bool:
    """A run or checkpoint stays one, whatever else is put into its folder."""
    is_ours = (folder / checkpoints.MANIFEST).exists() or checkpoints.list_checkpoints(folder)
    return (folder / "config.json").exists() and not is_ours


def skim_card(weights: str) -> Card:
    """Without the pass over the tensors that a checksum takes, so its origin may be incomplete."""
    folder = _folder_of(weights)
    if _is_published(folder):
        return _read_published(folder, with_values=False)[0]
    checkpoint = checkpoints.find_checkpoint(folder, only=checkpoints.MANIFEST)
    return card_from_json(checkpoints.read_manifest(checkpoint).card)


def read_weights(weights: str | Path, ema: bool = False, with_values: bool = True) -> tuple[Card, State]:
    folder, kind = _folder_of(str(weights)), "ema" if ema else "model"
    no_average = UserError(f"{weights} has no moving average of the weights. Leave out --ema, or train with train.ema.")
    if _is_published(folder):
        if ema:
            raise no_average
        card, state = _read_published(folder, with_values)
        origin = card.origin.updated(weights=str(weights), checksum=checksum(folder / "model.safetensors"))
        return replace(card, origin=origin), state
    folder = checkpoints.find_checkpoint(folder, only=kind)
    manifest = checkpoints.read_manifest(folder)
    if not manifest.files_of(kind):
        raise no_average
    card = card_from_json(manifest.card)
    state = _read_state([folder / name for name in manifest.files_of(kind)], with_values)
    origin = card.origin.updated(weights=str(folder.absolute()), checksum=manifest.checksum_of(kind))
    return replace(card, origin=origin.updated(ema=True) if ema else origin), state


def read_card(weights: str | Path, ema: bool = False) -> Card:
    return read_weights(weights, ema, with_values=False)[0]


def assemble(card: Card, state: State) -> Encoder:
    """The model that a card describes, holding exactly these tensors."""
    # Built-in models have no buffers, so they need not be initialised first.
    with torch.device("meta" if card.config.is_built_in else "cpu"):
        model = build(card.config)
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise UserError(f"The weights {card.origin.weights or ''} do not fit their model. {error}") from None
    model.card = card
    return model.eval()


def load_model(weights: str | Path, ema: bool = False, model: str | None = None) -> Encoder:
    """A model in evaluation mode, with its classes and preprocessing in `.card`.

    `model` is the `file.py:Name` of weights that were trained with a model of the user's own.
    """
    card, state = read_weights(weights, ema)
    config = card.config.with_code(model, str(weights))
    return assemble(replace(card, config=config), state)


def with_value_range(model: Encoder, value_range: tuple[float, float] | None) -> Encoder:
    """For images of more than 8 bits, in place of any range that the weights bring."""
    if value_range:
        model.card = replace(model.card, preprocessing=replace(model.card.preprocessing, value_range=value_range))
    return model
