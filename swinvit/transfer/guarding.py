"""What pretraining must not see of a task: every image that could be a test image, or choose a hyper-parameter."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.sources.layouts.by_name import other_splits
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.source import Source
from swinvit.transfer.tasks import layout_of, names_and_addresses, split_task

GuardedImages = dict[str, tuple[Dataset, np.ndarray]]


def _whole(source: Source) -> tuple[Dataset, np.ndarray]:
    dataset = open_source(source)
    return dataset, np.arange(len(dataset))


def guarded_in(name: str, address: str, corpus: Dataset | None = None) -> GuardedImages:
    """`corpus` is the pretraining data, which is no test set for lying in the task's folder."""
    layout, found = layout_of(name, address), GuardedImages()
    if main := layout.test or layout.pool:
        found[name] = _whole(main)
    if layout.pool and layout.test and not (pool := open_source(layout.pool)).unlabelled:
        val = split_task(name, layout, pool).val
        found[f"{name}:val"] = val.reader.dataset, val.rows
    elif layout.val:
        found[f"{name}:val"] = _whole(layout.val)
    for split, source in other_splits(layout).items():
        dataset, rows = _whole(source)
        is_corpus = corpus is not None and Path(dataset.name).resolve() == Path(corpus.name).resolve()
        if not is_corpus:
            found[f"{name}:{split}/" if f"{name}:{split}" in found else f"{name}:{split}"] = dataset, rows
    return found


def guarded_images(specs: Sequence[str]) -> GuardedImages:
    addresses = names_and_addresses(specs)
    return {title: images for name in addresses for title, images in guarded_in(name, addresses[name]).items()}
