"""train.micro_batch_size=auto: the largest micro-batch that a real pass leaves room for on every rank."""

import gc
import math
from collections.abc import Callable
from contextlib import ExitStack

import psutil
import torch
from torch import Tensor

from swinvit.errors import UserError
from swinvit.recipe.loading import with_settings
from swinvit.recipe.schema import Recipe
from swinvit.train.choices import Choices
from swinvit.train.graphs import with_micro_batch
from swinvit.train.layout import Layout, shares, unit_of
from swinvit.train.memory import HEADROOM, muon_elements, peak_bytes, read_ahead_bytes, state_bytes
from swinvit.train.preparing import Prepared
from swinvit.train.ranks import Ranks

BACK_OFF = 0.8  # each size that is tried must be compiled, so the next one is at most this share of it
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


def ballast_bytes(prepared: Prepared, recipe: Recipe, layout: Layout, world: int, count: int) -> int:
    """What a real step holds beyond a trial, which has the whole weights and keeps no gradient."""
    objective, share = prepared.objective, len(shares(recipe, world)[0])
    state = sum(state_bytes(objective, recipe, layout.zero, world, layout.offload))
    weights = sum(weight.nbytes for weight in objective.parameters())
    muon = MUON_WORKSPACE * muon_elements(objective, recipe) // (world if layout.zero else 1)
    return max(0, state - weights) + muon + read_ahead_bytes(recipe, count, share)


def _drop_gradient(weight: Tensor) -> None:
    weight.grad = None


def _run_pass(prepared: Prepared, recipe: Recipe, count: int, graphed: bool, device: torch.device, held: int) -> None:
    objective = prepared.objective
    with ExitStack() as hooks:
        for weight in objective.parameters():
            hooks.callback(weight.register_post_accumulate_grad_hook(_drop_gradient).remove)
        ballast = torch.empty(held, dtype=torch.uint8, device=device)
        inputs = objective.largest_inputs(count, recipe.data.image_size, device)
        with prepared.one_pass(inputs, graphed):
            loss = objective(*inputs)
        loss.backward()
        del ballast


def _fits(prepared: Prepared, recipe: Recipe, layout: Layout, ranks: Ranks, count: int, headroom: int) -> bool:
    """Whether the step's own forward and backward pass succeed on this rank, with room for all else that it holds."""
    graphed = with_micro_batch(layout, recipe, ranks.world, count).graphed
    held = ballast_bytes(prepared, recipe, layout, ranks.world, count) + headroom
    try:
        _run_pass(prepared, recipe, count, graphed, ranks.device, held)
        fits = True
    except torch.OutOfMemoryError:
        fits = False
    prepared.forget_graphs()
    gc.collect()
    torch.cuda.empty_cache()
    return fits


def _estimate(prepared: Prepared, recipe: Recipe, layout: Layout, ranks: Ranks, room: float) -> int:
    as_run = with_settings(recipe, {"train.precision": layout.precision})
    checkpointing = recipe.parallel.activation_checkpointing

    def fits(count: int) -> bool:
        return peak_bytes(prepared.objective, as_run, layout.zero, ranks.world, checkpointing, count) <= room

    own = largest_that_fits(len(shares(recipe, ranks.world)[0]), unit_of(recipe), fits)
    return min(ranks.gather(own))


def choose_micro_batch(
    prepared: Prepared, recipe: Recipe, layout: Layout, ranks: Ranks, too_large: int | None, choices: Choices
) -> int:
    share, unit = len(shares(recipe, ranks.world)[0]), unit_of(recipe)
    if recipe.train.micro_batch_size != "auto":
        return min(share, recipe.train.micro_batch_size)

    memory = gpu_bytes(ranks.device)
    room = psutil.virtual_memory().total / 2 / ranks.sharing_cores if memory is None else memory * (1 - HEADROOM)
    size = _estimate(prepared, recipe, layout, ranks, room)
    reason = "that is a rank's whole share" if size == share else "by the estimate, the next size up would not fit"
    if too_large is not None and size > BACK_OFF * too_large:
        size = _smaller_than(too_large, share, unit)
        reason = f"a step with {too_large} ran out of memory before"
    if memory is None:
        if size < share:
            choices.note(f"Micro-batches have {size} images: {reason}.")
        return size

    while not all(ranks.gather(_fits(prepared, recipe, layout, ranks, size, int(HEADROOM * memory)))):
        reason = f"a trial with {size} ran out of memory"
        size = _smaller_than(size, share, unit)
    choices.note(f"Micro-batches have {size} images: a pass with that many fits on every rank, and {reason}.")
    return size
