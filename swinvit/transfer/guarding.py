"""What pretraining must not see of a task: every image that could be a test image, or choose a hyper-parameter."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swinvit.data.addresses import SHARD_SUFFIXES
from swinvit.data.dataset import Dataset
from swinvit.data.folders import IMAGE_SUFFIXES, LIST_SUFFIXES, first_file_under
from swinvit.data.sources import is_packed, open_dataset
from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.transfer.tasks import Layout, layout_of, names_and_addresses, open_task

GuardedImages = dict[str, tuple[Dataset, np.ndarray]]
ARCHIVE_SUFFIXES = (".zip", ".gz", ".tgz", ".parquet", ".h5", ".npz")
_FOR_TRAINING = re.compile(r"train|unlabel", re.IGNORECASE)
_FOR_TESTING = re.compile(r"(?<![a-z])(test|val|eval|dev(?!kit)|hold)", re.IGNORECASE)


def _could_hold_test_images(entry: Path, layout: Layout) -> bool:
    """Where the splits are lists, a folder is where their images lie, unless its name says otherwise."""
    by_lists, is_named_so = Path(layout.train or layout.test or "").is_file(), bool(_FOR_TESTING.search(entry.name))
    if entry.name.startswith((".", "__MACOSX")) or _FOR_TRAINING.match(entry.name):
        return False
    if entry.is_dir():
        return (is_named_so or not by_lists) and first_file_under(entry, IMAGE_SUFFIXES + SHARD_SUFFIXES) is not None
    suffix = entry.suffix.lower()
    if is_named_so and suffix in ARCHIVE_SUFFIXES and layout.test is None:
        raise UserError(f"{entry} may hold test images, and swinvit cannot read it. Unpack it, or move it away.")
    return is_named_so and (suffix == ".tar" or (by_lists and suffix in LIST_SUFFIXES))


def _other_splits(layout: Layout) -> dict[str, str]:
    """What a task's folder holds besides the splits that swinvit would use, by name."""
    if layout.root is None:
        return {}
    root, used = layout.root, (layout.train, layout.val, layout.test)
    found = {entry.name: str(entry) for entry in sorted(root.iterdir()) if entry.is_dir() or not is_packed(root)}
    if (root / "_info.json").exists() and not is_packed(root):
        splits = read_json(root / "_info.json").get("splits", {})
        found = {split: f"{root}#{split}" for split in splits if not _FOR_TRAINING.match(split)}
        return {name: address for name, address in found.items() if address not in used}
    return {
        name: address
        for name, address in found.items()
        if address not in used and _could_hold_test_images(Path(address), layout)
    }


def _whole(address: str) -> tuple[Dataset, np.ndarray]:
    dataset = open_dataset(address, "val")
    return dataset, np.arange(len(dataset))


def guarded_in(name: str, address: str, corpus: Dataset | None = None) -> GuardedImages:
    """`corpus` is the pretraining data, which is no test set for lying in the task's folder."""
    layout, found = layout_of(name, address), GuardedImages()
    if layout.train and layout.test:
        task = open_task(name, layout)
        found[name] = task.test.reader.dataset, task.test.rows
        found[f"{name}:val"] = task.val.reader.dataset, task.val.rows
    else:
        found[name] = _whole(layout.test or layout.train or address)
        if layout.val:
            found[f"{name}:val"] = _whole(layout.val)
    for split, other in _other_splits(layout).items():
        dataset, rows = _whole(other)
        is_corpus = corpus is not None and Path(dataset.name).resolve() == Path(corpus.name).resolve()
        if not is_corpus:
            found[f"{name}:{split}/" if f"{name}:{split}" in found else f"{name}:{split}"] = dataset, rows
    return found


def guarded_images(specs: Sequence[str]) -> GuardedImages:
    addresses = names_and_addresses(specs)
    return {title: images for name in addresses for title, images in guarded_in(name, addresses[name]).items()}
