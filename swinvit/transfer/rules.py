"""The published fine-tuning protocols, as recipe settings."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from swinvit.data.images.decode import BadImage, stored_size
from swinvit.models.adapt import head_classes
from swinvit.models.card import Card
from swinvit.transfer.metrics import MAP
from swinvit.transfer.names import NO_CROP, NO_FLIP, SizeClass, canonical, size_class
from swinvit.transfer.tasks import Task

Settings = dict[str, object]  # by the recipe's dotted keys

SMALL_IMAGE_AREA = 96 * 96  # below which BiT trains at its lower resolution
IMAGES_TO_MEASURE = 32  # at most, for a task's usual area

_SGD: Settings = {"optim.name": "sgd", "optim.momentum": 0.9, "train.batch_size": 512}
_LENGTHS: dict[SizeClass, Settings] = {
    "small": {"train.steps": 500, "optim.warmup": "20%"},
    "medium": {"train.steps": 10_000, "optim.warmup": "5%"},
    "large": {"train.steps": 20_000, "optim.warmup": "2.5%"},
}


class Rule(NamedTuple):
    settings: Settings
    rates: list[float]  # the learning rates to choose from


def _vit(task: Task) -> Rule:
    """Follows Dosovitskiy et al. (2021), appendix B.1.1. A task that it does not list goes by its size."""
    size = size_class(len(task.pool))
    settings = {**_SGD, **_LENGTHS[size], "optim.clip": 1.0, "data.image_size": 384}
    rates = [0.003, 0.01, 0.03, 0.06] if size == "large" else [0.001, 0.003, 0.01, 0.03]
    return Rule(settings, rates)


def _vtab(task: Task) -> Rule:
    settings = {**_vit(task).settings, "train.steps": 2500, "optim.warmup": "8%"}
    return Rule(settings, rates=[0.01])


def _has_small_images(task: Task) -> bool:
    areas = []
    stride = 1 + len(task.pool) // IMAGES_TO_MEASURE
    for data in task.pool.reader.read(task.pool.rows[::stride]):
        with suppress(BadImage):  # training reports it
            areas.append(np.prod(stored_size(data)))
    return bool(np.median(areas) < SMALL_IMAGE_AREA)


def _bit(task: Task) -> Rule:
    """Follows the BiT-HyperRule of Kolesnikov et al. (2020)."""
    size = size_class(len(task.pool))
    squashed_side, cropped_side = (160, 128) if _has_small_images(task) else (512, 480)
    settings = {
        **_SGD,
        **_LENGTHS[size],
        "optim.drops": ["40%", "60%", "80%"] if size == "small" else ["30%", "60%", "90%"],
        "optim.schedule": "steps",
        "optim.clip": 0,
        "data.image_size": cropped_side,
        "augment.crop": "shift",
        "augment.crop_area": (cropped_side / squashed_side) ** 2,
        "augment.mixup": 0 if size == "small" else 0.1,
        "data.val_squash": True,
        "data.val_crop": 1,
    }
    return Rule(settings, rates=[0.003])


def _swin(task: Task, card: Card) -> Rule:
    """Follows 22K to 1K of Liu et al. (2021), with the augmentation of their pretraining."""
    shared_classes = set(head_classes(card) or ()).intersection(task.classes)
    head_has_most_classes = 2 * len(shared_classes) > len(task.classes)
    # Classes that are only numbered match by accident.
    keeps_head = head_has_most_classes and not task.classes[0].isdecimal()
    settings = {
        "optim.name": "adamw",
        "optim.weight_decay": 1e-8,
        "optim.clip": 5.0,
        "optim.warmup": "16.67%",
        "train.epochs": 30,
        "train.batch_size": 1024,
        "train.label_smoothing": 0.1,
        "data.image_size": 384,
        "augment.randaugment": 9,
        "augment.mixup": 0.8,
        "augment.cutmix": 1.0,
        "augment.erase": 0.25,
        "data.val_squash": True,
        "data.val_crop": 1,
        "model.init_head": "mapped" if keeps_head else "zero",
        "model.drop_path": card.config.published_drop_path(),
    }
    return Rule(settings, rates=[4e-5])


def _published(name: str, task: Task, card: Card) -> Rule:
    if name == "swin":
        return _swin(task, card)
    rules = {"vit": _vit, "bit": _bit, "vtab": _vtab}
    return rules[name](task)


def rule_for(name: str, task: Task, card: Card) -> Rule:
    """Returns the published rule of that name, fitted to the weights' preprocessing and to the task's labels."""
    published = _published(name, task, card)
    inputs = card.preprocessing
    settings = {"data.val_crop": inputs.crop, "data.val_squash": inputs.squash, **published.settings}
    settings["data.value_range"] = inputs.value_range
    if task.metric == MAP:
        settings["train.objective"] = "sigmoid"
    if canonical(task.name) in NO_FLIP:
        settings["augment.flip"] = False
    if canonical(task.name) in NO_CROP:
        settings |= {"augment.crop": "none", "data.val_squash": True, "data.val_crop": 1}
    return Rule(settings, published.rates)
