"""What each rank of `helpers.on_ranks` runs. A probe watches or disturbs a run, and leaves a file in its folder."""

import gc
import json
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from itertools import chain, pairwise
from pathlib import Path
from unittest import mock

import torch

from swinvit import load_recipe
from swinvit.data.loading.batches import BatchMaker
from swinvit.errors import UserError
from swinvit.jobs.pretraining import _draw_figures
from swinvit.objectives.classification import Softmax
from swinvit.parallel import blocks, inference
from swinvit.parallel.ranks import circles_for, join
from swinvit.train import checkpoint_files, compiling, engine, launch, micro_batch, preparing, saving
from swinvit.train.memory import size_of
from swinvit.train.place import Hooks
from swinvit.train.run import Run
from swinvit.train.setting_up import set_up

RANK = int(os.environ["RANK"])


def on_each_batch(look):
    make = BatchMaker.make

    def making(self, *arguments, **options):
        batch = make(self, *arguments, **options)
        look(self.corpus, batch)
        return batch

    return mock.patch.object(BatchMaker, "make", making)


def rows(notes):
    def record(corpus, batch):
        if batch.counts:
            notes.append([batch.step, [corpus.mixture.datasets[0].keys[row] for row in batch.rows.tolist()]])

    return on_each_batch(record)


def nan_at(steps):
    def spoil(corpus, batch):
        if RANK == 1 and batch.step in steps:
            batch.images[0] = torch.nan

    return lambda notes: on_each_batch(spoil)


def tensor_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def run_of(corpus):
    return next(each for each in gc.get_objects() if type(each) is Run and each.corpus is corpus)


def held(notes):
    """The estimate, then the bytes of all live tensors between two micro-batches, less the checkpoint's host copy."""
    before = tensor_bytes()

    def measure(corpus, batch):
        run = run_of(corpus)
        if batch.random.positions.start == run.share.start:  # made during the step before, beside its activations
            return
        estimate = run.engine.backend.state_bytes(size_of(run.engine.prepared.blank), run.place.ranks.world)
        snapshots = run.checkpointer.saver.snapshot.nbytes
        notes[:] = estimate.total, tensor_bytes() - before - snapshots

    return on_each_batch(measure)


@contextmanager
def left_behind(notes):
    """The bytes of tensors that outlive the run."""
    before = tensor_bytes()
    yield
    notes.append(tensor_bytes() - before)


def misaligned(notes):
    """The weights that do not begin on a 16-byte boundary."""

    def look(corpus, batch):
        weights = run_of(corpus).engine.objective.named_parameters()
        notes[:] = [name for name, weight in weights if weight.data_ptr() % 16]

    return on_each_batch(look)


@contextmanager
def quick_compiler(notes):
    """Dynamo and AOTAutograd for real, without the half minute that Inductor takes. Notes the graphs' sizes."""

    def backend(graph, inputs):
        notes.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    with (
        mock.patch.object(preparing, "compile_blocks", partial(blocks.compile_blocks, backend=backend)),
        mock.patch.object(compiling, "_compile_sample", lambda device: None),
    ):
        yield


def no_headers_on_rank_1(notes):
    def compile_sample(device):
        if RANK == 1:
            raise RuntimeError("gcc failed\nmain.c:1: fatal error: Python.h: No such file or directory")

    return mock.patch.object(compiling, "_compile_sample", compile_sample)


def bytes_written():
    """By this process, as the kernel counts them. In a step, that is what it sends to the other ranks."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def sent(notes):
    """Bytes a parameter, from the start of each step to that of the next."""
    update, totals = engine.Engine.update, []

    def counting(self, *arguments, **options):
        time.sleep(0.3)  # for the weights that the last step has left on their way
        totals.append(bytes_written() / sum(shape.numel() for shape in self.shapes.values()))
        notes[:] = [later - earlier for earlier, later in pairwise(totals)]
        self.ranks.gather(None)
        return update(self, *arguments, **options)

    return mock.patch.object(engine.Engine, "update", counting)


def timers(notes):
    """The times that DeepSpeed's timers would wait for a GPU."""
    from deepspeed.utils import timer

    device = mock.Mock(wraps=timer.get_accelerator(), synchronize=lambda: notes.append("waited"))
    return mock.patch.object(timer, "get_accelerator", lambda: device)


