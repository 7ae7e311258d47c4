"""Which rows a run trains on: all but the skipped, the excluded, the held-out and those outside its fraction."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swinvit.data.dataset import SKIPPED, Dataset, blocks
from swinvit.data.randomness import hashes, key
from swinvit.data.sampling.exclusions import Exclusions
from swinvit.errors import UserError
from swinvit.recipe.schema import Data

DRAW_BITS = 40  # a sample's rank has its label above this many bits of its draw, so that one sort orders both


@dataclass(frozen=True)
class Selection:
    kept: np.ndarray | None  # sorted rows; None for all of them
    held_out: np.ndarray | None
    excluded: np.ndarray
    lists: list[Exclusions]


def lowest_in_class(labels: np.ndarray, draws: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Marks, in each class, the `quotas[class]` entries with the lowest draws."""
    ranks = labels.astype(np.uint64) << np.uint64(DRAW_BITS) | draws >> np.uint64(64 - DRAW_BITS)
    counts = np.bincount(labels, minlength=len(quotas))
    class_starts = np.cumsum(counts) - counts
    last_places = np.maximum(class_starts + np.minimum(quotas, counts) - 1, 0)
    last_ranks = np.sort(ranks)[last_places]
    return (ranks <= last_ranks[labels]) & (quotas[labels] > 0)


def _quotas(counts: np.ndarray, share: float) -> np.ndarray:
    """Returns that share of each class's count, but at least one."""
    return np.maximum(1, np.round(counts * share).astype(int))


def split_off(dataset: Dataset, rows: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the remaining rows, and a seeded share of each class. No class is emptied."""
    labels = np.maximum(dataset.samples["label"][rows], 0)
    counts = np.bincount(labels)
    quotas = np.minimum(_quotas(counts, share), counts - 1)
    held = lowest_in_class(labels, hashes(key(seed, "holdout"), rows), quotas)
    if not held.any():
        raise UserError(f"{dataset.name} has one image a class, so none can be held out. Give a validation set.")
    return rows[~held], rows[held]


def exclusion_lists(data: Data) -> list[Path]:
    names = [data.exclude] if isinstance(data.exclude, str) else data.exclude or []
    if names == ["required"]:
        raise UserError(
            "This recipe expects a list of test-set copies to leave out. Run `swinvit dedup` and pass "
            "data.exclude=<out>/exclude.txt, or pass data.exclude=none to train on unfiltered data."
        )
    return [Path(name).expanduser() for name in names if name.lower() != "none"]


def usable_rows(dataset: Dataset) -> np.ndarray:
    return np.flatnonzero(dataset.samples["label"] != SKIPPED) if dataset.skipped else np.arange(len(dataset))


def _rows_left(dataset: Dataset, excluded: np.ndarray) -> np.ndarray:
    """Works block by block, so that the rows are never all held as int64."""
    wanted = dataset.samples["label"] != SKIPPED if dataset.skipped else np.ones(len(dataset), bool)
    wanted[excluded] = False
    by_block = [np.flatnonzero(wanted[block]).astype(np.uint32) + block.start for block in blocks(len(dataset))]
    return np.concatenate(by_block)


def _fraction_of(dataset: Dataset, rows: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    labels = np.maximum(dataset.samples["label"][rows], 0)
    quotas = _quotas(np.bincount(labels), fraction)
    return rows[lowest_in_class(labels, hashes(key(seed, "fraction"), rows), quotas)]


def select(dataset: Dataset, data: Data, lists: list[Exclusions]) -> Selection:
    excluded = np.unique(np.array([row for each in lists for row in each.rows], np.int64))
    kept = None
    held_out = None
    if len(excluded) or dataset.skipped or data.holdout or data.fraction < 1:
        kept = _rows_left(dataset, excluded)
        if data.holdout and len(kept):
            kept, held_out = split_off(dataset, kept, data.holdout, data.subset_seed)
        if data.fraction < 1 and len(kept):
            kept = _fraction_of(dataset, kept, data.fraction, data.subset_seed)
    return Selection(kept, held_out, excluded, lists)
