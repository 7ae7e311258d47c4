"""A pretraining run, with the jobs and figures that go with it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from swinvit.data.corpus import Corpus
from swinvit.jobs.scheduled import check_tasks, start_from_training
from swinvit.jobs.slurm import refuse_output_inside_container
from swinvit.models.encoder import Encoder
from swinvit.parallel.ranks import join
from swinvit.processes import StopSignals
from swinvit.recipe.loading import load_recipe, with_overrides
from swinvit.recipe.schema import Recipe
from swinvit.runs.folder import RunFolder
from swinvit.runs.tracking import require_installed
from swinvit.train.launch import Outcome, run_recipe
from swinvit.train.place import Hooks


def _draw_figures(model: Encoder, corpus: Corpus, board: SummaryWriter | None, step: int) -> None:
    from swinvit.report.inspection import log_figures  # matplotlib is slow to import

    log_figures(model, corpus, board, step)


def run_pretraining(recipe: Recipe, signals: StopSignals) -> Outcome:
    refuse_output_inside_container(RunFolder.of(recipe).path)
    require_installed(recipe.run.trackers)
    # The tasks' data is looked at once a start, since listing a large task would hold up training.
    versions = join().on_leader(lambda: check_tasks(recipe))
    hooks = Hooks(draw_figures=_draw_figures)
    if recipe.transfer.submit:
        hooks = Hooks(
            transfer_is_due=start_from_training,
            draw_figures=_draw_figures,
            has_begun=partial(start_from_training, versions=versions),
        )
    return run_recipe(recipe, signals, hooks)


def pretrain(recipe: Recipe | str | Path, overrides: Sequence[str] = ()) -> Outcome:
    """Trains, or continues what `run.dir` holds. Ctrl-C, or a notebook's stop button, saves the run and returns.

    `recipe` is what `load_recipe` returns or takes, and each override is a `key=value` string.
    """
    loaded = with_overrides(recipe, overrides) if isinstance(recipe, Recipe) else load_recipe(recipe, overrides)
    signals = StopSignals(ends_the_process=False)
    with signals.installed():
        return run_pretraining(loaded, signals)
