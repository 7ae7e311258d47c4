"""Classifiers on frozen features. Each is fitted, and returns a function from features to scores.

Labels are [images, most labels], padded with -1.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.data.randomness import hashes, key
from swinvit.data.sampling.selection import lowest_in_class
from swinvit.parallel.inference import TOP, Predictions
from swinvit.transfer.metrics import mean_average_precision

RIDGE_L2, RIDGE_CONSTANT = 1024.0, 100.0
NEIGHBOURS, TEMPERATURE = 20, 0.07
LINEAR_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)
LINEAR_EPOCHS, LINEAR_MIN_STEPS, LINEAR_BATCH = 10, 300, 1024
SCORES_AT_ONCE, SIMILARITIES_AT_ONCE = 1 << 22, 1 << 26
Classifier = Callable[[Tensor], Tensor]


def support(labels: np.ndarray, shots: int, seed: int) -> np.ndarray:
    """Which images make up a few-shot training set. More shots only add to it. `labels` is [images, most labels]."""
    images, columns = np.nonzero(labels >= 0)
    draws = hashes(key(seed, "shots"), images)
    return np.unique(images[lowest_in_class(labels[images, columns], draws, np.full(labels.max() + 1, shots))])


def predict(classifier: Classifier, test: Tensor, classes: int, with_scores: bool = False) -> Predictions:
    """A block at a time, since all scores at once grow with the square of the task."""
    blocks = test.split(max(1, SCORES_AT_ONCE // classes))
    if with_scores:
        return Predictions.of(torch.cat(list(map(classifier, blocks))).cpu().numpy())
    return Predictions(torch.cat([classifier(block).topk(min(TOP, classes)).indices for block in blocks]).cpu().numpy())


def _multi_hot(labels: Tensor, classes: int) -> Tensor:
    """[images, classes] from [images, most labels], whose padding of -1 lands in a column that is cut off."""
    return labels.new_zeros(len(labels), classes + 1).scatter_(1, labels + 1, 1)[:, 1:]


def ridge(train: Tensor, labels: Tensor, classes: int) -> Classifier:
    """Regression onto -1 and +1 in closed form, as in the ViT paper's few-shot evaluation."""
    mean, std = train.double().mean(0), train.double().std(0, correction=0) + 1e-5

    def standardised(features: Tensor) -> Tensor:
        return F.pad((features - mean) / std, (0, 1), value=RIDGE_CONSTANT)

    x = standardised(train)
    gram = x.T @ x
    gram.diagonal().add_(RIDGE_L2)
    # The product of x with the targets, which are never built: twice each class's sum, less the sum of all.
    images, columns = torch.nonzero(labels >= 0, as_tuple=True)
    class_sums = x.new_zeros(classes, x.shape[1]).index_add_(0, labels[images, columns], x[images])
    weights = torch.linalg.solve(gram, (2 * class_sums - x.sum(0)).T)
    return lambda test: standardised(test) @ weights


def nearest_neighbours(train: Tensor, labels: Tensor, classes: int) -> Classifier:
    """Votes weighted by cosine similarity (Wu et al., 2018)."""
    train = F.normalize(train)

    def votes(queries: Tensor) -> Tensor:
        similarity, nearest = (queries @ train.T).topk(min(NEIGHBOURS, len(train)))
        weights = (similarity / TEMPERATURE).exp()
        theirs = labels[nearest]  # [queries, neighbours, most labels]
        cast = (weights[..., None] * (theirs >= 0)).flatten(1)
        totals = similarity.new_zeros(len(queries), classes).scatter_add_(1, theirs.clamp(min=0).flatten(1), cast)
        return totals / weights.sum(1, keepdim=True)  # average precision compares one image's with another's

    return lambda test: torch.cat(list(map(votes, F.normalize(test).split(max(1, SIMILARITIES_AT_ONCE // len(train))))))


def _precision(head: Tensor, val: Tensor, labels: Tensor) -> tuple[float, float]:
    scores = val @ head.T
    loss = F.binary_cross_entropy_with_logits(scores, _multi_hot(labels, len(head)).to(scores))
    return mean_average_precision(scores.cpu().numpy(), labels.cpu().numpy()), -float(loss)


def _merit(head: Tensor, val: Tensor, labels: Tensor) -> tuple[float, float]:
    """Accuracy decides, and on a small split, where it often ties, the loss."""
    right, loss, rows = 0, 0.0, max(1, SCORES_AT_ONCE // len(head))
    for features, wanted in zip(val.split(rows), labels[:, 0].split(rows)):
        scores = features @ head.T
        right += int((scores.argmax(1) == wanted).sum())
        loss += float(F.cross_entropy(scores, wanted, reduction="sum"))
    return right, -loss


def linear(
    train: Tensor, labels: Tensor, classes: int, val: Tensor, val_labels: Tensor, seed: int, sigmoid: bool = False
) -> tuple[Classifier, float]:
    """Softmax regression by SGD at every rate at once, as one wide layer. `val` alone chooses the rate.

    With `sigmoid` it is one logistic regression a class, for images with several labels.
    """
    mean, std = train.mean(0), train.std(0, correction=0) + 1e-5

    def standardised(features: Tensor) -> Tensor:
        return F.pad((features - mean) / std, (0, 1), value=1.0)

    x, val = standardised(train), standardised(val)
    rates = x.new_tensor(LINEAR_RATES).repeat_interleave(classes)[:, None]
    weights, momentum = x.new_zeros(2, len(rates), x.shape[1])
    batch_size, generator = min(LINEAR_BATCH, len(x)), torch.Generator().manual_seed(seed)
    per_epoch = len(x) // batch_size
    steps = max(LINEAR_MIN_STEPS, LINEAR_EPOCHS * per_epoch)
    for step in range(steps):
        if step % per_epoch == 0:
            order = (
                torch.randperm(len(x), generator=generator)[: per_epoch * batch_size].view(per_epoch, -1).to(x.device)
            )
        batch = order[step % per_epoch]
        inputs = x[batch]
        logits = (weights @ inputs.T).view(-1, classes, batch_size)
        targets = _multi_hot(labels[batch] if sigmoid else labels[batch, :1], classes).T
        errors = (logits.sigmoid() if sigmoid else logits.softmax(1)) - targets
        momentum.addmm_(errors.flatten(0, 1), inputs, beta=0.9, alpha=1 / batch_size)
        weights.addcmul_(momentum, rates, value=-(1 + math.cos(math.pi * step / steps)) / 2)
    heads = weights.view(len(LINEAR_RATES), classes, -1)
    merits = [(_precision if sigmoid else _merit)(head, val, val_labels) for head in heads]
    best = merits.index(max(merits))
    return lambda test: standardised(test) @ heads[best].T, LINEAR_RATES[best]
