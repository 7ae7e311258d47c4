"""A pretraining run, with the jobs and figures that go with it."""

from typing import Any

from swinvit.data.corpus import Corpus
from swinvit.jobs.scheduled import check_tasks, start_from_training
from swinvit.models.encoder import Encoder
from swinvit.processes import StopSignals
from swinvit.recipe.schema import Recipe
from swinvit.train.launch import run_recipe
from swinvit.train.ranks import join
from swinvit.train.session import Hooks


def _draw_figures(model: Encoder, corpus: Corpus, board: Any, step: int) -> None:
    from swinvit.report.inspection import log_figures  # matplotlib is slow to import

    log_figures(model, corpus, board, step)


def pretrain(recipe: Recipe, signals: StopSignals) -> bool:
    """Returns whether the run is now complete."""
    join().on_leader(lambda: check_tasks(recipe))
    return run_recipe(recipe, signals, Hooks(start_from_training if recipe.transfer.submit else None, _draw_figures))
