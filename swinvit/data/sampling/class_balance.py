"""How well the order mixes classes. Lanes read along the shards, so class-sorted shards can give poor batches."""

from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.sampling.order import Order
from swinvit.errors import UserError

STRETCH = 32  # steps


class Mixing(NamedTuple):
    """Distinct classes, as the order gives them and as uniform sampling would."""

    in_a_batch: float
    in_a_uniform_batch: float
    in_a_stretch: float
    in_a_uniform_stretch: float
    same_class_pairs: float  # share of mixed pairs, above that of uniform sampling
    margin: float  # three standard errors of in_a_batch

    def fault(self, mixes: bool) -> str | None:
        if self.in_a_batch + self.margin < 0.9 * self.in_a_uniform_batch:
            return f"a batch would hold {self.in_a_batch:.0f} classes in place of {self.in_a_uniform_batch:.0f}"
        if self.in_a_stretch < 0.25 * self.in_a_uniform_stretch:
            return (
                f"{STRETCH} steps would see {self.in_a_stretch:.0f} classes in place of {self.in_a_uniform_stretch:.0f}"
            )
        if mixes and self.same_class_pairs > 0.25:
            return "mixup would mostly pair images of one class"
        return None


def measure_mixing(dataset: Dataset, order: Order) -> Mixing:
    # Small batches are noisy, so they get more stretches, each from another epoch.
    epochs = range(max(1, 256 // order.batch_size))
    rows = np.stack([order.batches(epoch * order.steps_per_epoch, STRETCH) for epoch in epochs])
    labels = dataset.samples["label"][rows]
    batches = np.sort(labels.reshape(-1, order.batch_size))
    distinct = 1 + (np.diff(batches) != 0).sum(1)
    counts = dataset.class_counts
    if order.size < 0.99 * counts.sum() and order.kept is not None:
        counts = np.bincount(dataset.samples["label"][order.kept[:: 1 + order.size // 1_000_000]])
    shares = counts / counts.sum()
    pairs = labels[..., :-1:2] == labels[..., 1::2]
    return Mixing(
        float(distinct.mean()),
        float((1 - (1 - shares) ** order.batch_size).sum()),
        float(np.mean([len(np.unique(stretch)) for stretch in labels])),
        float((1 - (1 - shares) ** (STRETCH * order.batch_size)).sum()),
        float(pairs.mean() - (shares**2).sum()) if pairs.size else 0.0,
        3 * float(distinct.std()) / len(distinct) ** 0.5,
    )


def require_mixing(dataset: Dataset, order: Order, mixes: bool) -> None:
    if dataset.shards and (fault := measure_mixing(dataset, order).fault(mixes)):
        raise UserError(
            f"The shards of {dataset.name} are sorted by class: {fault}. "
            f"Shuffle them with: swinvit pack '{dataset.name}' <new folder>"
        )
