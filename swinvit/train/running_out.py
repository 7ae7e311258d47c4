"""What follows when a real step runs out of GPU memory although its trial did not."""

from datetime import timedelta

import torch
import torch.distributed as dist

from swinvit.errors import RunFailure, UserError
from swinvit.files import digest
from swinvit.parallel.hardware import device_name
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.schema import Recipe
from swinvit.runs.folder import OUT_OF_MEMORY, RunFolder
from swinvit.train.run import Run

PATIENCE = timedelta(minutes=2)  # for the other ranks, some of which may still be compiling


class StepOutOfMemory(Exception):
    """Raised by the loop, so that running out in a step is told from doing so in validation."""


def _conditions(recipe: Recipe, layout: Layout, ranks: Ranks) -> str:
    """A size that was too large says nothing about other GPUs, or another way of using them."""
    checkpointing = recipe.parallel.activation_checkpointing
    return digest(device_name(ranks.device), ranks.world, layout.zero, layout.offload, layout.precision, checkpointing)


def known_too_large(folder: RunFolder, recipe: Recipe, layout: Layout, ranks: Ranks) -> int | None:
    """The smallest micro-batch with which a step of this run has run out of memory."""
    conditions = _conditions(recipe, layout, ranks)
    sizes = [event["micro_batch_size"] for event in folder.events(OUT_OF_MEMORY) if event["conditions"] == conditions]
    return min(sizes, default=None)


def _all_ran_out(run: Run) -> bool:
    """Whether every rank gets here with none of its messages left unanswered, so that the job can go on.

    A rank whose device waits for an answer blocks here, until its watchdog sees another rank's report.
    """
    ranks = run.place.ranks
    if ranks.world == 1:
        return True
    if ranks.device.type == "cuda":
        torch.cuda.synchronize()
    try:
        run.checkpointer.wait()
        run.stopping.wait(PATIENCE)
        dist.barrier(ranks.saving_group, async_op=True).wait(PATIENCE)
    except RuntimeError:  # the wait has timed out
        return False
    return True


def prepare_to_go_smaller(run: Run) -> None:
    """Returns if all ranks can start again in this process. Otherwise the next start goes smaller."""
    recipe, ranks = run.corpus.recipe, run.place.ranks
    size, step = run.setup.micro_batch_size, run.place.watchdog.step
    if recipe.train.micro_batch_size != "auto":
        raise UserError(
            f"A step ran out of memory with {size} images. Lower train.micro_batch_size, or set it to auto."
        )
    together = _all_ran_out(run)
    if ranks.leads or not together:
        conditions = _conditions(recipe, run.engine.layout, ranks)
        run.place.folder.record(OUT_OF_MEMORY, step=step, micro_batch_size=size, conditions=conditions)
    if not together:
        raise RunFailure(f"A step ran out of memory with {size} images. The same command now continues with fewer.")
    run.close()
