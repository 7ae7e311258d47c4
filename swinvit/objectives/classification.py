"""Supervised classification. Both losses are linear in the targets, so no dense target is ever built."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.loading.batches import Batch, Labels
from swinvit.data.needs import Targets
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models.adapt import head_classes
from swinvit.models.encoder import Encoder
from swinvit.objectives.contract import Objective
from swinvit.objectives.teacher import Teacher
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Recipe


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


def teaching_loss(logits: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
    """Hinton et al. (2015)."""
    own, taught = (logits / temperature).log_softmax(1), (teacher_logits / temperature).log_softmax(1)
    return temperature**2 * F.kl_div(own, taught, reduction="none", log_target=True).sum(1)


class Softmax(Objective):
    """Cross-entropy."""

    takes_teacher = True
    loss = staticmethod(softmax_loss)

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        if recipe.distill.teacher:
            if recipe.distill.stored:
                raise UserError("distill.stored is for train.objective=distill. Set it to false.")
            self.frozen_teacher = Teacher(recipe)

    def begin(self, corpus: Corpus, runner: Runner) -> None:
        if self.frozen_teacher:
            self.teacher_rows = send(_rows_of(self.frozen_teacher, corpus.classes), runner.ranks.device)
        super().begin(corpus, runner)

    def forward(self, batch: Batch) -> Tensor:
        assert batch.labels
        logits = self.model(batch.images, self.drops(batch)).float()
        losses = self.loss(logits, batch.labels, self.recipe.train.label_smoothing)
        if not (teacher := self.frozen_teacher):
            return losses
        settings = self.recipe.distill
        taught = teacher.model(teacher.view_of(batch.images)).index_select(1, self.teacher_rows).float()
        return losses + settings.logit_weight * teaching_loss(logits, taught, settings.temperature)


class Sigmoid(Softmax):
    """Binary cross-entropy, summed over the classes."""

    targets = Targets.EVERY_LABEL
    loss = staticmethod(sigmoid_loss)

    def validation_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return sigmoid_loss(logits, Labels(labels.clamp(min=0), (labels >= 0).float()), smoothing=0.0)


def _rows_of(teacher: Teacher, classes: list[str]) -> np.ndarray:
    """Of its head, for the data's classes."""
    row_of = {name: row for row, name in enumerate(head_classes(teacher.card) or [])}
    if absent := [name for name in classes if name not in row_of]:
        raise UserError(
            f"The head of distill.teacher lacks {len(absent)} of the data's classes, such as {absent[0]!r}. "
            "Fine-tune it on them first, or learn its features with train.objective=distill."
        )
    return np.array([row_of[name] for name in classes])
