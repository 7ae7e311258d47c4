"""The training loop, for every objective and layout."""

from contextlib import closing

import torch

from swinvit.console import Progress, warn
from swinvit.data.loading.loader import load_steps
from swinvit.data.randomness import key
from swinvit.optim.schedule import learning_rate, weight_decay
from swinvit.parallel.inference import OutageOnAllRanks
from swinvit.parallel.stopping import OUTAGE
from swinvit.train.feed import Feed
from swinvit.train.run import Run
from swinvit.train.running_out import StepOutOfMemory


def _take_step(run: Run, feed: Feed, step: int) -> None:
    recipe, timeline, ranks = run.corpus.recipe, run.corpus.timeline, run.place.ranks
    run.checkpointer.raise_if_failed()
    run.profiler.before_step(step)
    if recipe.model.dropout or recipe.model.attention_dropout or not run.engine.layout.is_built_in:
        torch.manual_seed(key(recipe.train.seed, f"dropout on rank {ranks.rank}", step))
    lr = learning_rate(timeline, step)
    run.engine.optimizer.weight_decay = weight_decay(timeline, step)
    try:
        result = run.engine.update(feed.take(), lr, meanwhile=feed.read_ahead)
    except torch.OutOfMemoryError as error:
        raise StepOutOfMemory from error
    run.engine.after_step(step)
    run.monitor.window.add(result)

    done = step + 1
    run.stopping.wait()
    if done == timeline.total or done % recipe.run.log_every == 0:
        run.monitor.log_step(done, lr, run.engine)


def _after_step(run: Run, done: int) -> str | None:
    """Validates, inspects and saves where that is due. Returns why to stop early, if at all."""
    settings, timeline = run.corpus.recipe.run, run.corpus.timeline
    is_last = done == timeline.total
    decision = run.stopping.decide()
    stop = "run.stop_at" if done == settings.stop_at else decision.stop
    if is_last or timeline.is_multiple(done, settings.val_every):
        try:
            run.validator.validate(done)
        except OutageOnAllRanks as outage:
            if is_last:
                raise  # saving now would make the run complete without its final validation
            warn(f"{outage} Step {done} has no validation.")
            stop = OUTAGE
    if timeline.is_multiple(done, settings.inspect_every) and stop != OUTAGE:
        run.validator.inspect(done)
    if is_last or stop or decision.save or run.checkpointer.is_due(done):
        run.place.watchdog.beat("saving")
        run.monitor.flush()
        run.checkpointer.save(done, run.monitor.check_health(), run.monitor.window.unlogged())
        run.stopping.note_save()
    return None if is_last else stop


def train(run: Run) -> str | None:
    """Returns why it stopped early, if it did."""
    total = run.corpus.timeline.total
    steps = range(run.first_step, min(total, run.corpus.recipe.run.stop_at or total))
    loader = load_steps(run.corpus, run.share, steps, run.workers, run.place.ranks.device)
    with closing(loader), Progress("Training", total, run.first_step) as progress:
        feed = Feed(run, loader, steps)
        for step in steps:
            _take_step(run, feed, step)
            stop = _after_step(run, step + 1)
            progress.advance(quiet=True)
            if stop:
                return stop
    return None
