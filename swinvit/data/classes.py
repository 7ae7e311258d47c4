"""Class lists: reading them, ordering them, and matching one to another by name."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from swinvit.data.dataset import SKIPPED, UNLABELLED, Dataset
from swinvit.data.fields import option_for
from swinvit.data.remote.addresses import is_remote
from swinvit.data.synsets import synsets_for
from swinvit.errors import UserError
from swinvit.files import digest, read_lines

CLASS_FILES = ("classes.txt", "classnames.txt")
_SYNSET = re.compile(r"n\d{8}")
RELEASES = {
    21841: "ImageNet-21K fall11",
    21843: "ImageNet-21K fall11, Google's list",
    21842: "ImageNet-21K fall11, Microsoft's list",
    19167: "ImageNet-21K winter21",
    11221: "ImageNet-21K-P fall11",
    10450: "ImageNet-21K-P winter21",
    11821: "timm's ImageNet-12k",
    1000: "ImageNet-1K",
}


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sorts alphabetically, except that folders named 0 to 11 keep their numbers."""
    names = set(names)
    if all(map(str.isdecimal, names)):
        return sorted(names, key=lambda name: (int(name), name))
    return sorted(names)


def _class_name(line: str) -> str:
    """In `n01440764 tench, Tinca tinca` the synset is the name."""
    synset = re.match(r"[nN]\d{8}\b", line)
    return synset[0].lower() if synset else line


def read_classes(path: Path, unique: bool = True) -> list[str]:
    """Reads a file that has one name a line."""
    names = [_class_name(line) for _, line in read_lines(path)]
    if not names:
        raise UserError(f"{path} lists no class. Write one name a line.")
    strays = [name for name in names if not _SYNSET.fullmatch(name)]
    if len(strays) == 1 and len(names) > 2:
        stray = strays[0]
        raise UserError(f"{path}: {stray!r} is the one line that is not a synset. If it is a heading, remove it.")
    if unique and (repeated := [name for name, count in Counter(names).items() if count > 1]):
        raise UserError(f"{path} lists {repeated[0]!r} twice. Give each class a name of its own.")
    return names


def class_list_beside(address: str) -> Path | None:
    """`pack` leaves its class list beside the shards, and CLIP_benchmark one folder up."""
    if is_remote(address):
        return None
    folder = Path(address).parent
    lists = [folder / name for name in CLASS_FILES] + [folder.parent / "classnames.txt"]
    return next(filter(Path.exists, lists), None)


def class_lists_beside(addresses: Sequence[str]) -> list[Path | None]:
    """Returns the list of each shard. Shards from several folders may each have another."""
    by_folder = {os.path.dirname(address): address for address in addresses}
    lists = {folder: class_list_beside(address) for folder, address in by_folder.items()}
    return [lists[os.path.dirname(address)] for address in addresses]


def classes_beside(addresses: Sequence[str]) -> list[list[str] | None]:
    lists = class_lists_beside(addresses)
    names = {path: read_classes(path, unique=False) for path in set(lists) if path}
    return [names[path] if path else None for path in lists]


def lists_digest(addresses: Sequence[str]) -> str | None:
    """Returns one digest for all the class lists beside these shards."""
    digests = list(map(list_digest, dict.fromkeys(class_lists_beside(addresses))))
    return digests[0] if len(set(digests)) == 1 else digest(digests)


def list_digest(path: Path | str | None) -> str | None:
    """Returns a digest of what a list says, however it is spaced."""
    if not path:
        return None
    return digest([line for _, line in read_lines(Path(path))])


def are_synsets(names: list[str]) -> bool:
    return all(_SYNSET.fullmatch(name) for name in names)


def release_of(dataset: Dataset) -> str | None:
    """ImageNet's release is told by the number of classes, which differs between all of them."""
    return RELEASES.get(len(dataset.class_names)) if are_synsets(dataset.classes or []) else None


