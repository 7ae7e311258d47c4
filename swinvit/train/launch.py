"""Starting or continuing a run: check everything, take the folder, train, and leave a record."""

import gc
import os
import socket
import uuid
from contextlib import ExitStack
from pathlib import Path

import torch

from swinvit import checkpoints
from swinvit.console import say
from swinvit.data.corpus import open_corpus
from swinvit.errors import UserError
from swinvit.files import remove
from swinvit.processes import StopSignals
from swinvit.recipe.schema import Recipe
from swinvit.train import hardware
from swinvit.train.building import build_objective, choose_layout, with_weights_inputs
from swinvit.train.layout import shares
from swinvit.train.lock import Lock
from swinvit.train.loop import train
from swinvit.train.ranks import join
from swinvit.train.run_folder import RunFolder
from swinvit.train.session import Hooks, Place, Session
from swinvit.train.watchdog import Watchdog


def _announce(run: Session, resumed: bool) -> None:
    engine, corpus, layout = run.engine, run.corpus, run.engine.layout
    nodes = hardware.preflight(corpus, run.ranks, layout.precision, run.share, run.start)
    facts = {
        "engine": engine.kind,
        "ranks": run.ranks.world,
        "precision": layout.precision,
        "residual": "bf16" if engine.objective.model.residual_dtype else "fp32",
        "offload": layout.offload,
        "compiled": layout.compiled,
        "cuda_graphs": layout.graphed,
        "device": hardware.device_name(run.ranks.device),
        "micro_batch_size": run.micro_batch_size,
        "micro_steps": layout.micro_steps,
        "workers": run.workers,
    }
    parameters = sum(shape.numel() for shape in engine.shapes.values())
    say(f"{parameters / 1e6:.1f}M parameters, " + ", ".join(f"{name} {value}" for name, value in facts.items()))
    clean = ", ".join(test["name"] for test in run.card.origin["clean_against"]) or "no test set"
    targets = f"in {len(corpus.classes):,} classes" if corpus.classes else "with captions"
    say(f"{corpus.order.size:,} samples {targets}, {corpus.selection.excluded:,} excluded, clean against {clean}.")
    say(f"{'Continuing' if run.start else 'Starting'} at step {run.start} of {corpus.schedule.total}.")
    if run.ranks.leads:
        run.folder.record(
            "started",
            step=run.start,
            total=corpus.schedule.total,
            resumed=resumed,
            cwd=os.getcwd(),
            job=os.environ.get("SLURM_JOB_ID"),
            **facts,
            software=hardware.software(),
            nodes=nodes,
            data=run.card.origin,
        )


def run_recipe(recipe: Recipe, signals: StopSignals | None = None, hooks: Hooks | None = None) -> bool:
    """Trains, or continues what `run.dir` holds. Returns whether the run is now complete."""
    ranks, hooks, recipe = join(), hooks or Hooks(), with_weights_inputs(recipe)
    layout, hosts = choose_layout(recipe, ranks.device), ranks.gather(socket.gethostname())
    shares(recipe, ranks.world)
    gc.collect()  # an earlier run in this process is a cycle of objects that holds device memory
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it
    torch.use_deterministic_algorithms(recipe.train.deterministic)
    corpus = ranks.leader_first(lambda: open_corpus(recipe, check=ranks.leads))
    corpus.check_cache(len(set(hosts)))
    objective = build_objective(recipe, corpus.classes)
    folder = RunFolder(Path(recipe.run.dir or "").expanduser())
    lock = Lock(folder.path)

    with ExitStack() as held:

        def take_folder() -> tuple[Path | None, int, Path]:
            held.enter_context(lock)
            checkpoint = folder.find_start(recipe, corpus.identity())
            start = checkpoints.read_manifest(checkpoint)["step"] if checkpoint else 0
            if start >= corpus.schedule.total and not checkpoints.list_checkpoints(folder.path):
                raise UserError(f"run.branch_from is at step {start}, which is not before the end. Raise train.steps.")
            folder.begin(recipe, start)
            remove(folder.path / ".trouble")
            if hooks.transfer_is_due:
                hooks.transfer_is_due(folder.path)
            return checkpoint, start, folder.path / ".trouble" / uuid.uuid4().hex

        checkpoint, start, reports = ranks.on_leader(take_folder)
        if start >= corpus.schedule.total:
            say(f"{folder.path} is complete, at step {start}.")
            return True
        if recipe.run.stop_at and start >= recipe.run.stop_at:
            raise UserError(f"{folder.path} has reached run.stop_at={recipe.run.stop_at}. Raise or remove it.")
        watchdog = Watchdog(folder, reports, ranks.rank, hosts, 60 * recipe.run.stall_minutes)
        held.callback(watchdog.stopped.set)
        try:
            run = Session(
                corpus,
                objective,
                layout,
                Place(ranks, folder, watchdog, signals or StopSignals(), lock.check),
                checkpoint,
                hooks,
            )
            _announce(run, resumed=bool(checkpoint and checkpoint.is_relative_to(folder.path)))
            reason = train(run)
            run.close()
        except Exception as error:
            verdict = watchdog.explain(error)
            raise verdict from error.__cause__ if verdict is error else None
        if ranks.leads:
            folder.record("stopped" if reason else "finished", step=run.done, **({"reason": reason} if reason else {}))
    say(
        f"Stopped by {reason} and saved at step {run.done}. The same command continues."
        if reason
        else f"Finished: {folder.path}"
    )
    return reason is None
