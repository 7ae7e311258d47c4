"""Carrying weights over to another resolution, window or set of classes."""

from pathlib import Path
from typing import Any

import torch

from swinvit.console import warn
from swinvit.data.classes import read_classes
from swinvit.data.synsets import imagenet_synsets
from swinvit.errors import UserError
from swinvit.models.card import Card
from swinvit.models.catalog import build
from swinvit.models.encoder import Encoder, State

NAMES_SHOWN = 10
_REMEDY = "Remove the `model` keys that change its architecture, or set inherited ones to null."


def head_classes(card: Card) -> list[str] | None:
    """Synsets where the head is a published ImageNet one, whose config has no names or only English ones."""
    if card.classes and not card.classes[0].startswith("tench"):
        return card.classes
    return imagenet_synsets(card.config.num_classes) or card.classes


def names_of_head(card: Card, listed: Path | None, otherwise: list[str] | None) -> list[str]:
    """Those of the user's list, or else the given ones, the card's, or the rows' numbers."""
    count = card.config.num_classes
    if not count:
        raise UserError("These weights have no classifier. Use `swinvit transfer` or `swinvit embed`.")
    classes = read_classes(listed) if listed else otherwise or head_classes(card)
    if classes and len(classes) != count:
        raise UserError(f"{listed} lists {len(classes)} classes, and the weights have {count}. Give their own list.")
    return classes or [str(label) for label in range(count)]


def _copy_rows_by_name(old: State, new: State, old_classes: list[str], classes: list[str]) -> None:
    row_of = {name: row for row, name in enumerate(old_classes)}
    shared = [row for row, name in enumerate(classes) if name in row_of]
    if not shared:
        raise UserError("The weights' head shares no class name with the data. Set model.init_head=zero.")
    if absent := [name for name in classes if name not in row_of]:
        some = ", ".join(absent[:NAMES_SHOWN])
        warn(f"The weights' head has no row for {len(absent)} classes, which start at zero: {some}")
    old_rows = [row_of[classes[row]] for row in shared]
    for name, tensor in new.items():
        tensor[shared] = old[name][old_rows]


@torch.no_grad()
def adapt(
    source: Encoder, classes: list[str], old_classes: list[str] | None = None, pool: str | None = None, **settings: Any
) -> Encoder:
    """`source` with other settings, and a head for `classes`.

    The head starts at zero, unless `old_classes` names the rows of the old one. It may read another `pool`.
    """
    adaptation = source.adaptation(keeps_head=old_classes is not None)
    pooling = source.config.settings_for_pool(pool) if pool else {}
    settings |= adaptation.settings | pooling
    model = build(source.architecture.with_settings(num_classes=len(classes), **settings))
    old, new = adaptation.state, model.state_dict()
    in_the_head = f"{model.last_layer_name}."
    old_body = {name: tensor for name, tensor in old.items() if not name.startswith(in_the_head)}
    head = {name: torch.zeros_like(tensor) for name, tensor in new.items() if name.startswith(in_the_head)}
    if pooling.get("norm_after_pool"):  # it normalises other values now, and so starts anew
        old_body |= {name: tensor for name, tensor in new.items() if name.startswith("norm.")}
    if not classes:
        old_body = {name: tensor for name, tensor in old_body.items() if not name.startswith(f"{model.head_name}.")}
    if missing := [name for name in new if name not in old_body and name not in head]:
        raise UserError(f"model.init has no {missing[0]}. {_REMEDY}")
    if unused := [name for name in old_body if name not in new]:
        raise UserError(f"model.init's {unused[0]} would be lost. {_REMEDY}")
    for name, tensor in old_body.items():
        if tensor.shape != new[name].shape:
            old_body[name] = source.resized(name, tensor, new[name].shape)
    if old_classes is not None:
        _copy_rows_by_name(old, head, old_classes, classes)
    model.load_state_dict(old_body | head)
    return model


@torch.no_grad()
def carry_over(source: Encoder, model: Encoder) -> None:
    """Into a model that the user has built on one like `source`. Its head and its new weights stay as they are."""
    old = {name: tensor for name, tensor in source.state_dict().items() if not name.startswith(f"{source.head_name}.")}
    new = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(f"{model.head_name}.")}
    shared = [name for name in new if name in old]
    if not shared:
        raise UserError("model.init and your model have no weight's name in common. Build on the same architecture.")
    for name in shared:
        fits = old[name].shape == new[name].shape
        new[name].copy_(old[name] if fits else source.resized(name, old[name], new[name].shape))
    for names, fate in ((new, "are not in model.init, and start anew"), (old, "of model.init are not used")):
        if others := [name for name in names if name not in shared]:
            warn(f"{len(others)} tensors {fate}: {', '.join(others[:NAMES_SHOWN])}")
