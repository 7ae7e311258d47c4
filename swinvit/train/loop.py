"""The training loop, for every objective and layout."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from swinvit.console import Progress
from swinvit.data.batches import make_batch
from swinvit.data.loader import Decoded, load_steps
from swinvit.data.order import split_evenly
from swinvit.data.randomness import key
from swinvit.train.layout import unit_of
from swinvit.train.session import Session
from swinvit.train.watchdog import READING


def micro_batches(run: Session, decoded: Decoded, step: int) -> Iterator[tuple[tuple[Any, ...], bool]]:
    """The model's inputs, and whether they count: a rank that has run out of images repeats some, with no weight."""
    unit = unit_of(run.recipe)
    for positions in split_evenly(run.share, run.engine.layout.micro_steps, unit):
        batch = make_batch(run.corpus, decoded, step, run.share, positions or run.share[:unit], run.apply_augmentation)
        yield run.engine.objective.inputs(run.corpus, batch), bool(positions)


def train(run: Session) -> str | None:
    """Returns why it stopped early, if it did."""
    recipe, schedule = run.recipe, run.corpus.schedule
    steps = range(run.start, schedule.total)
    loader = load_steps(run.corpus, run.share, steps, run.workers, run.ranks.device)
    with closing(loader), Progress("Training", schedule.total, run.start) as progress:
        for step in steps:
            run.beat(READING, step)
            began, decoded = time.perf_counter(), next(loader)
            run.meter.add(decoded.bad, waited=time.perf_counter() - began)

            run.beat("computing", step)
            if recipe.model.dropout or recipe.model.attention_dropout:
                torch.manual_seed(key(recipe.train.seed, f"dropout on rank {run.ranks.rank}", step))
            loss, grad_norm = run.engine.update(micro_batches(run, decoded, step), schedule.lr(step))

            done, (stop, save) = step + 1, run.votes.count()
            last, stop = done == schedule.total, "run.stop_at" if done == recipe.run.stop_at else stop
            if last or done % recipe.run.log_every == 0:
                run.log_training(done, loss, grad_norm)
            if last or schedule.is_multiple(done, recipe.run.val_every):
                run.assess(done)
            if schedule.is_multiple(done, recipe.run.inspect_every):
                run.inspect(done)
            if last or stop or save or run.checkpoint_is_due(done):
                run.save(done)
            progress.advance(quiet=True)
            if stop and not last:
                return stop
    return None
