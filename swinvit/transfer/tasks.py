"""Downstream tasks in the layouts that people download, each opened as train, validation and test rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from swinvit.data.addresses import describe
from swinvit.data.contents import version_of
from swinvit.data.corpus import HOLDOUT, Split
from swinvit.data.dataset import IMAGE_EXTENSIONS, Dataset
from swinvit.data.folders import SPLIT_NAMES, SPLITS, read_list
from swinvit.data.randomness import hashes, key
from swinvit.data.reader import Reader
from swinvit.data.selection import split_off, usable_rows
from swinvit.data.sources import is_packed, open_dataset
from swinvit.errors import UserError
from swinvit.files import checksum, digest, read_json, read_lines
from swinvit.transfer.archives import convert_cifar, converted_folder, download_task, write_list
from swinvit.transfer.names import canonical, held_out_share

UNSPLIT_TEST_SHARE = 0.2


@dataclass(frozen=True)
class Layout:
    """Where a task's images are. With no `test`, `train` holds all of them."""

    train: str | None
    test: str | None = None
    val: str | None = None  # its images may be among those of `train`
    vtab: bool = False
    real: Path | None = None
    root: Path | None = None  # where the splits were picked by their names, and other things may lie


def _pets(root: Path) -> Layout:
    lists = [root / "annotations" / f"{split}.txt" for split in ("trainval", "test")]
    folder, written = converted_folder(*lists), []
    for path in lists:
        names = [line.split()[0] for _, line in read_lines(path) if not line.startswith("#")]
        written.append(
            write_list(
                folder / f"{path.stem}.csv", ((root / "images" / f"{n}.jpg", n.rpartition("_")[0]) for n in names)
            )
        )
    return Layout(*written)  # type: ignore[arg-type]


def _flowers(root: Path) -> Layout:
    from scipy.io import loadmat

    folder, ids = converted_folder(root / "setid.mat", root / "imagelabels.mat"), loadmat(root / "setid.mat")
    labels = loadmat(root / "imagelabels.mat")["labels"].ravel()

    def listed(name: str, *keys: str) -> str:
        numbers = sorted(int(number) for key in keys for number in ids[key].ravel())
        rows = ((root / "jpg" / f"image_{n:05d}.jpg", f"flower{labels[n - 1]:03d}") for n in numbers)
        return write_list(folder / f"{name}.csv", rows)

    return Layout(listed("trainval", "trnid", "valid"), listed("test", "tstid"), listed("val", "valid"))


def _holds_images(folder: Path) -> bool:
    return folder.is_dir() and any(entry.suffix[1:].lower() in IMAGE_EXTENSIONS for entry in folder.iterdir())


def find_layout(address: str) -> Layout:
    root = Path(address).expanduser()
    inner = [root / name for name in ("cifar-10-batches-py", "cifar-100-python", "oxford-iiit-pet", "flowers-102")]
    root = next(filter(Path.is_dir, inner), root) if not (root / "train").is_dir() else root
    cifar_parts = ("test_batch", "test_batch.bin", "meta", "fine_label_names.txt")
    if (re.fullmatch(r"cifar-10+-.*\.(tar\.gz|tgz)", root.name) and root.is_file()) or any(
        (root / n).is_file() for n in cifar_parts
    ):
        return Layout(*convert_cifar(root))
    if not root.is_dir():
        return Layout(address)
    if (root / "train800val200.txt").exists():
        return Layout(str(root / "train800val200.txt"), str(root / "test.txt"), str(root / "val200.txt"), vtab=True)
    if (root / "annotations" / "trainval.txt").exists():
        return _pets(root)
    if (root / "setid.mat").exists():
        return _flowers(root)
    if is_packed(root):
        return Layout(str(root), str(root / HOLDOUT) if (root / HOLDOUT).is_dir() else None, root=root)
    entries = {re.sub(r"\.(csv|tsv|txt)$", "", e.name.lower()): str(e) for e in sorted(root.iterdir(), reverse=True)}
    if any(name not in SPLITS and _holds_images(Path(entry)) for name, entry in entries.items()):
        # Class folders, of which one may be called "train", as in CIFAR-100.
        entries = {name: entry for name, entry in entries.items() if not _holds_images(Path(entry))}
    if "_info.json" in entries:
        entries = {name: f"{root}#{name}" for name in read_json(root / "_info.json").get("splits", {})}
    train, test, val = (
        next(filter(None, map(entries.get, SPLIT_NAMES[role])), None) for role in ("train", "test", "val")
    )
    near = [root, root.parent] if root.name.lower() in SPLITS else [root]
    real = next((folder / "real.json" for folder in near if (folder / "real.json").exists()), None)
    if val and (not test or real or "ILSVRC" in root.name.upper() or root.name.lower().startswith("imagenet")):
        test, val = val, None  # ImageNet's test set has no public labels
    return Layout(train, test, val, real=real, root=root) if train or test else Layout(address, real=real)


