"""A recipe's batches, for looking at them or for a training loop of the user's own."""

from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor

from swinvit.data.loading.bad_samples import BadSamples
from swinvit.data.loading.batches import BatchMaker
from swinvit.data.loading.loader import default_workers, load_steps
from swinvit.errors import UserError
from swinvit.recipe.schema import Recipe
from swinvit.train.building import corpus_for


def train_batches(recipe: Recipe, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's whole batch, from step `start`, as the model would be given it.

    Targets are class numbers [B] or, with mixing or several labels, weights [B, classes] before label smoothing.
    """
    corpus = corpus_for(recipe)
    if not corpus.classes:
        raise UserError(
            f"train_batches yields class targets, which train.objective={recipe.train.objective} has none of."
        )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    workers = default_workers(device) if recipe.data.workers is None else recipe.data.workers
    positions, steps = range(recipe.train.batch_size), range(start, corpus.timeline.total)
    maker, bad = BatchMaker(corpus), BadSamples(corpus)
    are_dense = recipe.mixes or corpus.mixture.has_several_labels
    with closing(load_steps(corpus, positions, steps, workers, device)) as loader:
        for step, decoded in zip(steps, loader):
            bad.add(decoded.bad)
            batch = maker.make(decoded, step, positions, positions)
            assert batch.labels
            yield batch.images, batch.labels.dense(len(corpus.classes)) if are_dense else batch.labels.numbers[:, 0]
