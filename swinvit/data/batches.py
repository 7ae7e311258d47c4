"""Augmented micro-batches with their targets."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from swinvit.console import warn
from swinvit.data.augment import Apply, apply_plainly, augment
from swinvit.data.corpus import Corpus, open_corpus
from swinvit.data.dataset import blocks
from swinvit.data.loader import Decoded, default_workers, load_steps
from swinvit.data.mixture import Mixture
from swinvit.errors import UserError
from swinvit.files import append_record, read_records
from swinvit.kernels.upload import send
from swinvit.recipe.schema import Recipe

CPU_CHUNK_PIXELS = 1 << 19


@dataclass(frozen=True)
class Batch:
    step: int
    positions: range  # in the global batch
    rows: np.ndarray
    images: Tensor
    own_share: np.ndarray  # of each image's label; the rest is its partner's


def make_batch(
    corpus: Corpus, decoded: Decoded, step: int, share: range, positions: range, apply: Apply = apply_plainly
) -> Batch:
    """Augments those `positions` of the `share` that was decoded."""
    part = slice(positions.start - share.start, positions.stop - share.start)
    pixels, strength = decoded.pixels[part], corpus.schedule.augment_strength(step)
    if pixels.is_cpu:
        # NumPy asks for huge pages, and a CPU is quicker on as many images at a time as fit its cache.
        images, count = (
            torch.from_numpy(np.empty(pixels.shape, np.float32)),
            2 * -(-CPU_CHUNK_PIXELS // pixels[0].numel()),
        )
    else:
        images, count = torch.empty_like(pixels, dtype=torch.float32), len(pixels)
    shares = [
        augment(pixels[at], images[at], corpus.recipe, step, positions[at], strength, apply)
        for at in blocks(len(pixels), count)
    ]
    return Batch(step, positions, decoded.rows[part], images, np.concatenate(shares))


def sparse_targets(mixture: Mixture, batch: Batch, sum_to_one: bool) -> tuple[Tensor, Tensor]:
    """Labels and their weights, both [B, K]. A sample's several labels share its weight, or each has all of it."""
    labels = mixture.labels(batch.rows)
    weights = (labels >= 0) / ((labels >= 0).sum(1, keepdims=True) if sum_to_one else 1.0)
    if (batch.own_share < 1).any():
        partner = np.minimum(np.arange(len(labels)) ^ 1, len(labels) - 1)
        own = batch.own_share[:, None]
        labels, weights = np.hstack([labels, labels[partner]]), np.hstack([weights * own, weights[partner] * (1 - own)])
    return send(labels.clip(0), batch.images.device), send(weights, batch.images.device)


class BadSamples:
    """The distinct undecodable samples that a run has met, held against its budget."""

    def __init__(self, corpus: Corpus, log: Path | None = None, writes: bool = True) -> None:
        self.mixture, self.log = corpus.mixture, log if writes else None
        self.rows = {record["row"] for record in read_records(log)} if log else set()
        budget = corpus.recipe.data.max_bad
        self.budget = max(10, corpus.order.size // 1000) if budget is None else budget

    def add(self, faults: Iterable[tuple[int, str]]) -> None:
        for row, reason in faults:
            if row not in self.rows:
                self.rows.add(row)
                warn(f"Replaced the undecodable image {self.mixture.where(row)}: {reason}.")
                if self.log:
                    append_record(self.log, {"row": row, "sample": self.mixture.where(row), "reason": reason})
        if len(self.rows) > self.budget:
            raise UserError(
                f"{len(self.rows)} images of {self.mixture.name} are undecodable, more than "
                f"data.max_bad={self.budget}. List them with `swinvit audit` and exclude them, or raise it."
            )


def train_batches(recipe: Recipe, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's whole batch, from step `start`, as the model would be given it.

    Targets are class numbers [B] or, with mixing or multiple labels, weights [B, classes] before label smoothing.
    """
    corpus = open_corpus(recipe)
    if not corpus.classes:
        raise UserError("train_batches yields class targets, which train.objective=caption has none of.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workers = default_workers(device) if recipe.data.workers is None else recipe.data.workers
    positions, steps, bad = range(recipe.train.batch_size), range(start, corpus.schedule.total), BadSamples(corpus)
    with closing(load_steps(corpus, positions, steps, workers, device)) as loader:
        for step, decoded in zip(steps, loader):
            bad.add(decoded.bad)
            batch = make_batch(corpus, decoded, step, positions, positions)
            labels, weights = sparse_targets(corpus.mixture, batch, recipe.train.objective == "softmax")
            if recipe.mixes or corpus.mixture.has_several_labels:
                yield batch.images, weights.new_zeros(len(labels), len(corpus.classes)).scatter_add_(1, labels, weights)
            else:
                yield batch.images, labels[:, 0]