def with_labels(dataset: Dataset, names: list[str]) -> Dataset:
    """Returns the same images, each in the class of that name."""
    classes = sort_classes(names)
    number = {name: label for label, name in enumerate(classes)}
    samples = dataset.samples.copy()
    samples["label"] = [number[name] for name in names]
    fingerprint = digest(dataset.fingerprint, samples["label"].tobytes(), classes)
    counts = np.bincount(samples["label"])
    return replace(
        dataset,
        fingerprint=fingerprint,
        samples=samples,
        classes=classes,
        class_counts=counts,
        unlabelled=0,
        doubt=None,
    )


def without_labels(dataset: Dataset) -> Dataset:
    samples = dataset.samples.copy()
    samples["label"] = UNLABELLED
    return replace(
        dataset,
        fingerprint=digest(samples.tobytes(), None),
        samples=samples,
        classes=None,
        class_counts=dataset.class_counts[:0],
        extra_labels=dataset.extra_labels[:0],
        unlabelled=len(dataset),
        skipped=0,
        doubt=None,
    )


def require_labels(dataset: Dataset) -> None:
    if dataset.unlabelled:
        row = int(np.argmax(dataset.samples["label"] < SKIPPED))
        unread = f" Its samples also have {', '.join(dataset.unused_fields)}." if dataset.unused_fields else ""
        raise UserError(
            f"{dataset.unlabelled:,} of the {len(dataset):,} samples in {dataset.name} have no label, such as "
            f"{dataset.where(row)}.{unread} Name the field that holds it with {option_for('label')}, or "
            "put each class in a folder of its own. To leave such samples out, give them the label -1."
        )


def check_range(dataset: Dataset, count: int, owner: str) -> None:
    if len(dataset.class_counts) > count:
        beyond = np.flatnonzero(dataset.samples["label"] >= count)
        if not len(beyond):
            extra_rows, extra_labels = dataset.extra_labels.T
            beyond = extra_rows[extra_labels >= count]
        row = int(beyond[0])
        raise UserError(
            f"{dataset.where(row)} has the label {dataset.labels(np.array([row])).max()}, but {owner} has only "
            f"{count} classes, numbered from 0. Use the class list that the data was written with."
        )


def label_map(dataset: Dataset, classes: list[str], owner: str) -> np.ndarray:
    """Returns, for each label of `dataset`, the number that its class has in `classes`."""
    require_labels(dataset)
    if dataset.classes is None:
        check_range(dataset, len(classes), owner)
        return np.arange(len(classes))
    if dataset.classes == classes:
        return np.arange(len(classes))
    number = {name: label for label, name in enumerate(synsets_for(classes) or classes)}
    own = synsets_for(dataset.classes) or dataset.classes
    if not number.keys() & own:  # a few of ImageNet's English names, which `synsets_for` does not take for its list
        number = {name: label for label, name in enumerate(classes)}
    if all(map(str.isdecimal, [*own, *classes])) and not set(own) <= set(classes):  # 00007 is 7
        number = {str(int(name)): label for label, name in enumerate(classes)}
        own = [str(int(name)) for name in own]
    used = {*np.flatnonzero(dataset.class_counts), *dataset.extra_labels[:, 1]}
    if unknown := [name for label, name in enumerate(own) if name not in number and label in used]:
        raise UserError(
            f"{len(unknown)} classes of {dataset.name}, such as {unknown[0]!r}, are not among the {len(classes)} of "
            f"{owner}, which begin {classes[0]!r}. Use the same names. Where the labels are only numbers, name "
            "them in order with data.classes or --classes."
        )
    return np.array([number.get(name, -1) for name in own])


def _first_difference(listed: list[str], own: list[str]) -> str:
    for label, (listed_name, own_name) in enumerate(zip(listed, own)):
        if listed_name != own_name:
            return f"its class {label} is {listed_name!r} and the data's {own_name!r}"
    return f"it has {len(listed)} classes and the data {len(own)}"


def training_classes(dataset: Dataset, listed: str | None) -> list[str]:
    require_labels(dataset)
    if listed is None:
        return dataset.class_names
    classes = read_classes(Path(listed).expanduser())
    if dataset.classes is not None and dataset.classes != classes:
        difference = _first_difference(classes, dataset.classes)
        raise UserError(f"{listed} is not the class list of {dataset.name}: {difference}. Unset data.classes.")
    check_range(dataset, len(classes), listed)
    return classes
