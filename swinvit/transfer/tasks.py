"""Downstream tasks, each opened as training, validation and test rows."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.randomness import hashes, key
from swinvit.data.remote.addresses import describe
from swinvit.data.sampling.selection import lowest_in_class, split_off, usable_rows
from swinvit.data.sampling.splits import Split
from swinvit.data.shards.contents import version_of
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.layouts.asking import explicit_parts
from swinvit.data.sources.layouts.finding import find_layout
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.layouts.published import FLOWERS
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.understanding import announce, require_no_doubt, require_real_classes
from swinvit.data.split_names import role_of
from swinvit.errors import UserError
from swinvit.files import checksum, digest
from swinvit.transfer.downloads import download_task
from swinvit.transfer.metrics import MAP, MEAN_PER_CLASS, TOP1, fits_average_precision
from swinvit.transfer.names import SCORED_PER_CLASS, canonical, held_out_share

UNSPLIT_TEST_SHARE = 0.2  # of data that comes without a test split
VTAB_IMAGES = 1000  # that VTAB-1k allows a task
VTAB_TRAIN_IMAGES = 800  # of those. The rest choose hyper-parameters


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
    def metric(self) -> str:
        if fits_average_precision(self.test, len(self.classes)):
            return MAP
        if self.layout.vtab:
            return TOP1
        if self.layout.metric:
            return self.layout.metric
        return MEAN_PER_CLASS if canonical(self.name) in SCORED_PER_CLASS else TOP1

    @cached_property
    def version(self) -> str:
        """This changes with any image or label of any split. The name counts too, since rules go by it."""
        real = checksum(self.layout.real) if self.layout.real else None
        splits = [split_version(split) for split in (self.pool, self.val, self.test)]
        return digest(self.name, self.classes, real, splits)


def split_version(split: Split) -> str:
    return digest(version_of(split.reader.dataset), split.rows.tobytes())


def _name_and_address(spec: str) -> tuple[str, str]:
    name, equals, address = spec.partition("=")
    if equals and re.fullmatch(r"[^/:]+", name) and not os.path.exists(spec):
        return name, address
    if parts := explicit_parts(spec):
        first_part = next(iter(parts.values()))
        folder = Path(describe(first_part)).absolute().parent
        return folder.name or "task", spec
    path = Path(describe(spec).rstrip("/"))
    if role_of(path.stem) in ("test", "val") and path.parent.name:
        return f"{path.parent.name}-{path.stem}", spec  # "test" alone would not say which task it is
    return path.name, spec


def names_and_addresses(specs: Sequence[str]) -> dict[str, str]:
    """Each spec is `NAME=PATH`, `NAME=download`, or a path alone."""
    addresses: dict[str, str] = {}
    for name, address in map(_name_and_address, specs):
        if name in addresses:
            raise UserError(f"Two tasks are called {name}. Tell them apart with NAME=PATH.")
        addresses[name] = address
    return addresses


def layout_of(name: str, address: str, fields: Fields = Fields()) -> Layout:
    if address == "download":
        address = str(download_task(canonical(name)))
    return find_layout(address, fields)


def _rows_among(pool: Dataset, val: Dataset) -> np.ndarray:
    """Returns the rows of the pool whose files the validation split names too."""
    if pool.files is None or val.files is None:
        return np.empty(0, np.int64)
    wanted = set(val.files)
    return np.flatnonzero([path in wanted for path in pool.files])


def _drawn_split(dataset: Dataset, rows: np.ndarray, per_class: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the training and test rows of data that comes without a split."""
    if per_class is None:
        return split_off(dataset, rows, UNSPLIT_TEST_SHARE, seed=0)
    labels = dataset.samples["label"][rows]
    quotas = np.minimum(per_class, np.bincount(labels) - 1).clip(1)  # a class of two or more keeps a test image
    for_training = lowest_in_class(labels, hashes(key(0, "train"), rows), quotas)
    return rows[for_training], rows[~for_training]


def _open_pool(name: str, layout: Layout) -> Dataset:
    if layout.pool is None:
        raise UserError(f"The task {name} has no training split, which transfer needs. `swinvit evaluate` does not.")
    return open_source(layout.pool)


