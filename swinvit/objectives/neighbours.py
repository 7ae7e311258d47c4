"""Classifying features by their nearest neighbours, whose votes are weighted by cosine similarity (Wu et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 20
TEMPERATURE = 0.07
SIMILARITIES_AT_ONCE = 1 << 26  # which bounds the memory that a large task takes


class Neighbours:
    """`labels` are [images, most labels], padded with -1."""

    def __init__(self, features: Tensor, labels: Tensor, classes: int) -> None:
        self.features = F.normalize(features)
        self.labels = labels
        self.classes = classes
        self.block = max(1, SIMILARITIES_AT_ONCE // len(features))

    def _votes(self, similarities: Tensor) -> Tensor:
        similarity, nearest = similarities.topk(min(NEIGHBOURS, len(self.features)))  # [queries, neighbours]
        weights = (similarity / TEMPERATURE).exp()
        their_labels = self.labels[nearest]  # [queries, neighbours, most labels]
        label_mask = their_labels >= 0
        ballots = (weights[..., None] * label_mask).flatten(1)  # [queries, neighbours * most labels]
        voted_for = their_labels.clamp(min=0).flatten(1)  # padding gives class 0 a vote of no weight
        totals = similarity.new_zeros(len(similarity), self.classes).scatter_add_(1, voted_for, ballots)
        return totals / weights.sum(1, keepdim=True)  # average precision compares one image's with another's

    def __call__(self, queries: Tensor) -> Tensor:
        """Returns scores, [queries, classes]."""
        return torch.cat([self._votes(block @ self.features.T) for block in F.normalize(queries).split(self.block)])

    def each_by_the_others(self) -> Tensor:
        """Returns the likeliest class of each of its own images."""
        predictions = []
        for start in range(0, len(self.features), self.block):
            similarities = self.features[start : start + self.block] @ self.features.T
            similarities.diagonal(start).fill_(-torch.inf)
            predictions.append(self._votes(similarities).argmax(1))
        return torch.cat(predictions)
