"""plan, pretrain, status, run and init."""

import os

import typer

from swinvit.cli.common import Overrides, Procs, RecipeName, on_ranks

commands = typer.Typer()


@commands.command()
def pretrain(recipe: RecipeName, overrides: Overrides = None, procs: Procs = 1) -> None:
    """Train, or continue what run.dir holds."""
    from swinvit.processes import StopSignals
    from swinvit.recipe.loading import load_recipe

    signals = StopSignals()
    signals.install()  # before the slow imports
    loaded = load_recipe(recipe, overrides or [])
    on_ranks(procs)
    from swinvit.train.launch import run_recipe

    if not run_recipe(loaded, signals):
        # The Slurm scripts ask for a status that tells them to requeue.
        raise typer.Exit(int(os.environ.get("SWINVIT_STOPPED_STATUS", 0)) if not loaded.run.stop_at else 0)
