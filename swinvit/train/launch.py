"""Starting or continuing a run: check everything, take the folder, train, and leave a record."""

import gc
import os
import socket
import uuid
from contextlib import ExitStack

import torch

from swinvit import checkpoints
from swinvit.console import say
from swinvit.data.addresses import is_remote
from swinvit.data.corpus import Corpus, open_corpus
from swinvit.data.understanding import announce
from swinvit.errors import Outage, UserError
from swinvit.partials import remove
from swinvit.processes import StopSignals
from swinvit.recipe.schema import Recipe
from swinvit.train import hardware
from swinvit.train.building import build_objective, choose_layout, run_identity, with_weights_inputs
from swinvit.train.layout import Layout, shares
from swinvit.train.lock import Lock
from swinvit.train.loop import train
from swinvit.train.ranks import join
from swinvit.train.run_folder import RunFolder
from swinvit.train.running_out import StepOutOfMemory, known_too_large, prepare_to_go_smaller
from swinvit.train.session import Hooks, Place, Session, Start
from swinvit.train.votes import OUTAGE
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
    guarded = ", ".join(test["name"] for test in run.card.origin["clean_against"])
    clean = f"clean against {guarded}" if guarded else "not checked for copies of any test set"
    if not guarded and corpus.clean_against:
        clean = "clean against no test set, since the weights that it starts from are not"
    elif not guarded and len(corpus.selections) > 1 and corpus.exclusion_digest:
        clean = "clean against no test set, since none has been checked for all of its sources"
    if len(corpus.selections) > 1:
        for dataset in corpus.mixture.datasets:
            announce(dataset, "Source")
    targets = f"in {len(corpus.classes):,} classes" if corpus.classes else "with captions"
    say(f"{corpus.order.size:,} samples {targets}, {len(corpus.excluded):,} excluded, {clean}.")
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
            choices=run.choices.sentences,
            fallbacks=run.choices.fallbacks,
            software=hardware.software(),
            nodes=nodes,
            data=run.card.origin,
        )


def _take_folder(folder: RunFolder, corpus: Corpus, layout: Layout, hooks: Hooks) -> Start:
    """On rank 0, which holds the lock."""
    recipe, identity = corpus.recipe, run_identity(corpus)
    checkpoint = folder.find_start(recipe, identity)
    step = checkpoints.read_manifest(checkpoint)["step"] if checkpoint else 0
    if step >= corpus.schedule.total and not checkpoints.list_checkpoints(folder.path):
        raise UserError(f"run.branch_from is at step {step}, which is not before the end. Raise train.steps.")
    folder.begin(recipe, step)
    remove(folder.path / ".trouble")
    if hooks.has_begun:
        hooks.has_begun(folder.path)
    return Start(checkpoint, step, identity, known_too_large(folder, recipe, layout, join()))


def _stall_seconds(corpus: Corpus) -> float:
    """Waiting out an outage is no stall."""
    recipe = corpus.recipe
    datasets = [*corpus.mixture.datasets, *(split.reader.dataset for split in corpus.validation)]
    has_remote = any(is_remote(shard.address) for dataset in datasets for shard in dataset.shards)
    return 60 * (recipe.run.stall_minutes + (recipe.data.patience_minutes if has_remote else 0))


def _conclude(run: Session, reason: str | None) -> bool:
    if reason is None:
        if run.ranks.leads:
            run.folder.record("finished", step=run.done)
        say(f"Finished: {run.folder.path}")
        return True
    if run.ranks.leads:
        run.folder.record("stopped", step=run.done, reason=reason)
    message = f"Stopped by {reason} and saved at step {run.done}. The same command continues."
    if reason == OUTAGE:
        raise Outage(message)
    say(message)
    return False


def _launch(corpus: Corpus, layout: Layout, hosts: list[str], signals: StopSignals, hooks: Hooks) -> bool | None:
    """Returns whether the run is complete, or None if it ran out of memory and all ranks can try again."""
    gc.collect()  # an earlier run in this process is a cycle of objects that holds device memory
    recipe, ranks = corpus.recipe, join()
    objective = build_objective(recipe, corpus.classes)
    folder = RunFolder.of(recipe)
    lock = Lock(folder.path)
    with ExitStack() as held:

        def lock_and_take() -> Start:
            folder.reserve()
            held.enter_context(lock)
            return _take_folder(folder, corpus, layout, hooks)

        start = ranks.on_leader(lock_and_take)
        if start.step >= corpus.schedule.total:
            say(f"{folder.path} is complete, at step {start.step}.")
            if corpus.validation:
                say("Its scores are of the validation data that it had then. `swinvit evaluate` scores any other.")
            return True
        if recipe.run.stop_at and start.step >= recipe.run.stop_at:
            raise UserError(f"{folder.path} has reached run.stop_at={recipe.run.stop_at}. Raise or remove it.")
        reports = folder.path / ".trouble" / ranks.on_leader(lambda: uuid.uuid4().hex)
        watchdog = Watchdog(folder, reports, ranks.rank, hosts, _stall_seconds(corpus))
        held.callback(watchdog.stopped.set)
        with watchdog.explaining():
            run = Session(corpus, objective, layout, Place(ranks, folder, watchdog, signals, lock.check), start, hooks)
            _announce(run, resumed=bool(start.checkpoint and start.checkpoint.is_relative_to(folder.path)))
            try:
                reason = train(run)
            except StepOutOfMemory:
                prepare_to_go_smaller(run)
                return None
            run.close()
        return _conclude(run, reason)


def run_recipe(recipe: Recipe, signals: StopSignals | None = None, hooks: Hooks | None = None) -> bool:
    """Trains, or continues what `run.dir` holds. Returns whether the run is now complete."""
    ranks, recipe = join(), with_weights_inputs(recipe)
    layout = choose_layout(recipe, ranks.device)
    shares(recipe, ranks.world)  # refuses a batch that is too small
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic kernels need it
    torch.use_deterministic_algorithms(recipe.train.deterministic)
    hosts = ranks.gather(socket.gethostname())
    ranks.on_leader(RunFolder.of(recipe).refuse_clashes)
    corpus = ranks.leader_first(lambda: open_corpus(recipe, check=ranks.leads))
    corpus.check_cache(len(set(hosts)))
    while True:
        complete = _launch(corpus, layout, hosts, signals or StopSignals(), hooks or Hooks())
        if complete is not None:
            return complete
        say("A step ran out of memory. Starting again with smaller micro-batches.")
