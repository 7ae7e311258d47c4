"""Which data sets a recipe's address names, and the one list of classes that they are trained with."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swinvit.console import warn
from swinvit.data.classes import label_map, read_classes, require_labels, sort_classes, training_classes
from swinvit.data.dataset import Dataset
from swinvit.data.remote.addresses import SHARD_SUFFIXES, describe, expand, is_remote
from swinvit.data.synsets import synsets_for
from swinvit.errors import UserError
from swinvit.recipe.schema import Address


def _names_shards(address: str) -> bool:
    if "#" in address and os.path.exists(os.path.expanduser(address.rpartition("#")[0])):
        return False
    return all(is_remote(place) or place.lower().endswith(SHARD_SUFFIXES) for place in expand(address))


def _holds_no_shards(address: str) -> bool:
    folder = Path(address.strip()).expanduser()
    return folder.is_dir() and not any(name.lower().endswith(SHARD_SUFFIXES) for name in os.listdir(folder))


def sources_in(address: Address, weights: Sequence[float] | None = None) -> list[Address]:
    """Shards are parts of one data set, however they are listed, unless they are given weights."""
    entries = [entry for entry in address.split("::") if entry.strip()] if isinstance(address, str) else address
    if weights and len(weights) != len(entries):
        raise UserError(f"data.weights has {len(weights)} numbers for the {len(entries)} of {describe(address)}.")
    if len(entries) < 2:
        return [entries[0] if entries else address]
    if isinstance(address, str):
        is_mixture = any(map(_holds_no_shards, entries))
    else:
        is_mixture = not all(map(_names_shards, entries))
    return list(entries) if weights or is_mixture else [address]


def _has_only_numbers(dataset: Dataset) -> bool:
    return all(name.isdecimal() for name in dataset.classes or [])


def warn_of_numbers_from_several_places(dataset: Dataset, address: Address) -> None:
    entries = address.split("::") if isinstance(address, str) else address
    folders = {os.path.dirname(shard.address) for shard in dataset.shards}
    if len(entries) > 1 and len(folders) > 1 and dataset.classes is None:
        warn(
            f"The shards of {dataset.name} are read as one data set, in which a label's number means the same class "
            "everywhere. If they are different data sets, put each one's classes.txt beside its shards."
        )


def joined_classes(datasets: Sequence[Dataset], listed: str | None) -> list[str]:
    """`listed` is the file that data.classes names."""
    if len(datasets) == 1:
        return training_classes(datasets[0], listed)
    for dataset in datasets:
        require_labels(dataset)
    if listed:
        return read_classes(Path(listed).expanduser())
    if numbered := next(filter(_has_only_numbers, datasets), None):
        raise UserError(
            f"The labels of {numbered.name} are numbers, which cannot be matched to the classes of the other sources. "
            "Name them with `swinvit pack --classes`. Or, if a number means the same class in all sources, list those "
            "classes in a file and give it as data.classes."
        )
    first = datasets[0].class_names
    if all(dataset.classes == first for dataset in datasets):
        return first
    names = []
    for dataset in datasets:
        names += synsets_for(dataset.class_names) or dataset.class_names
    return sort_classes(names)


def renumbering(dataset: Dataset, classes: list[str]) -> np.ndarray:
    """Returns the mixture's label for each of a source's labels."""
    if dataset.classes and _has_only_numbers(dataset) and not set(dataset.classes) <= set(classes):
        numbers = np.array(list(map(int, dataset.classes)))
        if numbers.max() < len(classes):
            return numbers
    return label_map(dataset, classes, "data.classes")
