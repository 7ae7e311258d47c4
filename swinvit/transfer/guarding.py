"""What pretraining must not see of a task: every image that could be a test image, or choose a hyper-parameter."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.sources.layouts.by_name import other_splits
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.source import Source
from swinvit.transfer.tasks import layout_of, names_and_addresses, split_task

GuardedImages = dict[str, tuple[Dataset, np.ndarray]]  # by title, a data set and which of its rows


def _whole(source: Source) -> tuple[Dataset, np.ndarray]:
    dataset = open_source(source)
    return dataset, np.arange(len(dataset))


def guarded_in(name: str, address: str, corpus: Dataset | None = None) -> GuardedImages:
    """`corpus` is the pretraining data, which is no test set for lying in the task's folder."""
    layout = layout_of(name, address)
    found = GuardedImages()
    if main := layout.test or layout.pool:
        found[name] = _whole(main)

    pool = open_source(layout.pool) if layout.pool and layout.test else None
    if pool is not None and not pool.unlabelled:
        val = split_task(name, layout, pool).val
        found[f"{name}:val"] = (val.reader.dataset, val.rows)
    elif layout.val:
        found[f"{name}:val"] = _whole(layout.val)

    for split, source in other_splits(layout).items():
        dataset, rows = _whole(source)
        if corpus is not None and Path(dataset.name).resolve() == Path(corpus.name).resolve():
            continue
        title = f"{name}:{split}"
        if title in found:
            title += "/"
        found[title] = (dataset, rows)
    return found


def guarded_images(specs: Sequence[str]) -> GuardedImages:
    found = GuardedImages()
    for name, address in names_and_addresses(specs).items():
        found |= guarded_in(name, address)
    return found
