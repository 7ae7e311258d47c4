"""Saying what has been understood of a data set, and refusing labels that can only be an accident."""

import os
from pathlib import Path

import numpy as np

from swinvit.console import say, warn
from swinvit.data.classes import are_synsets
from swinvit.data.dataset import Dataset
from swinvit.data.sources.layouts.asking import explicit_form
from swinvit.errors import UserError

NAMES_SHOWN = 3
MIN_IMAGES_TO_JUDGE = 20
MAX_CLASSES_AN_IMAGE = 0.6  # above this, most classes have one image, as when a column of ids is taken for labels
# Formats that swinvit does not decode, and files that often hold captions or labels.
_WORTH_A_WARNING = {"heic", "heif", "jp2", "jxl", "jfif", "jpe", "dcm", "nii", "npy", "svg", "exr", "cr2", "nef", "dng"}


def used_classes(dataset: Dataset) -> list[str]:
    used = np.union1d(np.flatnonzero(dataset.class_counts), dataset.extra_labels[:, 1])
    return [dataset.class_names[label] for label in used]


def _some_of(names: list[str]) -> str:
    shown = [repr(name) for name in names[:NAMES_SHOWN]]
    if len(names) > NAMES_SHOWN:
        shown.append("...")
    return ", ".join(shown)


def summary_of(dataset: Dataset) -> str:
    classes = used_classes(dataset)
    images = len(dataset) - dataset.skipped
    if classes:
        noun = "class" if len(classes) == 1 else "classes"
        facts = [f"{images:,} images in {len(classes):,} {noun} ({_some_of(classes)})"]
    else:
        facts = [f"{images:,} images without labels"]
    if several := len(np.unique(dataset.extra_labels[:, 0])):
        facts.append(f"{several:,} with several labels")
    if classes and dataset.unlabelled:
        facts.append(f"{dataset.unlabelled:,} without a label")
    if dataset.captions is not None:
        lengths = np.diff(dataset.captions.ends, prepend=0)
        facts.append(f"{np.count_nonzero(lengths):,} with a caption")
    return ", ".join(facts)


def announce(dataset: Dataset, title: str) -> None:
    """Says what the data set holds, and what of its files or fields is not read."""
    say(f"{title}: {dataset.name}, {summary_of(dataset)}.")
    if dataset.skipped:
        say(f"  Left out: {dataset.skipped:,} images whose label is -1.")
    if dataset.unused_fields:
        say(f"  Not read: the fields {', '.join(dataset.unused_fields)}.")
    if dataset.other_files:
        counts = ", ".join(f"{count:,} .{suffix}" for suffix, count in sorted(dataset.other_files.items()))
        say(f"  Not read: files that are no images ({counts}).")
    if unread := sorted(_WORTH_A_WARNING.intersection(dataset.other_files)):
        warn(
            f"{dataset.name} has .{unread[0]} files, which are left out. Convert them to JPEG or PNG, with that suffix."
        )


def _what_to_type(dataset: Dataset) -> str:
    if os.path.isdir(dataset.name) and not dataset.shards:
        return explicit_form(Path(dataset.name))
    return "Check which column or field holds the labels."


def require_no_doubt(dataset: Dataset) -> None:
    if dataset.doubt and not dataset.classes:
        raise UserError(
            f"{dataset.name} has no class folders, and {dataset.doubt}. Give that file, or --label-field none."
        )
    if dataset.doubt:
        raise UserError(
            f"It is not clear what the classes of {dataset.name} are: {dataset.doubt}. {_what_to_type(dataset)}\n"
            f"If {_some_of(dataset.class_names)} really are the classes, write '{dataset.name}#all'."
        )


def require_real_classes(dataset: Dataset, are_known: bool = False, remedy: str = "") -> None:
    """`are_known` is for classes that a list or a model's head vouches for, which may then have one image each."""
    require_no_doubt(dataset)
    classes = used_classes(dataset)
    images = len(dataset) - dataset.skipped
    if len(classes) < 2:
        found = f"only one class, {classes[0]!r}" if classes else "no labels"
        raise UserError(
            f"{dataset.name} has {found}, so there is nothing to tell apart. {_what_to_type(dataset)}{remedy}"
        )
    is_declared = dataset.classes is not None and len(dataset.classes) > len(classes)
    if are_known or is_declared or are_synsets(classes) or images < MIN_IMAGES_TO_JUDGE:
        return
    if len(classes) > MAX_CLASSES_AN_IMAGE * images:
        raise UserError(
            f"{dataset.name} has {len(classes):,} classes ({_some_of(classes)}) for {images:,} images, so those are "
            f"hardly classes. {_what_to_type(dataset)}{remedy}"
        )
