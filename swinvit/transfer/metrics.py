"""From predictions to figures."""

from typing import Any

import numpy as np

from swinvit.console import warn
from swinvit.data.sampling.splits import Split
from swinvit.parallel.inference import Predictions, accuracy, hits

TOP1 = "top1"
MEAN_PER_CLASS = "mean_per_class"
MAP = "map"  # mean average precision
MAX_SCORES = 1 << 28  # images times classes, all of which average precision has to keep


def fits_average_precision(split: Split, classes: int) -> bool:
    if split.has_several_labels and len(split) * classes > MAX_SCORES:
        warn(
            f"{split.reader.dataset.name} is too large for mean average precision, so any right label counts as a hit."
        )
        return False
    return split.has_several_labels


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the mean, over the positives, of the precision among all that score as high. It is not interpolated."""
    everyone = np.sort(scores)
    positives = np.sort(scores[is_positive])
    as_high = len(everyone) - everyone.searchsorted(positives)
    positives_as_high = len(positives) - positives.searchsorted(positives)
    return float((positives_as_high / as_high).mean())


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean over the classes that have an image."""
    present = np.unique(labels[labels >= 0])
    per_class = [average_precision(scores[:, label], (labels == label).any(1)) for label in present]
    return float(np.mean(per_class))


def figures_of(predictions: Predictions, labels: np.ndarray, real: np.ndarray | None = None) -> dict[str, Any]:
    """Returns every figure that applies, by name. `real` are ReaL's labels."""
    top = predictions.top
    if not len(top):
        return {"n": 0}
    figures = accuracy(top, labels)
    counts = np.bincount(labels[:, 0])
    right = np.bincount(labels[:, 0], hits(top, labels)[:, 0])
    is_present = counts > 0
    figures[MEAN_PER_CLASS] = float((right[is_present] / counts[is_present]).mean())
    if predictions.scores is not None:
        figures[MAP] = mean_average_precision(predictions.scores, labels)
    if real is not None:
        is_judged = real[:, 0] >= 0  # ReaL gives some images no label
        if is_judged.any():
            figures["real_n"] = int(is_judged.sum())
            figures["real_top1"] = float(hits(top, real)[is_judged, 0].mean())
    return figures
