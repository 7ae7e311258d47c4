"""Classifiers on frozen features. Each is fitted, and returns a function from features to scores.

Labels are [images, most labels], padded with -1.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.data.randomness import hashes, key
from swinvit.data.sampling.selection import lowest_in_class
from swinvit.parallel.inference import TOP, Predictions
from swinvit.transfer.metrics import mean_average_precision

STD_EPSILON = 1e-5  # keeps a constant feature from being divided by zero

BIG_VISION_L2 = 1024.0
RIDGE_L2S = tuple(4.0**power for power in range(8))  # from 1 to 16,384
RIDGE_CONSTANT = 100.0  # the input that stands for the bias. It is large, so that the penalty hardly touches that

LINEAR_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)
LINEAR_EPOCHS = 10
LINEAR_MIN_STEPS = 300  # since the epochs of a small task are only a few steps
LINEAR_BATCH = 1024
LINEAR_MOMENTUM = 0.9

SCORES_AT_ONCE = 1 << 22  # which bounds the memory that a large task takes

Classifier = Callable[[Tensor], Tensor]  # from [images, features] to [images, classes]


class Probe(NamedTuple):
    classifier: Classifier
    choice: float  # its learning rate or its L2


class _Merit(NamedTuple):
    """How well a head does on the validation split. The loss breaks ties, which are common on a small split."""

    score: float
    negative_loss: float


def support(labels: np.ndarray, shots: int, seed: int) -> np.ndarray:
    """Returns the images that make up a few-shot training set. More shots only add to it."""
    images, columns = np.nonzero(labels >= 0)
    draws = hashes(key(seed, "shots"), images)
    quotas = np.full(labels.max() + 1, shots)
    chosen = lowest_in_class(labels[images, columns], draws, quotas)
    return np.unique(images[chosen])


def predict(classifier: Classifier, test: Tensor, classes: int, with_scores: bool = False) -> Predictions:
    """Classifies a block at a time, since all scores at once grow with the square of the task."""
    blocks = test.split(max(1, SCORES_AT_ONCE // classes))
    if with_scores:
        scores = torch.cat([classifier(block) for block in blocks])
        return Predictions.of(scores.cpu().numpy())
    top = torch.cat([classifier(block).topk(min(TOP, classes)).indices for block in blocks])
    return Predictions(top.cpu().numpy())


def _multi_hot(labels: Tensor, classes: int) -> Tensor:
    """Returns [images, classes] for [images, most labels]."""
    padded = labels.new_zeros(len(labels), 1 + classes)
    padded.scatter_(1, labels + 1, 1)  # the padding of -1 lands in column 0
    return padded[:, 1:]


def _leave_one_out_error(rotated: Tensor, spectrum: Tensor, products: Tensor, labels: Tensor, l2: float) -> float:
    """The squared error of each image's prediction by all the others (Allen, 1974). No target is ever built."""
    shrunk = rotated / (spectrum + l2)  # [images, features + 1], whose product with `products` is the predictions
    of_own_classes = (F.embedding(labels.clamp(min=0), products.T) * (labels >= 0)[..., None]).sum(1)
    with_targets = (shrunk * (2 * of_own_classes - products.sum(1))).sum(1)
    with_themselves = (shrunk @ (products @ products.T) * shrunk).sum(1)
    errors = products.shape[1] - 2 * with_targets + with_themselves
    leverages = (shrunk * rotated).sum(1)
    return float((errors / (1 - leverages) ** 2).sum())


def ridge(train: Tensor, labels: Tensor, classes: int, choices: Sequence[float]) -> Probe:
    """Regresses onto -1 and +1 in closed form, as in the ViT paper's few-shot evaluation. `choices` are for L2."""
    mean = train.double().mean(0)
    std = train.double().std(0, correction=0) + STD_EPSILON

    def standardised(features: Tensor) -> Tensor:
        return F.pad((features - mean) / std, (0, 1), value=RIDGE_CONSTANT)

    x = standardised(train)  # [images, features + 1]
    # The product of x with the targets, which are never built: twice each class's sum, less the sum of all.
    images, columns = torch.nonzero(labels >= 0, as_tuple=True)
    class_sums = x.new_zeros(classes, x.shape[1]).index_add_(0, labels[images, columns], x[images])
    spectrum, basis = torch.linalg.eigh(x.T @ x)
    products = basis.T @ (2 * class_sums - x.sum(0)).T  # [features + 1, classes]
    l2 = min(choices, key=partial(_leave_one_out_error, x @ basis, spectrum, products, labels))
    weights = basis @ (products / (spectrum + l2)[:, None])
    return Probe(lambda test: standardised(test) @ weights, l2)


