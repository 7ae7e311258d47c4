"""A pretraining run, with the jobs and figures that go with it."""

from functools import partial
from typing import Any

from swinvit import checkpoints
from swinvit.data.corpus import Corpus
from swinvit.jobs.scheduled import check_tasks, start_from_training
from swinvit.jobs.slurm import refuse_output_inside_container
from swinvit.models.encoder import Encoder
from swinvit.processes import StopSignals
from swinvit.recipe.schema import Recipe
from swinvit.train.launch import run_recipe
from swinvit.train.ranks import join
from swinvit.train.run_folder import RunFolder
from swinvit.train.session import Hooks


def _draw_figures(model: Encoder, corpus: Corpus, board: Any, step: int) -> None:
    from swinvit.report.inspection import log_figures  # matplotlib is slow to import

    log_figures(model, corpus, board, step)


def has_reached_stop_at(recipe: Recipe) -> bool:
    """Whether a run that left before its end did so at `run.stop_at`, and not for a signal or a deadline."""
    stop_at = recipe.run.stop_at
    if stop_at is None:
        return False
    # Rank 0 wrote the checkpoint, and other nodes may not see it yet.
    saved = join().on_leader(lambda: checkpoints.list_checkpoints(RunFolder.of(recipe).path))
    return any(checkpoints.step_of(checkpoint) >= stop_at for checkpoint in saved)


def pretrain(recipe: Recipe, signals: StopSignals) -> bool:
    """Returns whether the run is now complete."""
    refuse_output_inside_container(RunFolder.of(recipe).path)
    versions = join().on_leader(lambda: check_tasks(recipe))
    if not recipe.transfer.submit:
        return run_recipe(recipe, signals, Hooks(draw_figures=_draw_figures))
    # The tasks' data is looked at once a start, since listing a large task would hold up training.
    hooks = Hooks(start_from_training, _draw_figures, has_begun=partial(start_from_training, versions=versions))
    return run_recipe(recipe, signals, hooks)
