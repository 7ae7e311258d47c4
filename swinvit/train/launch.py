"""Starting or continuing a run: check everything, take the folder, train, and leave a record."""

import gc
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from swinvit.console import say
from swinvit.data.corpus import Corpus, Subset
from swinvit.data.remote.addresses import is_remote
from swinvit.errors import Diverged, Outage, UserError
from swinvit.parallel.choosing import backend_for, choose_layout
from swinvit.parallel.layout import Layout, shares
from swinvit.parallel.ranks import join
from swinvit.parallel.stopping import OUTAGE
from swinvit.partials import remove
from swinvit.processes import StopSignals
from swinvit.recipe.schema import Recipe
from swinvit.runs import checkpoints
from swinvit.runs.folder import RunFolder
from swinvit.runs.lock import Lock
from swinvit.runs.watchdog import Watchdog
from swinvit.train.announcing import announce_run
from swinvit.train.building import build_objective, corpus_for, saved_architecture, with_real_model
from swinvit.train.loop import train
from swinvit.train.place import Hooks, Place, Start
from swinvit.train.records import code_in, identity_of
from swinvit.train.run import Run, assemble_run
from swinvit.train.running_out import StepOutOfMemory, known_too_large, prepare_to_go_smaller

TROUBLE = ".trouble"  # the folder of the watchdogs' reports


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int  # of its last checkpoint
    is_complete: bool


def _take_folder(folder: RunFolder, corpus: Corpus, layout: Layout, hooks: Hooks) -> Start:
    """On rank 0, which holds the lock."""
    recipe, identity = corpus.recipe, identity_of(corpus)
    checkpoint = folder.find_start(recipe, identity)
    step = checkpoints.read_manifest(checkpoint).step if checkpoint else 0
    if step >= corpus.timeline.total and not checkpoints.list_checkpoints(folder.path):
        raise UserError(f"run.branch_from is at step {step}, which is not before the end. Raise train.steps.")
    folder.begin(recipe, step)
    folder.keep_code(code_in(recipe))
    remove(folder.path / TROUBLE)
    if hooks.has_begun:
        hooks.has_begun(folder.path)
    return Start(checkpoint, step, identity, known_too_large(folder, recipe, layout, join()))


def _stall_seconds(corpus: Corpus) -> float:
    """Waiting out an outage is no stall."""
    recipe = corpus.recipe
    datasets = [*corpus.mixture.datasets, *(split.reader.dataset for split in corpus.validation)]
    has_remote = any(is_remote(shard.address) for dataset in datasets for shard in dataset.shards)
    return 60 * (recipe.run.stall_minutes + (recipe.data.patience_minutes if has_remote else 0))


def _conclude(run: Run, reason: str | None) -> Outcome:
    folder, step, leads = run.place.folder, run.checkpointer.last_saved, run.place.ranks.leads
    if reason is None:
        if leads:
            folder.record("finished", step=step)
        say(f"Finished: {folder.path}")
        return Outcome(folder.path, step, is_complete=True)
    if leads:
        folder.record("stopped", step=step, reason=reason)
    condition = ", once that is raised or removed" if reason == "run.stop_at" else ""
    message = f"Stopped by {reason} and saved at step {step}. The same command continues{condition}."
    if reason == OUTAGE:
        raise Outage(message)
    say(message)
    return Outcome(folder.path, step, is_complete=False)


@contextmanager
def _tidied_after_an_error(run: Run) -> Iterator[None]:
    """A checkpoint that is being written is finished, and a notebook can start another run."""
    try:
        yield
    except BaseException as error:
        is_alone = run.place.ranks.world == 1  # otherwise the ranks may be out of step, and the job ends anyway
        if is_alone or isinstance(error, Diverged):
            with suppress(UserError):
                run.checkpointer.wait()
        if is_alone:
            run.engine.close()
            run.monitor.close()
        raise


def _train(run: Run, start: Start) -> Outcome | None:
    with _tidied_after_an_error(run):
        announce_run(run, resumed=bool(start.checkpoint and start.checkpoint.is_relative_to(run.place.folder.path)))
        try:
            reason = train(run)
        except StepOutOfMemory:
            prepare_to_go_smaller(run)
            return None
    run.close()
    return _conclude(run, reason)


def _launch(corpus: Corpus, layout: Layout, hosts: list[str], signals: StopSignals, hooks: Hooks) -> Outcome | None:
    """Returns None if it ran out of memory and all ranks can try again."""
    gc.collect()  # an earlier run in this process is a cycle of objects that holds device memory
    recipe, ranks = corpus.recipe, join()
    saved = ranks.on_leader(lambda: saved_architecture(recipe))
    objective = backend_for(layout).build(lambda: build_objective(recipe, corpus.classes, saved), ranks)
    folder = RunFolder.of(recipe)
    lock = Lock(folder.path)
    with ExitStack() as held:

        def lock_and_take() -> Start:
            folder.reserve()
            held.enter_context(lock)
            return _take_folder(folder, corpus, layout, hooks)

        start = ranks.on_leader(lock_and_take)
        if start.step >= corpus.timeline.total:
            say(f"{folder.path} is complete, at step {start.step}.")
            if corpus.validation:
                say("Its scores are of the validation data that it had then. `swinvit evaluate` scores any other.")
            return Outcome(folder.path, start.step, is_complete=True)
        if recipe.run.stop_at and start.step >= recipe.run.stop_at:
            raise UserError(f"{folder.path} has reached run.stop_at={recipe.run.stop_at}. Raise or remove it.")
        reports = folder.path / TROUBLE / ranks.on_leader(lambda: uuid.uuid4().hex)
        watchdog = Watchdog(folder, reports, ranks.rank, hosts, _stall_seconds(corpus))
        held.callback(watchdog.stopped.set)
        with watchdog.explaining():
            place = Place(ranks, folder, watchdog, signals, lock.check, hooks)
            return _train(assemble_run(corpus, objective, layout, place, start), start)


def run_recipe(
    recipe: Recipe, signals: StopSignals | None = None, hooks: Hooks | None = None, subset: Subset | None = None
) -> Outcome:
    """Trains, or continues what `run.dir` holds."""
    ranks = join()
    recipe = ranks.on_leader(partial(with_real_model, recipe))
    layout = choose_layout(recipe, ranks.device, ranks.node_size)
    shares(recipe, ranks.world)  # refuses a batch that is too small
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it
    torch.use_deterministic_algorithms(recipe.train.deterministic)
    hosts = ranks.gather(socket.gethostname())
    ranks.on_leader(RunFolder.of(recipe).refuse_clashes)
    corpus = ranks.leader_first(lambda: corpus_for(recipe, ranks.leads, subset))
    corpus.check_cache(len(set(hosts)))
    while True:
        outcome = _launch(corpus, layout, hosts, signals or StopSignals(), hooks or Hooks())
        if outcome is not None:
            return outcome
        say("A step ran out of memory. Starting again with smaller micro-batches.")