@contextmanager
def small_gpu(notes, trial_limits=(99, 99), step_limit=99):
    """Treats the CPU as a GPU that runs out above so many images: in each rank's trial, and in a real step."""
    forward = Softmax.forward

    def running_out(self, batch):
        in_trial = not batch.images.any()
        notes.append(["trial" if in_trial else "step", len(batch)])
        if len(batch) > (trial_limits[RANK % 2] if in_trial else step_limit):
            raise torch.OutOfMemoryError
        return forward(self, batch)

    with (
        mock.patch.object(Softmax, "forward", running_out),
        mock.patch.object(micro_batch, "gpu_bytes", lambda device: 1 << 30),
    ):
        yield


@cache
def as_two_nodes():
    ranks = join()
    return replace(ranks, circles=circles_for(["a", "a", "b", "b"], ranks.rank))


@contextmanager
def small_parts(notes):
    write = saving.write_safetensors

    def noting(path, *arguments):
        notes.append(path.name)
        return write(path, *arguments)

    with (
        mock.patch.object(saving, "write_safetensors", noting),
        mock.patch.multiple(checkpoint_files, PART_BYTES=300_000, CHUNK_BYTES=100_000),
    ):
        yield


@contextmanager
def whole_weights(notes):
    """The bytes of all whole dense weights and copies of them, as a share of what the model's take in bf16."""
    saved, forward, hits = [], Softmax.forward, inference.hits

    def note(moment):
        shapes = {(1152, 384), (384, 384), (1536, 384), (384, 1536)}
        # A list that was filled with all objects would hold itself, and keep them alive until the next collection.
        live = [t for t in chain(gc.get_objects(), saved) if isinstance(t, torch.Tensor) and not t.is_meta]
        storages = [t.untyped_storage() for t in live if tuple(t.shape) in shapes or tuple(t.shape[::-1]) in shapes]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        notes.append([moment, sum(sizes.values()) / (2 * 12 * 12 * 384**2)])

    def keep(tensor):
        saved.append(tensor)
        return tensor

    def forward_pass(self, batch):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            losses = forward(self, batch)
        note("after a forward pass")
        saved.clear()
        return losses

    def setting_up(objective, *arguments):
        note("built")
        return set_up(objective, *arguments)

    def validating(*arguments):
        note("validating")
        return hits(*arguments)

    with (
        mock.patch.object(Softmax, "forward", forward_pass),
        mock.patch("swinvit.train.run.set_up", setting_up),
        mock.patch.object(inference, "hits", validating),
    ):
        yield


PROBES = {
    "two nodes": lambda notes: mock.patch.object(launch, "join", as_two_nodes),
    "small parts": small_parts,
    "uneven validation": lambda notes: mock.patch("swinvit.parallel.inference.MAX_BATCH", 3),
    "whole weights": whole_weights,
    "compiled": quick_compiler,
    "rows": rows,
    "nan once": nan_at({3}),
    "nan from 6": nan_at(range(6, 99)),
    "held": held,
    "left behind": left_behind,
    "misaligned": misaligned,
    "no headers": no_headers_on_rank_1,
    "sent": sent,
    "timers": timers,
    "trial runs out": partial(small_gpu, trial_limits=(99, 4)),
    "step runs out": partial(small_gpu, step_limit=4),
}

import_module("deepspeed")
gc.freeze()  # every run collects garbage many times, and need not look through the libraries
for name, overrides, *probe in json.loads(Path(sys.argv[1]).read_text()):
    recipe, notes = load_recipe(name, overrides), []
    with PROBES[probe[0]](notes) if probe else nullcontext():
        try:
            launch.run_recipe(recipe, hooks=Hooks(draw_figures=_draw_figures))
        except UserError as error:
            if probe not in (["nan from 6"], ["no headers"]):
                raise
            notes.append(str(error))
    (Path(recipe.run.dir) / f"notes-{RANK}.json").write_text(json.dumps(notes))
launch.join().gather(None)
os._exit(0)
