"""A recipe's data, opened and checked: everything about it that can be refused before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swinvit.data import order
from swinvit.data.cache import ShardCache
from swinvit.data.classes import label_map, training_classes
from swinvit.data.contents import Contents
from swinvit.data.dataset import Dataset
from swinvit.data.exclusions import Guarded, other_data
from swinvit.data.mixing import require_mixing
from swinvit.data.reader import Reader
from swinvit.data.selection import Selection, exclusion_lists, select, usable_rows
from swinvit.data.sources import is_packed, open_dataset
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.recipe.schedule import Schedule
from swinvit.recipe.schema import Recipe

HOLDOUT = "val"  # the folder that `pack --holdout` adds


@dataclass(frozen=True)
class Split:
    """Some rows of a data set, with their labels in the numbering of a given class list."""

    reader: Reader
    rows: np.ndarray
    labels: np.ndarray  # [rows, most labels], padded with -1

    @classmethod
    def of(cls, reader: Reader, classes: list[str], owner: str, rows: np.ndarray | None = None) -> "Split":
        rows = usable_rows(reader.dataset) if rows is None else rows.astype(np.int64)
        renumber = np.append(label_map(reader.dataset, classes, owner), -1)
        return cls(reader, rows, renumber[reader.dataset.labels(rows)])

    def take(self, which: np.ndarray) -> "Split":
        return Split(self.reader, self.rows[which], self.labels[which])

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Corpus:
    recipe: Recipe
    reader: Reader
    classes: list[str]
    selection: Selection
    order: order.Order
    schedule: Schedule
    val: Split | None
    # Both are for the run's record, so they are found only where the data is opened with its checks.
    contents: str | None = None  # None too where it would take reading a large data set for nothing else
    clean_against: Sequence[Guarded] = ()

    @property
    def dataset(self) -> Dataset:
        return self.reader.dataset

    def identity(self) -> dict[str, Any]:
        """What must not change under a run. Paths are left out, so that data can move."""
        return {
            "data fingerprint": self.dataset.fingerprint,
            "images": self.contents,
            "samples to train on": self.order.size,
            "class list": digest(self.classes),
            "excluded samples": self.selection.exclusion_digest if self.selection.excluded else None,
            "order version": order.VERSION,
        }

    def check_cache(self, nodes: int) -> None:
        cache, shards = self.reader.cache, self.dataset.shards
        if shards and cache.serves(shards[0]):
            sizes = list({shard.address: shard.size for shard in shards}.values())
            needed = min(sum(sizes), 2 * -(-self.order.lanes // nodes) * max(sizes))
            if needed > cache.max_bytes:
                raise UserError(
                    f"Each node's lanes keep up to {needed / 1e9:.3g} GB of shards in use, more than data.cache_gb. "
                    "Raise it, use more nodes, or lower data.lanes."
                )


def _validation(recipe: Recipe, reader: Reader, classes: list[str], selection: Selection, check: bool) -> Split | None:
    data = recipe.data
    if selection.held_out is not None:
        return Split.of(reader, classes, "data.train", selection.held_out)
    address = data.val
    if address is None and isinstance(data.train, str) and is_packed(Path(data.train) / HOLDOUT):
        address = str(Path(data.train) / HOLDOUT)
    if address is None or address == "none":
        return None
    dataset = open_dataset(address, "val", data.label_field, check=check, patience_minutes=data.patience_minutes)
    return Split.of(Reader(dataset, reader.cache), classes, "data.train")


def _with_evidence(corpus: Corpus) -> Corpus:
    """A list makes the data clean only if the data still has the images that were scanned."""
    evidence = {each.path: each.evidence for each in corpus.selection.lists if each.evidence}
    contents = Contents(corpus.reader).read() if evidence else Contents(corpus.reader).if_cheap()
    for path in evidence:
        if evidence[path].contents != contents:
            raise other_data(path, corpus.dataset)
    return replace(corpus, contents=contents, clean_against=[t for each in evidence.values() for t in each.guarded])


def open_corpus(recipe: Recipe, check: bool = True) -> Corpus:
    """`check` can be spared where another rank has opened the same data with it."""
    data, captions = recipe.data, recipe.train.objective == "caption"
    if data.train is None:
        raise UserError("The recipe names no data. Pass data.train=<packed folder, shards or class folders>.")
    exclusion_lists(data)  # refused at once, before any slow indexing
    dataset = open_dataset(data.train, "train", data.label_field, data.index, check, data.patience_minutes)
    if captions and dataset.captions is None:
        raise UserError(f"{dataset.name} has no .txt members, which train.objective=caption needs.")
    if captions and (data.val or data.holdout):
        raise UserError("Captioning has no validation top-1. Unset data.val and data.holdout, and use transfer.tasks.")
    classes = [] if captions else training_classes(dataset, data.classes)
    reader, selection = Reader(dataset, ShardCache.of(data)), select(dataset, data)
    lanes = order.Order(dataset, selection.kept, recipe.train.batch_size, recipe.train.seed, data.lanes, data.window_mb)
    if check and not captions:
        require_mixing(dataset, lanes, recipe.mixes)
    val = None if captions else _validation(recipe, reader, classes, selection, check)
    corpus = Corpus(recipe, reader, classes, selection, lanes, Schedule(recipe, lanes.steps_per_epoch), val)
    return _with_evidence(corpus) if check else corpus