def real_labels(path: Path, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """ReaL's labels (Beyer et al., 2020) for each row, padded with -1. They are listed in file-name order."""
    listed, labels = read_json(path), []
    for row in rows.tolist():
        if not (match := re.search(r"val_(\d{8})", dataset.keys[row])) or not 0 < int(match[1]) <= len(listed):
            raise UserError(
                f"{path} goes by ImageNet's file names, and {dataset.keys[row]} is not one. Keep those names."
            )
        labels.append(listed[int(match[1]) - 1])
    width = max(1, *map(len, labels))
    return np.array([[*row, *[-1] * (width - len(row))] for row in labels])


@dataclass(frozen=True)
class Task:
    name: str
    layout: Layout
    classes: list[str]
    pool: Split  # all that may be trained on
    train: Split  # the pool less `val`
    val: Split  # for choosing hyper-parameters
    test: Split

    @cached_property
    def version(self) -> str:
        """Changes with any image or label of any split. The name counts too, since it decides the metric."""
        real = checksum(self.layout.real) if self.layout.real else None
        return digest(self.name, self.classes, real, [split_version(each) for each in (self.pool, self.val, self.test)])


def split_version(split: Split) -> str:
    return digest(version_of(split.reader.dataset), split.rows.tobytes())


def _name_and_address(spec: str) -> tuple[str, str]:
    name, equals, address = spec.partition("=")
    if equals and re.fullmatch(r"[^/:]+", name) and not Path(spec).exists():
        return name, address
    path = Path(describe(spec).rstrip("/"))
    generic = path.stem.lower() in ("test", "val", "validation") and path.parent.name
    return f"{path.parent.name}-{path.stem}" if generic else path.name, spec


def names_and_addresses(specs: Sequence[str]) -> dict[str, str]:
    """Each spec is `NAME=PATH`, `NAME=download`, or a path alone."""
    addresses: dict[str, str] = {}
    for name, address in map(_name_and_address, specs):
        if name in addresses:
            raise UserError(f"Two tasks are called {name}. Tell them apart with NAME=PATH.")
        addresses[name] = address
    return addresses


def layout_of(name: str, address: str) -> Layout:
    return find_layout(str(download_task(canonical(name))) if address == "download" else address)


def parse_all(specs: Sequence[str]) -> list[tuple[str, Layout]]:
    return [(name, layout_of(name, address)) for name, address in names_and_addresses(specs).items()]


def parse(spec: str) -> tuple[str, Layout]:
    return parse_all([spec])[0]


def _rows_among(pool: Dataset, address: str) -> np.ndarray | None:
    """Where a validation list names images of the pool, their rows."""
    if pool.files is None or not Path(address).is_file():
        return None
    rows = np.flatnonzero(np.isin(list(pool.files), read_list(Path(address))[0]))
    return rows if len(rows) else None


def open_task(name: str, layout: Layout) -> Task:
    if layout.train is None:
        raise UserError(f"The task {name} has no training split, which transfer needs. `swinvit evaluate` does not.")
    reader = Reader(open_dataset(layout.train))
    dataset, rows = reader.dataset, usable_rows(reader.dataset)
    tested = Reader(open_dataset(layout.test, "val")) if layout.test else reader
    classes = dataset.classes or [str(n) for n in range(max(len(r.dataset.class_counts) for r in (reader, tested)))]

    def split(of: Reader, rows: np.ndarray | None = None) -> Split:
        return Split.of(of, classes, f"the training split of {name}", rows)

    split(reader, rows[:0])  # refuses missing labels before they are used
    test_rows = None
    if layout.test is None:
        rows, test_rows = split_off(dataset, rows, UNSPLIT_TEST_SHARE, seed=0)
    if layout.val is None:
        train_rows, val_rows = split_off(dataset, rows, held_out_share(name, len(rows)), seed=1)
        val = split(reader, val_rows)
    elif (among := _rows_among(dataset, layout.val)) is not None:
        train_rows, val = np.setdiff1d(rows, among), split(reader, among)
    else:
        train_rows, val = rows, split(Reader(open_dataset(layout.val, "val")))
    return Task(name, layout, classes, split(reader, rows), split(reader, train_rows), val, split(tested, test_rows))


def as_vtab(task: Task) -> Task:
    """A seeded 800 and 200 of the training images, for a task that does not come with VTAB's lists."""
    if task.layout.vtab or len(task.pool) <= 1000:
        return task
    chosen = np.argsort(hashes(key(0, "vtab"), task.pool.rows))[:1000]
    pool, train, val = (task.pool.take(np.sort(part)) for part in (chosen, chosen[:800], chosen[800:]))
    return replace(task, pool=pool, train=train, val=val)
