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
from swinvit.train import engine, launch, memory
from swinvit.train.objectives import Objective

RANK = int(os.environ["RANK"])


def rows(notes):
    inputs = Objective.inputs

    def recording(self, corpus, batch):
        notes.append([batch.step, [corpus.dataset.keys[row] for row in batch.rows.tolist()]])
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


def held(notes):
    """The estimate, then the bytes of all live tensors between two micro-batches, less the checkpoint's host copy."""
    before, inputs = tensor_bytes(), Objective.inputs

    def measuring(self, corpus, batch):
        run = next(o for o in gc.get_objects() if type(o).__name__ == "Session" and o.corpus is corpus)
        estimate = memory.state_bytes(run.engine._blank, run.recipe, run.engine.layout.zero, run.ranks.world)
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


def quick_compiler(notes):
    """Dynamo and AOTAutograd for real, without the half minute that Inductor takes."""
    torch._dynamo.reset()
    return mock.patch.object(engine, "compile_blocks", partial(engine.compile_blocks, backend="aot_eager"))


PROBES = {
    "compiled": quick_compiler,
    "rows": rows,
    "nan once": nan_at({3}),
    "nan from 6": nan_at(range(6, 99)),
    "held": held,
    "left behind": left_behind,
    "misaligned": misaligned,
}

for name, overrides, *probe in json.loads(Path(sys.argv[1]).read_text()):
    recipe, notes = load_recipe(name, overrides), []
    with PROBES[probe[0]](notes) if probe else nullcontext():
        try:
            launch.run_recipe(recipe)
        except UserError as error:
            if probe != ["nan from 6"]:
                raise
            notes.append(str(error))
    (Path(recipe.run.dir) / f"notes-{RANK}.json").write_text(json.dumps(notes))
launch.join().gather(None)
os._exit(0)
