"""train.micro_batch_size=auto: the largest micro-batch that a real pass leaves room for on every rank."""

import gc
import math
from collections.abc import Callable
from contextlib import ExitStack

import psutil
import torch
from torch import Tensor

from swinvit.data.loading.batches import largest_batch
from swinvit.errors import UserError
from swinvit.objectives.contract import Objective
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.graphs import with_micro_batch
from swinvit.parallel.layout import Layout, shares, unit_of
from swinvit.parallel.ranks import Ranks
from swinvit.train.choices import Choices
from swinvit.train.engine import summed_loss
from swinvit.train.memory import HEADROOM, MemoryEstimate
from swinvit.train.preparing import Prepared

BACK_OFF = 0.8  # each size that is tried must be compiled, so the next one is at most this share of it
HOST_SHARE = 0.5  # of a machine's memory, that CPU ranks plan to use
MUON_WORKSPACE = 8  # bytes an element, for about two copies of its matrices


def largest_that_fits(share: int, unit: int, fits: Callable[[int], bool]) -> int:
    """Of the sizes that cut a rank's share into equal parts. The smallest, if none fits."""
    sizes = {min(share, math.ceil(share / parts / unit) * unit) for parts in range(1, share + 1)}
    return max(filter(fits, sizes), default=min(sizes))


def _smaller_than(size: int, share: int, unit: int) -> int:
    smaller = largest_that_fits(share, unit, lambda count: count <= BACK_OFF * size)
    if smaller >= size:
        raise UserError(
            f"Not even {size} images fit in memory. Set parallel.activation_checkpointing=true, "
            "or a higher parallel.zero with more GPUs."
        )
    return smaller


def gpu_bytes(device: torch.device) -> int | None:
    """None for a CPU, which is killed and not told when it runs out, so that nothing can be tried there."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def ballast_bytes(objective: Objective, estimate: MemoryEstimate, layout: Layout, world: int, count: int) -> int:
    """What a real step holds beyond a trial, which keeps no gradient."""
    backend, muon = backend_for(layout), MUON_WORKSPACE * estimate.size.muon
    weights = sum(weight.nbytes for weight in objective.parameters())
    if backend.is_sharded:
        muon //= world
    if backend.moves_weights:
        return estimate.state + estimate.kept_weights + muon + estimate.read_ahead(count)
    return max(0, estimate.state - weights) + muon + estimate.read_ahead(count)


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


def _run_pass(prepared: Prepared, count: int, graphed: bool, device: torch.device, held: int) -> None:
    objective, recipe = prepared.objective, prepared.objective.recipe
    with ExitStack() as hooks:
        hooks.enter_context(prepared.backend.trying_alone(objective, device))
        for weight in objective.parameters():
            if weight.requires_grad:
                hooks.callback(weight.register_post_accumulate_grad_hook(_drop_gradient).remove)
        ballast = torch.empty(held, dtype=torch.uint8, device=device)
        batch = largest_batch(objective.needs(recipe), count, recipe.data.image_size, device)
        with prepared.one_pass(batch, graphed):
            loss = summed_loss(objective, objective(batch), batch)
        loss.backward()
        del ballast


def _fits(prepared: Prepared, layout: Layout, ranks: Ranks, count: int, held: int) -> bool:
    """Whether the step's own forward and backward pass succeed on this rank, beside `held` bytes of other things."""
    graphed = with_micro_batch(layout, prepared.objective.recipe, ranks.world, count).graphed
    buffers = {buffer: buffer.clone() for buffer in prepared.objective.buffers()}
    try:
        _run_pass(prepared, count, graphed, ranks.device, held)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    for buffer, before in buffers.items():
        buffer.copy_(before)  # a trial leaves no trace
    prepared.forget_graphs()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def choose_micro_batch(
    prepared: Prepared, layout: Layout, ranks: Ranks, too_large: int | None, choices: Choices
) -> int:
    objective, recipe = prepared.objective, prepared.objective.recipe
    share, unit = len(shares(recipe, ranks.world)[0]), unit_of(recipe)
    if recipe.train.micro_batch_size != "auto":
        return min(share, recipe.train.micro_batch_size)

    memory = gpu_bytes(ranks.device)
    room = (
        psutil.virtual_memory().total * HOST_SHARE / ranks.sharing_cores if memory is None else memory * (1 - HEADROOM)
    )
    estimate = MemoryEstimate(prepared.blank, layout, ranks.world, recipe.parallel.activation_checkpointing)
    size = min(ranks.gather(largest_that_fits(share, unit, lambda count: estimate.peak(count) <= room)))
    reason = "that is a rank's whole share" if size == share else "by the estimate, the next size up would not fit"
    if too_large is not None and size > BACK_OFF * too_large:
        size = _smaller_than(too_large, share, unit)
        reason = f"a step with {too_large} ran out of memory before"
    if memory is None:
        if size < share:
            choices.note(f"Micro-batches have {size} images: {reason}.")
        return size

    def fits_on_all_ranks(count: int) -> bool:
        held = ballast_bytes(objective, estimate, layout, ranks.world, count) + int(HEADROOM * memory)
        return all(ranks.gather(_fits(prepared, layout, ranks, count, held)))

    while not fits_on_all_ranks(size):
        reason = f"a trial with {size} ran out of memory"
        size = _smaller_than(size, share, unit)
    choices.note(f"Micro-batches have {size} images: a pass with that many fits on every rank, and {reason}.")
    return size
