"""What is minimised. An objective wraps the image model and sums its loss over a micro-batch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.data.batches import Batch, sparse_targets
from swinvit.data.corpus import Corpus
from swinvit.data.randomness import key, uniform
from swinvit.kernels.upload import send
from swinvit.models.encoder import Encoder
from swinvit.recipe.schema import Train
from swinvit.train.inference import Runner, accuracy_of, hits


class Objective(nn.Module):
    def __init__(self, model: Encoder) -> None:
        super().__init__()
        self.model = model

    def targets(self, corpus: Corpus, batch: Batch) -> tuple[Tensor, Tensor]:
        """Two tensors of shape [B, K]: numbers, and their weights."""
        raise NotImplementedError

    def assess(self, corpus: Corpus, runner: Runner) -> dict[str, float | str]:
        """Figures or texts that show how training is going."""
        raise NotImplementedError

    def macs(self, image_size: int) -> int:
        """For one image, beyond the image model's own."""
        return 0

    def inputs(self, corpus: Corpus, batch: Batch) -> tuple[Any, ...]:
        """The arguments of `forward`."""
        seed, config, device = corpus.recipe.train.seed, self.model.config, batch.images.device
        draws = patches = None
        if config.drop_path:
            draws = uniform(key(seed, "drop path", batch.step), batch.positions, self.model.branches)
        if dropped := corpus.schedule.patch_drop(batch.step):
            size = batch.images.shape[-1]
            ranks = uniform(key(seed, "patches", batch.step), batch.positions, config.kept_patches(size))
            patches = send(np.argsort(ranks)[:, : config.kept_patches(size, dropped)], device)
        return batch.images, draws, patches, *self.targets(corpus, batch)

    def largest_inputs(self, count: int, image_size: int, device: torch.device, width: int = 1) -> tuple[Any, ...]:
        """Like those of a real step at full size, so that what is compiled for them serves the steps too."""
        images = torch.zeros(count, 3, image_size, image_size, device=device)
        draws = np.ones((count, self.model.branches)) if self.model.config.drop_path else None  # nothing is dropped
        numbers = torch.zeros(count, width, dtype=torch.long, device=device)
        return images, draws, None, numbers, numbers.float()

    def stored_tensors(self) -> dict[str, Tensor]:
        """By the names that checkpoints use: timm's for the image model, and `objective.*` for the rest."""
        return {
            name.removeprefix("model.") if name.startswith("model.") else f"objective.{name}": tensor
            for name, tensor in self.state_dict(keep_vars=True).items()
        }


def classification_loss(logits: Tensor, labels: Tensor, weights: Tensor, sigmoid: bool, smoothing: float) -> Tensor:
    """Both losses are linear in the targets, so no dense target is ever built. Returns one value a sample."""
    logits = logits.float()
    matched = (logits.gather(1, labels) * weights).sum(1)
    if smoothing:
        matched = torch.lerp(matched, logits.mean(1), smoothing)
    return (F.softplus(logits).sum(1) if sigmoid else logits.logsumexp(1)) - matched


class Classification(Objective):
    def __init__(self, model: Encoder, train: Train) -> None:
        super().__init__(model)
        self.sigmoid, self.smoothing = train.objective == "sigmoid", train.label_smoothing

    def targets(self, corpus: Corpus, batch: Batch) -> tuple[Tensor, Tensor]:
        return sparse_targets(corpus.mixture, batch, sum_to_one=not self.sigmoid)

    def forward(self, images: Tensor, draws: np.ndarray | None, patches: Tensor | None, *targets: Tensor) -> Tensor:
        labels, weights = targets
        return classification_loss(
            self.model(images, draws, patches), labels, weights, self.sigmoid, self.smoothing
        ).sum()

    def assess(self, corpus: Corpus, runner: Runner) -> dict[str, float | str]:
        right = [hits(runner.predict(self.model, split).top, split.labels) for split in corpus.validation]
        return dict(accuracy_of(np.concatenate(right))) if right else {}
