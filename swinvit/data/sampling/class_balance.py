"""How well the order mixes classes. Lanes read along the shards, so class-sorted shards can give poor batches."""

from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.sampling.order import Order
from swinvit.errors import UserError

STRETCH = 32  # steps
MIN_BATCH_CLASSES = 0.9  # as a share of those in a uniform batch
MIN_STRETCH_CLASSES = 0.25  # as a share of those in a uniform stretch
MAX_SAME_CLASS_PAIRS = 0.25
MIN_IMAGES_A_STEP = 256  # smaller batches are noisy, so they get more stretches, each from another epoch
NEARLY_ALL = 0.99  # a selection that keeps this share of the rows has the data set's own class counts
MAX_ROWS_COUNTED = 1_000_000


class ClassBalance(NamedTuple):
    """Counts of distinct classes, as the order gives them and as uniform sampling would."""

    in_a_batch: float
    in_a_uniform_batch: float
    in_a_stretch: float
    in_a_uniform_stretch: float
    same_class_pairs: float  # share of mixed pairs, above that of uniform sampling
    margin: float  # three standard errors of in_a_batch

    def fault(self, mixes: bool) -> str | None:
        if self.in_a_batch + self.margin < MIN_BATCH_CLASSES * self.in_a_uniform_batch:
            return f"a batch would hold {self.in_a_batch:.0f} classes in place of {self.in_a_uniform_batch:.0f}"
        if self.in_a_stretch < MIN_STRETCH_CLASSES * self.in_a_uniform_stretch:
            return (
                f"{STRETCH} steps would see {self.in_a_stretch:.0f} classes in place of {self.in_a_uniform_stretch:.0f}"
            )
        if mixes and self.same_class_pairs > MAX_SAME_CLASS_PAIRS:
            return "mixup would mostly pair images of one class"
        return None


def _class_shares(dataset: Dataset, order: Order) -> np.ndarray:
    counts = dataset.class_counts
    if order.size < NEARLY_ALL * counts.sum() and order.kept is not None:
        stride = 1 + order.size // MAX_ROWS_COUNTED
        counts = np.bincount(dataset.samples["label"][order.kept[::stride]])
    return counts / counts.sum()


def _expected_classes(shares: np.ndarray, images: int) -> float:
    """Returns how many distinct classes there are, on average, among that many images drawn uniformly."""
    chance_of_missing = (1 - shares) ** images
    return float((1 - chance_of_missing).sum())


def measure_mixing(dataset: Dataset, order: Order) -> ClassBalance:
    epochs = range(max(1, MIN_IMAGES_A_STEP // order.batch_size))
    rows = np.stack([order.batches(epoch * order.steps_per_epoch, STRETCH) for epoch in epochs])
    labels = dataset.samples["label"][rows]  # [epochs, STRETCH, batch size]
    batches = np.sort(labels.reshape(-1, order.batch_size))  # [epochs * STRETCH, batch size]
    distinct = 1 + np.count_nonzero(np.diff(batches), axis=1)
    shares = _class_shares(dataset, order)
    is_same_class = labels[..., :-1:2] == labels[..., 1::2]  # for each pair that mixup would make
    same_class_pairs = float(is_same_class.mean() - (shares**2).sum()) if is_same_class.size else 0.0
    return ClassBalance(
        in_a_batch=float(distinct.mean()),
        in_a_uniform_batch=_expected_classes(shares, order.batch_size),
        in_a_stretch=float(np.mean([len(np.unique(stretch)) for stretch in labels])),
        in_a_uniform_stretch=_expected_classes(shares, STRETCH * order.batch_size),
        same_class_pairs=same_class_pairs,
        margin=3 * float(distinct.std()) / len(distinct) ** 0.5,
    )


def require_mixing(dataset: Dataset, order: Order, mixes: bool) -> None:
    if dataset.shards and (fault := measure_mixing(dataset, order).fault(mixes)):
        raise UserError(
            f"The shards of {dataset.name} are sorted by class: {fault}. "
            f"Shuffle them with: swinvit pack '{dataset.name}' <new folder>"
        )
