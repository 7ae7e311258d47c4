"""The published fine-tuning protocols, as recipe settings."""

from contextlib import suppress
from typing import Any

import numpy as np

from swinvit.data.images.decode import BadImage, stored_size
from swinvit.models.adapt import head_classes
from swinvit.models.card import Card
from swinvit.transfer.metrics import MAP
from swinvit.transfer.names import NO_CROP, NO_FLIP, canonical
from swinvit.transfer.tasks import Task

Rule = tuple[dict[str, Any], list[float]]  # settings, and the learning rates to choose from
_SGD = {"optim.name": "sgd", "optim.momentum": 0.9, "train.batch_size": 512}


def _size_class(task: Task) -> int:
    return 0 if len(task.pool) < 20_000 else 1 if len(task.pool) < 500_000 else 2


def _vit(task: Task, card: Card) -> Rule:
    """Dosovitskiy et al. (2021), appendix B.1.1. A task that it does not list goes by its size."""
    steps, warmup = [(500, "20%"), (10_000, "5%"), (20_000, "2.5%")][_size_class(task)]
    settings = _SGD | {"train.steps": steps, "optim.warmup": warmup, "optim.clip": 1.0, "data.image_size": 384}
    return settings, [0.003, 0.01, 0.03, 0.06] if steps == 20_000 else [0.001, 0.003, 0.01, 0.03]


def _vtab(task: Task, card: Card) -> Rule:
    return _vit(task, card)[0] | {"train.steps": 2500, "optim.warmup": "8%"}, [0.01]


def _has_small_images(task: Task) -> bool:
    areas = []
    for data in task.pool.reader.read(task.pool.rows[:: 1 + len(task.pool) // 32]):
        with suppress(BadImage):  # training reports it
            areas.append(np.prod(stored_size(data)))
    return bool(np.median(areas) < 96 * 96)


def _bit(task: Task, card: Card) -> Rule:
    """The BiT-HyperRule of Kolesnikov et al. (2020)."""
    size = _size_class(task)
    squashed, cropped = (160, 128) if _has_small_images(task) else (512, 480)
    schedule = {
        "train.steps": [500, 10_000, 20_000][size],
        "optim.warmup": ["20%", "5%", "2.5%"][size],
        "optim.drops": ["30%", "60%", "90%"] if size else ["40%", "60%", "80%"],
        "optim.schedule": "steps",
        "optim.clip": 0,
    }
    images = {"data.image_size": cropped, "augment.crop": "shift", "augment.crop_area": (cropped / squashed) ** 2}
    return _SGD | schedule | images | {
        "augment.mixup": 0.1 if size else 0,
        "data.val_squash": True,
        "data.val_crop": 1,
    }, [0.003]


def _swin(task: Task, card: Card) -> Rule:
    """22K to 1K of Liu et al. (2021), with the augmentation of their pretraining."""
    known = set(head_classes(card) or ())
    mapped = 2 * len(known.intersection(task.classes)) > len(task.classes) and not task.classes[0].isdecimal()
    settings = {"optim.name": "adamw", "optim.weight_decay": 1e-8, "optim.clip": 5.0, "optim.warmup": "16.67%"}
    settings |= {"train.epochs": 30, "train.batch_size": 1024, "train.label_smoothing": 0.1, "data.image_size": 384}
    settings |= {"augment.randaugment": 9, "augment.mixup": 0.8, "augment.cutmix": 1.0, "augment.erase": 0.25}
    settings |= {"data.val_squash": True, "data.val_crop": 1, "model.init_head": "mapped" if mapped else "zero"}
    return settings | {"model.drop_path": card.config.published_drop_path()}, [4e-5]


def rule_for(name: str, task: Task, card: Card) -> Rule:
    settings, rates = {"vit": _vit, "bit": _bit, "swin": _swin, "vtab": _vtab}[name](task, card)
    inputs = card.preprocessing
    settings = {"data.val_crop": inputs.crop, "data.val_squash": inputs.squash} | settings
    settings["data.value_range"] = inputs.value_range
    if task.metric == MAP:
        settings["train.objective"] = "sigmoid"
    if canonical(task.name) in NO_FLIP:
        settings["augment.flip"] = False
    if canonical(task.name) in NO_CROP:
        settings |= {"augment.crop": "none", "data.val_squash": True, "data.val_crop": 1}
    return settings, rates
