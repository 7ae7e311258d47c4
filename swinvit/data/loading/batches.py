"""Augmented micro-batches, with the targets that the objective has asked for."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.dataset import blocks
from swinvit.data.images.augment import Apply, apply_plainly, augment
from swinvit.data.images.custom import CustomAugmentation
from swinvit.data.images.draws import Draws
from swinvit.data.loading.loader import Decoded
from swinvit.data.needs import Needs, Targets
from swinvit.kernels.upload import send
from swinvit.recipe.schema import Recipe

CPU_CHUNK_PIXELS = 1 << 19  # a CPU is quickest on as many images at a time as fit its cache
LONG_CAPTION = "a " * 1000


@dataclass(frozen=True)
class Labels:
    """An image may have several, and has its partner's too after mixup or CutMix."""

    numbers: Tensor  # [B, K], of classes
    weights: Tensor  # [B, K]; 0 where an image has fewer than K

    def dense(self, classes: int) -> Tensor:
        """Returns the weight of every class, [B, classes]."""
        return self.weights.new_zeros(len(self.numbers), classes).scatter_add_(1, self.numbers, self.weights)


@dataclass(frozen=True)
class Batch:
    """One rank's micro-batch."""

    views: list[Tensor]  # each [B, 3, size, size], normalised
    random: Draws
    rows: np.ndarray  # in the corpus
    labels: Labels | None = None
    captions: list[str] | None = None
    patch_drop: float = 0.0
    counts: bool = True  # false where it only keeps this rank in step with the others, or tries the memory

    @property
    def images(self) -> Tensor:
        """The first view."""
        return self.views[0]

    @property
    def step(self) -> int:
        return self.random.step

    def __len__(self) -> int:
        return len(self.rows)


def largest_batch(needs: Needs, count: int, image_size: int, device: torch.device) -> Batch:
    """Returns a blank batch as large as that of any real step, so that what is compiled for it serves the steps too."""
    views = [torch.zeros(count, 3, size, size, device=device) for size in needs.view_sizes(image_size)]
    numbers = torch.zeros(count, 1, dtype=torch.long, device=device)
    return Batch(
        views=views,
        random=Draws(seed=None, step=0, positions=range(count), device=device),
        rows=np.zeros(count, np.int64),
        labels=Labels(numbers, numbers.float()) if needs.targets.are_labels else None,
        captions=[LONG_CAPTION] * count if needs.targets is Targets.TEXT else None,
        counts=False,
    )


class BatchMaker:
    """`apply` is what carries the augmentation out: plain PyTorch, or the fused kernels."""

    def __init__(self, corpus: Corpus, apply: Apply = apply_plainly) -> None:
        self.corpus = corpus
        self.apply = apply
        self.view_recipes = corpus.needs.view_recipes(corpus.recipe)
        self.custom = CustomAugmentation.of(corpus.recipe.augment)

    def _view(self, recipe: Recipe, pixels: Tensor, step: int, positions: range) -> tuple[Tensor, np.ndarray]:
        """Returns the model's input, and each image's share of its own label."""
        if self.custom:
            pixels = self.custom(pixels, Draws(recipe.train.seed, step, positions, pixels.device))
        if pixels.is_cpu:
            images = torch.from_numpy(np.empty(pixels.shape, np.float32))  # NumPy asks for huge pages
            chunk = 2 * math.ceil(CPU_CHUNK_PIXELS / pixels[0].numel())  # even, since pairs are mixed
        else:
            images = torch.empty_like(pixels, dtype=torch.float32)
            chunk = len(pixels)
        strength = self.corpus.timeline.augment_strength(step)
        own_shares = [
            augment(pixels[part], images[part], recipe, step, positions[part], strength, self.apply)
            for part in blocks(len(pixels), chunk)
        ]
        return images, np.concatenate(own_shares)

    def _labels(self, rows: np.ndarray, own_share: np.ndarray, device: torch.device) -> Labels:
        numbers = self.corpus.mixture.labels(rows)
        weights = (numbers >= 0).astype(float)
        if self.corpus.needs.targets is Targets.LABELS:
            weights /= weights.sum(1, keepdims=True)
        if (own_share < 1).any():
            partners = np.minimum(np.arange(len(rows)) ^ 1, len(rows) - 1)  # 1, 0, 3, 2, ...; an odd one has itself
            own = own_share[:, None]
            numbers = np.hstack([numbers, numbers[partners]])
            weights = np.hstack([weights * own, weights[partners] * (1 - own)])
        return Labels(send(numbers.clip(0), device), send(weights, device))

    def make(self, decoded: Decoded, step: int, share: range, positions: range, counts: bool = True) -> Batch:
        """Makes the batch of those `positions`, which lie in the `share` of the global batch that was decoded."""
        corpus = self.corpus
        targets = corpus.needs.targets
        part = slice(positions.start - share.start, positions.stop - share.start)
        rows = decoded.rows[part]
        device = decoded.views[0].device
        made = [
            self._view(recipe, each[part], step, positions) for recipe, each in zip(self.view_recipes, decoded.views)
        ]
        _, own_share = made[0]
        return Batch(
            views=[images for images, _ in made],
            random=Draws(corpus.recipe.train.seed, step, positions, device),
            rows=rows,
            labels=self._labels(rows, own_share, device) if targets.are_labels else None,
            captions=list(map(corpus.mixture.caption, rows.tolist())) if targets is Targets.TEXT else None,
            patch_drop=corpus.timeline.patch_drop(step),
            counts=counts,
        )
