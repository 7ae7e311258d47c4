"""The training loop, for every objective and layout."""

from contextlib import closing

import torch

from swinvit.console import Progress, warn
from swinvit.data.loader import load_steps
from swinvit.data.randomness import key
from swinvit.train.feed import Feed
from swinvit.train.inference import OutageOnAllRanks
from swinvit.train.running_out import StepOutOfMemory
from swinvit.train.session import Session
from swinvit.train.votes import OUTAGE


def _after_step(run: Session, done: int, stop: str | None, save: bool) -> str | None:
    """Validates, inspects and saves where that is due. Returns why to stop, if at all."""
    settings, schedule = run.recipe.run, run.corpus.schedule
    last = done == schedule.total
    if last or schedule.is_multiple(done, settings.val_every):
        try:
            run.assess(done)
        except OutageOnAllRanks as outage:
            if last:
                raise  # saving now would make the run complete without its final validation
            warn(f"{outage} Step {done} has no validation.")
            stop = OUTAGE
    if schedule.is_multiple(done, settings.inspect_every) and stop != OUTAGE:
        run.inspect(done)
    if last or stop or save or run.checkpoint_is_due(done):
        run.save(done)
    return None if last else stop


def train(run: Session) -> str | None:
    """Returns why it stopped early, if it did."""
    recipe, schedule = run.recipe, run.corpus.schedule
    steps = range(run.start, min(schedule.total, recipe.run.stop_at or schedule.total))
    loader = load_steps(run.corpus, run.share, steps, run.workers, run.ranks.device)
    with closing(loader), Progress("Training", schedule.total, run.start) as progress:
        feed = Feed(run, loader, steps)
        for step in steps:
            run.begin_step(step)
            if recipe.model.dropout or recipe.model.attention_dropout:
                torch.manual_seed(key(recipe.train.seed, f"dropout on rank {run.ranks.rank}", step))
            try:
                loss, grad_norm = run.engine.update(feed.take(), schedule.lr(step), meanwhile=feed.read_ahead)
            except torch.OutOfMemoryError as error:
                raise StepOutOfMemory from error

            done = step + 1
            stop, save = run.votes.count()
            if done == recipe.run.stop_at:
                stop = "run.stop_at"
            if done == schedule.total or done % recipe.run.log_every == 0:
                run.log_training(done, loss, grad_norm)
            stop = _after_step(run, done, stop, save)
            progress.advance(quiet=True)
            if stop:
                return stop
    return None
