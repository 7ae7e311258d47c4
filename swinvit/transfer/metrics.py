"""From predictions to figures."""

from typing import Any

import numpy as np

from swinvit.console import warn
from swinvit.data.sampling.splits import Split
from swinvit.parallel.inference import Predictions, accuracy, hits

TOP1, MEAN_PER_CLASS, MAP = "top1", "mean_per_class", "map"
MAX_SCORES = 1 << 28  # images times classes, all of which average precision has to keep


def fits_average_precision(split: Split, classes: int) -> bool:
    if split.has_several_labels and len(split) * classes > MAX_SCORES:
        warn(
            f"{split.reader.dataset.name} is too large for mean average precision, so any right label counts as a hit."
        )
        return False
    return split.has_several_labels


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """The mean, over the positives, of the precision among all that score as high. It is not interpolated."""
    everyone, positives = np.sort(scores), np.sort(scores[is_positive])
    as_high = len(everyone) - everyone.searchsorted(positives)
    positives_as_high = len(positives) - positives.searchsorted(positives)
    return float((positives_as_high / as_high).mean())


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Over the classes that have an image."""
    present = np.unique(labels[labels >= 0])
    return float(np.mean([average_precision(scores[:, label], (labels == label).any(1)) for label in present]))


def figures_of(predictions: Predictions, labels: np.ndarray, real: np.ndarray | None = None) -> dict[str, Any]:
    """`real` are ReaL's labels."""
    top = predictions.top
    if not len(top):
        return {"n": 0}
    figures = accuracy(top, labels)
    counts = np.bincount(labels[:, 0])
    right = np.bincount(labels[:, 0], hits(top, labels)[:, 0])
    figures[MEAN_PER_CLASS] = float((right[counts > 0] / counts[counts > 0]).mean())
    if predictions.scores is not None:
        figures[MAP] = mean_average_precision(predictions.scores, labels)
    if real is not None and (judged := real[:, 0] >= 0).any():
        figures |= {"real_n": int(judged.sum()), "real_top1": float(hits(top, real)[judged, 0].mean())}
    return figures
