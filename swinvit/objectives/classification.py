"""Supervised classification. Both losses are linear in the targets, so no dense target is ever built."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.data.loading.batches import Batch, Labels
from swinvit.data.needs import Targets
from swinvit.objectives.contract import Objective


def _target_logit(logits: Tensor, labels: Labels, smoothing: float) -> Tensor:
    """The product of the logits with the targets, [B]."""
    matched = (logits.gather(1, labels.numbers) * labels.weights).sum(1)
    return torch.lerp(matched, logits.mean(1), smoothing) if smoothing else matched


def softmax_loss(logits: Tensor, labels: Labels, smoothing: float) -> Tensor:
    matched = _target_logit(logits, labels, smoothing)
    return logits.logsumexp(1) - matched


def sigmoid_loss(logits: Tensor, labels: Labels, smoothing: float) -> Tensor:
    matched = _target_logit(logits, labels, smoothing)
    return F.softplus(logits).sum(1) - matched


class Softmax(Objective):
    """Cross-entropy."""

    def forward(self, batch: Batch) -> Tensor:
        assert batch.labels
        logits = self.model(batch.images, self.drops(batch)).float()
        return softmax_loss(logits, batch.labels, self.recipe.train.label_smoothing)


class Sigmoid(Objective):
    """Binary cross-entropy, summed over the classes."""

    targets = Targets.EVERY_LABEL

    def forward(self, batch: Batch) -> Tensor:
        assert batch.labels
        logits = self.model(batch.images, self.drops(batch)).float()
        return sigmoid_loss(logits, batch.labels, self.recipe.train.label_smoothing)
