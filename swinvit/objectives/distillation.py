"""Learning a frozen teacher's features, after Proteus (Zhang et al., 2024)."""

import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.data.corpus import Corpus
from swinvit.data.loading.batches import Batch
from swinvit.data.needs import Targets
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models.cost import Storage
from swinvit.models.encoder import Encoder, Hidden
from swinvit.models.layers import LayerNorm
from swinvit.objectives.contract import Objective
from swinvit.objectives.masking import lowest, patching_of
from swinvit.objectives.teacher import Teacher
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Recipe

HIDDEN_SHARE = 0.5  # of the patches, in the second pass
MAX_STORED_BYTES = 4_000_000_000  # which every rank holds on its device


def _projection(dim: int, teacher_dim: int) -> nn.Module:
    return nn.Sequential(LayerNorm(dim), nn.Linear(dim, teacher_dim))


def _squared_errors(guess: Tensor, target: Tensor) -> Tensor:
    return (guess.float() - target).square().mean(-1)


def _on_grid_of(patches: Tensor, other: Tensor) -> Tensor:
    """Resizes [B, N, dim] bilinearly to as many tokens as `other` has."""
    side, wanted = math.isqrt(patches.shape[1]), math.isqrt(other.shape[1])
    if side == wanted:
        return patches
    # As a product, since the gradient of `interpolate` is not deterministic on a GPU.
    identity = torch.eye(side * side, device=patches.device).view(1, -1, side, side)
    weights = F.interpolate(identity, wanted, mode="bilinear").flatten(2)  # [1, N, wanted N]
    return weights.mT @ patches


class Distillation(Objective):
    targets = Targets.NOTHING
    takes_teacher = True

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.settings = settings = recipe.distill
        if settings.stored and (settings.patch_weight or settings.masked_weight):
            raise UserError("distill.stored keeps no patches. Set distill.patch_weight and distill.masked_weight to 0.")
        self.teacher = self.frozen_teacher = Teacher(recipe)
        teacher = self.teacher.model
        self.feature_head = _projection(model.feature_dim, teacher.feature_dim)
        if settings.patch_weight:
            self.patch_head = _projection(model.token_dim, teacher.token_dim)
        if settings.masked_weight:
            self.patching = patching_of(model, recipe)
            self.masked_head = _projection(model.token_dim, teacher.token_dim)
            self.mask_token = nn.Parameter(torch.zeros(self.patching.dim))

    def begin(self, corpus: Corpus, runner: Runner) -> None:
        super().begin(corpus, runner)
        if self.settings.stored:
            self.teacher.stored = self._features_of_all(corpus, runner)

    def _features_of_all(self, corpus: Corpus, runner: Runner) -> Tensor:
        """By the corpus's rows, standardised over those that are trained on."""
        model, rows = self.teacher.model, corpus.kept_rows()
        if 4 * len(corpus.mixture) * model.feature_dim > MAX_STORED_BYTES:
            raise UserError(f"The features of {len(corpus.mixture):,} images are too many. Set distill.stored=false.")
        whole_images = replace(self.teacher.inputs, crop=1.0, squash=True)
        runner = replace(runner, inputs=whole_images, on_bad=lambda _: None)  # training replaces and reports them
        features = np.zeros((len(corpus.mixture), model.feature_dim), np.float32)
        for component, places, own_rows in corpus.mixture.by_component(rows):
            features[rows[places]] = runner.apply(model.features, component.reader, own_rows)
        features -= features[rows].mean(0, np.float64)
        features /= features[rows].std(0, np.float64) + 1e-6
        return torch.from_numpy(features).to(runner.ranks.device)

    def _masked_errors(self, batch: Batch, target: Tensor) -> Tensor:
        patching, size = self.patching, batch.images.shape[-1]
        side = size // patching.token_pixels
        draws = batch.random.on_host("hidden tokens", side * side)
        mask = send(lowest(draws, math.ceil(HIDDEN_SHARE * side * side)), batch.images.device)
        drops = replace(self.drops(batch), hidden=Hidden(mask.view(-1, side, side), self.mask_token))
        guess = self.masked_head(self.model.encode(batch.images, drops).patches)
        errors = _squared_errors(guess, _on_grid_of(target, guess).float())
        return (errors * mask).sum(1) / mask.sum(1)

    def forward(self, batch: Batch) -> Tensor:
        settings, teacher, drops = self.settings, self.teacher, self.drops(batch)
        if not (settings.patch_weight or settings.masked_weight):
            if settings.stored:
                wanted = teacher.stored.index_select(0, send(batch.rows.astype(np.int64), batch.images.device))
            else:
                wanted = teacher.model.features(teacher.view_of(batch.images))
            return _squared_errors(self.feature_head(self.model.features(batch.images, drops)), wanted)
        target = teacher.model.encode(teacher.view_of(batch.images))
        own = self.model.encode(batch.images, drops)
        losses = _squared_errors(self.feature_head(own.features), target.features)
        if settings.patch_weight:
            guess = _on_grid_of(self.patch_head(own.patches), target.patches)
            losses = losses + settings.patch_weight * _squared_errors(guess, target.patches).mean(1)
        if settings.masked_weight:
            losses = losses + settings.masked_weight * self._masked_errors(batch, target.patches)
        return losses

    @property
    def passes(self) -> int:
        return 2 if self.settings.masked_weight else 1

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        return self.passes * super().model_macs(image_size, patch_drop)

    def activation_bytes(self, image_size: int, storage: Storage) -> int:
        return self.passes * super().activation_bytes(image_size, storage)
