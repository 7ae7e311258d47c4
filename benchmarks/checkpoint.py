"""python benchmarks/checkpoint.py: all the training time that is lost to one save of ViT-L's weights and AdamW state.

That is the time of a save and of the steps that run until it is on disk, less that of as many steps without a save.
Both sides save the very same tensors, and flush them. `async_save` is tried with a thread and with a process, each with
staging buffers that it keeps, and its best counts. The sides take turns, and each turn begins with a save to warm up.
"""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import batch_of, seconds
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import swinvit
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.runs.checkpoints import Manifest, ScalerState
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.preparing import Prepared
from swinvit.train.saving import Saver

TURNS = 3
SAVES_A_TURN = 2
PLAIN_STEPS = 2  # before a save, and again after it


def new_engine():
    recipe = swinvit.load_recipe("vit_l16_21k", ["train.compile=false"])
    objective = build_objective(recipe, [str(label) for label in range(21_841)])
    layout = Layout(0, False, "fp32", False)
    return Engine(Prepared(objective, layout, Ranks()), layout, Ranks())


def ours(engine):
    saver = Saver(engine)
    manifest = Manifest(step=3, milestone=False, transfer=[], recipe={}, identity={}, card={}, guard=ScalerState())

    def save(folder):
        saver.save(folder, manifest)
        return saver.writing

    return save


def with_async_save(engine, kind):
    state = {f"{slot}.{piece.name}": values for slot in engine.kinds for piece, values in engine.held(slot)}
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=kind is AsyncCheckpointerType.PROCESS,
        use_async_staging=False,  # the next step would change the weights under it
        use_non_blocking_copy=False,
    )
    stager = DefaultStager(options)
    return lambda folder: dcp.async_save(state, checkpoint_id=folder, async_checkpointer_type=kind, async_stager=stager)


def cost_of(save, step):
    """Returns the seconds of the pause, of all that was lost, and until the checkpoint was whole."""
    plain = [seconds(step) for _ in range(PLAIN_STEPS)]
    with tempfile.TemporaryDirectory() as work:
        began = time.perf_counter()
        writing = save(Path(work) / "checkpoint")
        pause = time.perf_counter() - began
        steps = 0
        while not writing.done():
            step()
            steps += 1
        writing.result()
        whole = time.perf_counter() - began
        plain += [seconds(step) for _ in range(PLAIN_STEPS)]
    return pause, whole - steps * statistics.median(plain), whole


def main():
    engine = new_engine()
    batch = batch_of(torch.randn(1, 3, 224, 224), torch.zeros(1, dtype=torch.long))
    engine.update([batch], 1e-4)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sides = {"swinvit": lambda: ours(engine)}
    for kind in AsyncCheckpointerType:
        sides[f"async_save, {kind.value}"] = lambda kind=kind: with_async_save(engine, kind)
    costs = {name: [] for name in sides}
    for _ in range(TURNS):
        for name, new_saver in sides.items():  # one at a time, since each keeps a copy of the state
            save = new_saver()
            with tempfile.TemporaryDirectory() as work:
                save(Path(work) / "warm-up").result()
            costs[name] += [cost_of(save, lambda: engine.update([batch], 1e-4)) for _ in range(SAVES_A_TURN)]
            del save
            gc.collect()
    for name, own in costs.items():
        pause, lost, whole = map(statistics.median, zip(*own))
        every = ", ".join(f"{each:.1f}" for _, each, _ in own)
        print(f"{name:22} pause {pause:.2f} s, lost {lost:.2f} s ({every}), whole after {whole:.1f} s")


if __name__ == "__main__":
    main()
