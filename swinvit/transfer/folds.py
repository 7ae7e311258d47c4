"""The images on which a learning rate is chosen. A choice made on a handful would be noise."""

from typing import NamedTuple

import numpy as np

from swinvit.data.sampling.selection import split_off
from swinvit.data.sampling.splits import Split
from swinvit.runs.due import MIN_HELD_OUT
from swinvit.transfer.tasks import Task

MIN_POOL = 50  # with fewer training images than this, nothing is chosen unasked


class Fold(NamedTuple):
    train: Split
    val: Split
    name: str = ""  # which tells its runs from those of other folds


def can_choose(task: Task) -> bool:
    return len(task.val) >= MIN_HELD_OUT or len(task.pool) >= MIN_POOL


def folds_of(task: Task) -> list[Fold]:
    """The task's validation split, a larger one, or two halves that take turns, as its size allows."""
    pool = task.pool
    if len(task.val) >= MIN_HELD_OUT:
        return [Fold(task.train, task.val)]
    _, held = split_off(pool.reader.dataset, pool.rows, min(0.5, MIN_HELD_OUT / len(pool)), seed=1)
    is_held = np.isin(pool.rows, held)
    first = Fold(pool.take(~is_held), pool.take(is_held), "-fold-1")
    return [first] if len(pool) >= 2 * MIN_HELD_OUT else [first, Fold(first.val, first.train, "-fold-2")]
