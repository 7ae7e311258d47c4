"""Classifiers on frozen features. Each returns scores [test images, classes]."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.data.randomness import hashes, key
from swinvit.data.selection import lowest_in_class

RIDGE_L2, RIDGE_CONSTANT = 1024.0, 100.0
NEIGHBOURS, TEMPERATURE = 20, 0.07
LINEAR_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0)
LINEAR_EPOCHS, LINEAR_MIN_STEPS, LINEAR_BATCH = 10, 300, 1024


def support(labels: np.ndarray, shots: int, seed: int) -> np.ndarray:
    """Which images make up a few-shot training set. More shots only add to it."""
    draws = hashes(key(seed, "shots"), np.arange(len(labels)))
    return np.flatnonzero(lowest_in_class(labels, draws, np.full(labels.max() + 1, shots)))


def ridge(train: Tensor, labels: Tensor, classes: int, test: Tensor) -> Tensor:
    """Regression onto -1 and +1 in closed form, as in the ViT paper's few-shot evaluation."""
    mean, std = train.double().mean(0), train.double().std(0, correction=0) + 1e-5
    x, queries = (F.pad((part - mean) / std, (0, 1), value=RIDGE_CONSTANT) for part in (train, test))
    targets = 2 * F.one_hot(labels, classes).double() - 1
    gram = x @ x.T if len(x) < x.shape[1] else x.T @ x  # whichever system is smaller
    gram.diagonal().add_(RIDGE_L2)
    return queries @ (
        x.T @ torch.linalg.solve(gram, targets) if len(x) < x.shape[1] else torch.linalg.solve(gram, x.T @ targets)
    )


def nearest_neighbours(train: Tensor, labels: Tensor, classes: int, test: Tensor) -> Tensor:
    """Votes weighted by cosine similarity (Wu et al., 2018)."""
    train, scores = F.normalize(train), []
    for queries in F.normalize(test).split(max(1, (1 << 26) // len(train))):
        similarity, nearest = (queries @ train.T).topk(min(NEIGHBOURS, len(train)))
        scores.append(
            similarity.new_zeros(len(queries), classes).scatter_add_(
                1, labels[nearest], (similarity / TEMPERATURE).exp()
            )
        )
    return torch.cat(scores)


def linear(
    train: Tensor, labels: Tensor, classes: int, val: Tensor, val_labels: Tensor, test: Tensor, seed: int
) -> tuple[Tensor, float]:
    """Softmax regression by SGD at every rate at once, as one wide layer. `val` alone chooses the rate."""
    mean, std = train.mean(0), train.std(0, correction=0) + 1e-5
    x, val, test = (F.pad((part - mean) / std, (0, 1), value=1.0) for part in (train, val, test))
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
        errors = (weights @ inputs.T).view(-1, classes, batch_size).softmax(1) - F.one_hot(labels[batch], classes).T
        momentum.addmm_(errors.flatten(0, 1), inputs, beta=0.9, alpha=1 / batch_size)
        weights.addcmul_(momentum, rates, value=-(1 + math.cos(math.pi * step / steps)) / 2)
    heads = weights.view(len(LINEAR_RATES), classes, -1)
    # Accuracy decides, and on a small split, where it often ties, the loss.
    merits = [
        ((s.argmax(1) == val_labels).sum().item(), -F.cross_entropy(s, val_labels).item())
        for s in (val @ h.T for h in heads)
    ]
    best = merits.index(max(merits))
    return test @ heads[best].T, LINEAR_RATES[best]
