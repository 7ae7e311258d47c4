"""What each rank of `helpers.on_ranks` runs. A probe watches or disturbs a run, and leaves a file in its folder."""

import gc
import json
import os
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from swinvit import load_recipe
from swinvit.errors import UserError
from swinvit.train import compiling, engine, launch, memory, micro_batch, preparing, regions
from swinvit.train.objectives import Classification, Objective

RANK = int(os.environ["RANK"])


def rows(notes):
    inputs = Objective.inputs

    def recording(self, corpus, batch):
        notes.append([batch.step, [corpus.mixture.datasets[0].keys[row] for row in batch.rows.tolist()]])
        return inputs(self, corpus, batch)

    return mock.patch.object(Objective, "inputs", recording)


def nan_at(steps):
    def probe(notes):
        inputs = Objective.inputs

        def spoiling(self, corpus, batch):
            if RANK == 1 and batch.step in steps:
                batch.images[0] = torch.nan
            return inputs(self, corpus, batch)

        return mock.patch.object(Objective, "inputs", spoiling)

    return probe


def tensor_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def session_of(corpus):
    return next(o for o in gc.get_objects() if type(o).__name__ == "Session" and o.corpus is corpus)


def held(notes):
    """The estimate, then the bytes of all live tensors between two micro-batches, less the checkpoint's host copy."""
    before, inputs = tensor_bytes(), Objective.inputs

    def measuring(self, corpus, batch):
        run = session_of(corpus)
        if batch.positions.start == run.share.start:  # made during the step before, beside its activations
            return inputs(self, corpus, batch)
        estimate = memory.state_bytes(run.engine.prepared.blank, run.recipe, run.engine.layout.zero, run.ranks.world)
        notes[:] = sum(estimate), tensor_bytes() - before - sum(t.nbytes for t in run.saver.snapshots.values())
        return inputs(self, corpus, batch)

    return mock.patch.object(Objective, "inputs", measuring)


@contextmanager
def left_behind(notes):
    """The bytes of tensors that outlive the run."""
    before = tensor_bytes()
    yield
    notes.append(tensor_bytes() - before)


def misaligned(notes):
    """The weights that do not begin on a 16-byte boundary."""
    inputs = Objective.inputs

    def looking(self, corpus, batch):
        notes[:] = [name for name, weight in self.named_parameters() if weight.data_ptr() % 16]
        return inputs(self, corpus, batch)

    return mock.patch.object(Objective, "inputs", looking)


@contextmanager
def quick_compiler(notes):
    """Dynamo and AOTAutograd for real, without the half minute that Inductor takes. Notes the graphs' sizes."""

    def backend(graph, inputs):
        notes.append(len(graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    with (
        mock.patch.object(preparing, "compile_blocks", partial(regions.compile_blocks, backend=backend)),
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
    """Bytes a parameter, in each step."""
    update = engine.Engine.update

    def counting(self, *arguments, **options):
        self.ranks.gather(None)
        before = bytes_written()
        result = update(self, *arguments, **options)
        self.ranks.gather(None)
        notes.append((bytes_written() - before) / sum(shape.numel() for shape in self.shapes.values()))
        return result

    return mock.patch.object(engine.Engine, "update", counting)


def timers(notes):
    """The times that DeepSpeed's timers would wait for a GPU."""
    from deepspeed.utils import timer

    device = mock.Mock(wraps=timer.get_accelerator(), synchronize=lambda: notes.append("waited"))
    return mock.patch.object(timer, "get_accelerator", lambda: device)


@contextmanager
def small_gpu(notes, trial_limits=(99, 99), step_limit=99):
    """Treats the CPU as a GPU that runs out above so many images: in each rank's trial, and in a real step."""
    forward = Classification.forward

    def running_out(self, images, *more):
        in_trial = not images.any()
        notes.append(["trial" if in_trial else "step", len(images)])
        if self.training and len(images) > (trial_limits[RANK] if in_trial else step_limit):
            raise torch.OutOfMemoryError
        return forward(self, images, *more)

    with (
        mock.patch.object(Classification, "forward", running_out),
        mock.patch.object(micro_batch, "gpu_bytes", lambda device: 1 << 30),
    ):
        yield


PROBES = {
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

for name, overrides, *probe in json.loads(Path(sys.argv[1]).read_text()):
    recipe, notes = load_recipe(name, overrides), []
    with PROBES[probe[0]](notes) if probe else nullcontext():
        try:
            launch.run_recipe(recipe)
        except UserError as error:
            if probe not in (["nan from 6"], ["no headers"]):
                raise
            notes.append(str(error))
    (Path(recipe.run.dir) / f"notes-{RANK}.json").write_text(json.dumps(notes))
launch.join().gather(None)
os._exit(0)
