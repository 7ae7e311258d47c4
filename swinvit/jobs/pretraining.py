"""A pretraining run, with the jobs and figures that go with it."""

from pathlib import Path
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
from swinvit.train.session import Hooks


def _draw_figures(model: Encoder, corpus: Corpus, board: Any, step: int) -> None:
    from swinvit.report.inspection import log_figures  # matplotlib is slow to import

    log_figures(model, corpus, board, step)


def _folder_of(recipe: Recipe) -> Path:
    return Path(recipe.run.dir or "").expanduser()


def has_reached_stop_at(recipe: Recipe) -> bool:
    """Whether a run that left before its end did so at `run.stop_at`, and not for a signal or a deadline."""
    stop_at = recipe.run.stop_at
    if stop_at is None:
        return False
    # Rank 0 wrote the checkpoint, and other nodes may not see it yet.
    saved = join().on_leader(lambda: checkpoints.list_checkpoints(_folder_of(recipe)))
    return any(checkpoints.step_of(checkpoint) >= stop_at for checkpoint in saved)


def pretrain(recipe: Recipe, signals: StopSignals) -> bool:
    """Returns whether the run is now complete."""
    refuse_output_inside_container(_folder_of(recipe))
    join().on_leader(lambda: check_tasks(recipe))
    return run_recipe(recipe, signals, Hooks(start_from_training if recipe.transfer.submit else None, _draw_figures))
