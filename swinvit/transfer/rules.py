"""The fine-tuning rules, as recipe settings."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from swinvit.data.images.decode import BadImage, stored_size
from swinvit.models.adapt import head_classes
from swinvit.models.card import Card
from swinvit.transfer.metrics import MAP
from swinvit.transfer.names import NO_CROP, NO_FLIP, SizeClass, canonical, rule_on, size_class
from swinvit.transfer.tasks import Task

Settings = dict[str, Any]  # by the recipe's dotted keys

SMALL_IMAGE_AREA = 96 * 96  # below which BiT trains at its lower resolution
IMAGENET_CLASSES = 1000
USUAL_SIZE = 224
IMAGES_TO_MEASURE = 32  # at most, for a task's usual area

_SGD: Settings = {"optim.name": "sgd", "optim.momentum": 0.9, "train.batch_size": 512}
_WHOLE_AT_TEST: Settings = {"data.val_squash": True, "data.val_crop": 1}
_DEIT_AUGMENTATION: Settings = {
    "train.label_smoothing": 0.1,
    "augment.randaugment": 9,
    "augment.mixup": 0.8,
    "augment.cutmix": 1.0,
    "augment.erase": 0.25,
}
_LENGTHS: dict[SizeClass, Settings] = {
    "small": {"train.steps": 500, "optim.warmup": "20%"},
    "medium": {"train.steps": 10_000, "optim.warmup": "5%"},
    "large": {"train.steps": 20_000, "optim.warmup": "2.5%"},
}
# The epochs, the learning rate, its layer-wise decay and drop-path.
_MAE_BY_WIDTH = {1280: (50, 4e-3, 0.75, 0.3), 1024: (50, 4e-3, 0.75, 0.2), 0: (100, 2e-3, 0.65, 0.1)}


class Rule(NamedTuple):
    settings: Settings
    rates: list[float]  # the learning rates to choose from
    tests_average: bool = False  # of the weights, in place of the last ones


def _vit(task: Task, card: Card) -> Rule:
    """Follows Dosovitskiy et al. (2021), appendix B.1.1. A task that it does not list goes by its size."""
    size = size_class(len(task.pool))
    settings = {**_SGD, **_LENGTHS[size], "optim.clip": 1.0, "data.image_size": 384}
    rates = [0.003, 0.01, 0.03, 0.06] if size == "large" else [0.001, 0.003, 0.01, 0.03]
    return Rule(settings, rates)


def _vit512(task: Task, card: Card) -> Rule:
    """What that paper's Table 2 adds for ImageNet: larger images, and an average of the weights."""
    settings, rates, _ = _vit(task, card)
    return Rule(settings | {"data.image_size": 512, "train.ema": 0.9999}, rates, tests_average=True)


def _squashed_and_cropped(squashed_side: int, cropped_side: int) -> Settings:
    """BiT's preprocessing."""
    area = (cropped_side / squashed_side) ** 2
    return {"data.image_size": cropped_side, "augment.crop": "shift", "augment.crop_area": area, **_WHOLE_AT_TEST}


def _vtab(task: Task, card: Card) -> Rule:
    settings = _vit(task, card).settings | _squashed_and_cropped(448, 384)
    return Rule(settings | {"train.steps": 2500, "optim.warmup": "8%"}, rates=[0.01])


def _has_small_images(task: Task) -> bool:
    areas = []
    stride = 1 + len(task.pool) // IMAGES_TO_MEASURE
    for data in task.pool.reader.read(task.pool.rows[::stride]):
        with suppress(BadImage):  # training reports it
            areas.append(np.prod(stored_size(data)))
    return bool(np.median(areas) < SMALL_IMAGE_AREA)


def _bit(task: Task, card: Card) -> Rule:
    """Follows the BiT-HyperRule of Kolesnikov et al. (2020)."""
    size = size_class(len(task.pool))
    sides = (160, 128) if _has_small_images(task) else (512, 480)
    settings = {
        **_SGD,
        **_LENGTHS[size],
        **_squashed_and_cropped(*sides),
        "optim.drops": ["40%", "60%", "80%"] if size == "small" else ["30%", "60%", "90%"],
        "optim.schedule": "steps",
        "optim.clip": 0,
        "augment.mixup": 0 if size == "small" else 0.1,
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
        "optim.start_lr": 4e-8,
        "optim.final_lr": 4e-7,
        "data.image_size": 384,
        **_DEIT_AUGMENTATION,
        **_WHOLE_AT_TEST,
        "model.init_head": "mapped" if keeps_head else "zero",
        "model.drop_path": card.config.published_drop_path(),
    }
    return Rule(settings, rates=[4e-5])


def _layerwise(task: Task, card: Card) -> Rule:
    """Our own, with the ViT paper's lengths and the optimiser of Bao et al. (2022)."""
    settings = {
        **_LENGTHS[size_class(len(task.pool))],
        "optim.name": "adamw",
        "optim.weight_decay": 0.05,
        "optim.layer_decay": 0.75,
        "train.batch_size": 512,
        "train.label_smoothing": 0.1,
        "data.image_size": min(USUAL_SIZE, card.preprocessing.size),
        "augment.crop_area": 0.35,
    }
    return Rule(settings, rates=[3e-5, 1e-4, 3e-4, 1e-3])


def _mae(task: Task, card: Card) -> Rule:
    """Follows FINETUNE.md of He et al. (2022). A model goes by the width of their ViT-B, L or H."""
    width = getattr(card.config, "dim", 0)
    epochs, rate, layer_decay, drop_path = next(row for least, row in _MAE_BY_WIDTH.items() if width >= least)
    settings = {
        **_DEIT_AUGMENTATION,
        "optim.name": "adamw",
        "optim.weight_decay": 0.05,
        "optim.layer_decay": layer_decay,
        "optim.clip": 0,
        "optim.warmup": "5 epochs",
        "optim.final_lr": 1e-6,
        "train.epochs": epochs,
        "train.batch_size": 1024,
        "data.image_size": USUAL_SIZE,
        "data.val_crop": 0.875,
        "data.val_squash": False,
        "model.init_pool": "mean",
        "model.drop_path": drop_path if card.config.is_built_in else 0,
    }
    return Rule(settings, rates=[rate])


_RULES = {
    "vit": _vit,
    "vit512": _vit512,
    "bit": _bit,
    "vtab": _vtab,
    "swin": _swin,
    "mae": _mae,
    "layerwise": _layerwise,
}


def rule_that_applies(wanted: str, task: Task) -> str:
    """ImageNet is known by the task's name, or by its size."""
    is_as_large = len(task.classes) == IMAGENET_CLASSES and size_class(len(task.pool)) == "large"
    return wanted if is_as_large else rule_on(task.name, wanted)


def rule_for(name: str, task: Task, card: Card) -> Rule:
    """Returns the rule of that name, fitted to the weights' preprocessing and to the task's labels."""
    published = _RULES[name](task, card)
    inputs = card.preprocessing
    settings = {"data.val_crop": inputs.crop, "data.val_squash": inputs.squash, **published.settings}
    settings["data.value_range"] = inputs.value_range
    settings["data.image_size"] = card.config.nearest_size(settings["data.image_size"])
    if task.metric == MAP:
        settings["train.objective"] = "sigmoid"
    if canonical(task.name) in NO_FLIP:
        settings["augment.flip"] = False
    if canonical(task.name) in NO_CROP:
        settings |= {"augment.crop": "none", **_WHOLE_AT_TEST}
    return published._replace(settings=settings)