def _sigmoid_merit(head: Tensor, val: Tensor, labels: Tensor) -> _Merit:
    scores = val @ head.T
    loss = F.binary_cross_entropy_with_logits(scores, _multi_hot(labels, len(head)).to(scores))
    return _Merit(mean_average_precision(scores.cpu().numpy(), labels.cpu().numpy()), -float(loss))


def _softmax_merit(head: Tensor, val: Tensor, labels: Tensor) -> _Merit:
    rows_at_once = max(1, SCORES_AT_ONCE // len(head))
    right = 0
    loss = 0.0
    for features, wanted in zip(val.split(rows_at_once), labels[:, 0].split(rows_at_once)):
        scores = features @ head.T
        right += int((scores.argmax(1) == wanted).sum())
        loss += float(F.cross_entropy(scores, wanted, reduction="sum"))
    return _Merit(right, -loss)


def _fit_heads(x: Tensor, labels: Tensor, classes: int, seed: int, sigmoid: bool) -> Tensor:
    """Returns [rates, classes, inputs]: a head for each learning rate, all trained by SGD as one wide layer."""
    rates = x.new_tensor(LINEAR_RATES).repeat_interleave(classes)[:, None]  # [rates * classes, 1]
    weights, momentum = x.new_zeros(2, len(rates), x.shape[1])  # each [rates * classes, inputs]
    generator = torch.Generator().manual_seed(seed)
    batch_size = min(LINEAR_BATCH, len(x))
    steps_per_epoch = len(x) // batch_size
    steps = max(LINEAR_MIN_STEPS, LINEAR_EPOCHS * steps_per_epoch)
    for step in range(steps):
        if step % steps_per_epoch == 0:
            order = torch.randperm(len(x), generator=generator)[: steps_per_epoch * batch_size]
            batches = order.view(steps_per_epoch, batch_size).to(x.device)
        batch = batches[step % steps_per_epoch]
        inputs = x[batch]
        logits = (weights @ inputs.T).view(-1, classes, batch_size)  # [rates, classes, batch]
        if sigmoid:
            errors = logits.sigmoid() - _multi_hot(labels[batch], classes).T
        else:
            errors = logits.softmax(1) - _multi_hot(labels[batch, :1], classes).T
        errors = errors.flatten(0, 1)  # [rates * classes, batch], the loss's gradient for the logits
        momentum.addmm_(errors, inputs, beta=LINEAR_MOMENTUM, alpha=1 / batch_size)
        cosine_decay = (1 + math.cos(math.pi * step / steps)) / 2
        weights.addcmul_(momentum, rates, value=-cosine_decay)
    return weights.view(len(LINEAR_RATES), classes, -1)


def _standardiser(train: Tensor) -> Callable[[Tensor], Tensor]:
    mean = train.mean(0)
    std = train.std(0, correction=0) + STD_EPSILON
    return lambda features: F.pad((features - mean) / std, (0, 1), value=1.0)  # the last input stands for the bias


@dataclass(frozen=True)
class LinearHeads:
    """Softmax regression at every rate. With `sigmoid` it is one logistic regression a class."""

    weights: Tensor  # [rates, classes, inputs]
    standardised: Callable[[Tensor], Tensor]
    sigmoid: bool

    @classmethod
    def fit(cls, train: Tensor, labels: Tensor, classes: int, seed: int, sigmoid: bool = False) -> "LinearHeads":
        standardised = _standardiser(train)
        return cls(_fit_heads(standardised(train), labels, classes, seed, sigmoid), standardised, sigmoid)

    def merits(self, val: Tensor, labels: Tensor) -> np.ndarray:
        """[rates, (score, negative loss)]. Those of several folds may be added."""
        merit_of = _sigmoid_merit if self.sigmoid else _softmax_merit
        val = self.standardised(val)
        return np.array([merit_of(head, val, labels) for head in self.weights])

    def best_by(self, merits: list[np.ndarray]) -> Probe:
        """Without any, it takes the middle rate."""
        totals = np.sum(merits, axis=0).tolist()
        best = totals.index(max(totals)) if merits else len(LINEAR_RATES) // 2
        return Probe(lambda test: self.standardised(test) @ self.weights[best].T, LINEAR_RATES[best])