def split_task(name: str, layout: Layout, pool: Dataset) -> Task:
    """Makes the task's splits, with no judgement of whether its classes make sense."""
    pool_reader = Reader(pool)
    dataset = pool_reader.dataset
    rows = usable_rows(dataset)
    test_reader = Reader(open_source(layout.test)) if layout.test else pool_reader
    class_count = max(len(dataset.class_counts), len(test_reader.dataset.class_counts))
    classes = dataset.classes or [str(label) for label in range(class_count)]

    def split(reader: Reader, rows: np.ndarray | None = None) -> Split:
        return Split.of(reader, classes, f"the training split of {name}", rows)

    split(pool_reader, rows[:0])  # refuses missing labels before they are used
    test_rows = None
    if layout.test is None:
        rows, test_rows = _drawn_split(dataset, rows, layout.train_per_class)
    if layout.val is None:
        train_rows, val_rows = split_off(dataset, rows, held_out_share(name, len(rows)), seed=1)
        val = split(pool_reader, val_rows)
    else:
        val_dataset = open_source(layout.val)
        val_rows = _rows_among(dataset, val_dataset)
        train_rows = np.setdiff1d(rows, val_rows)
        val = split(pool_reader, val_rows) if len(val_rows) else split(Reader(val_dataset))
    return Task(
        name,
        layout,
        classes,
        pool=split(pool_reader, rows),
        train=split(pool_reader, train_rows),
        val=val,
        test=split(test_reader, test_rows),
    )


def open_task(name: str, layout: Layout) -> Task:
    layout.require_clear()
    pool = _open_pool(name, layout)
    if not pool.unlabelled:
        require_real_classes(pool)
    if layout.test is None and layout.unlabelled and layout.pool:
        form = shlex.quote(f"{name}=train:{layout.pool.name}")
        raise UserError(f"The test images of the task {name} have no labels. To test on drawn training images: {form}")
    task = split_task(name, layout, pool)
    require_no_doubt(task.test.reader.dataset)
    if not len(task.test):
        raise UserError(f"No test image of the task {name} has a label. Give another split as test:PATH.")
    return task


def open_tasks(specs: Sequence[str]) -> list[Task]:
    return [open_task(name, layout_of(name, address)) for name, address in names_and_addresses(specs).items()]


def announce_task(task: Task) -> None:
    """Says what has been understood of it, before any work."""
    splits = {"Training": task.pool, "Validation": task.val, "Test": task.test}
    say(f"Task {task.name}: {task.layout.kind}, scored by {task.metric}.")
    for title, split in splits.items():
        if split is task.pool or split.reader is not task.pool.reader:
            announce(split.reader.dataset, f"  {title}")
        else:
            how = "listed" if split is task.val and task.layout.val else "drawn with a fixed seed"
            say(f"  {title}: {len(split):,} of those images are held out, {how}.")


def as_google_splits_it(task: Task) -> Task:
    """The ViT and BiT papers train on the official training split of Flowers alone, and hold out a tenth of that."""
    if task.layout.kind != FLOWERS:
        return task
    rows = split_off(task.pool.reader.dataset, task.train.rows, held_out_share("flowers102", len(task.train)), seed=1)
    train, val = (task.train.take(task.train.rows.searchsorted(each)) for each in rows)
    return replace(task, pool=task.train, train=train, val=val)


def as_vtab(task: Task) -> Task:
    """Draws VTAB's numbers of training images with a fixed seed, for a task that does not come with VTAB's lists."""
    if task.layout.vtab or len(task.pool) <= VTAB_IMAGES:
        return task
    chosen = np.argsort(hashes(key(0, "vtab"), task.pool.rows))[:VTAB_IMAGES]
    return replace(
        task,
        pool=task.pool.take(np.sort(chosen)),
        train=task.pool.take(np.sort(chosen[:VTAB_TRAIN_IMAGES])),
        val=task.pool.take(np.sort(chosen[VTAB_TRAIN_IMAGES:])),
    )
