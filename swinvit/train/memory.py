"""What a rank holds, and the largest micro-batch that leaves room for."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch
from torch import nn

from swinvit.errors import UserError
from swinvit.models.cost import activation_bytes
from swinvit.recipe.schema import Recipe
from swinvit.train.layout import Layout, bucket_elements, unit_of
from swinvit.train.objectives import Objective
from swinvit.train.optimizer import parameter_groups, state_kinds
from swinvit.train.ranks import Ranks
from swinvit.train.regions import checkpoint_blocks

HEADROOM = 0.08  # of a GPU's memory, for fragmentation and NCCL


class StateBytes(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int


def optimizer_elements(model: nn.Module, recipe: Recipe) -> int:
    groups = parameter_groups(model, recipe.optim)
    return sum(len(state_kinds(g["rule"], recipe.train.ema > 0)) * w.numel() for g in groups for w in g["params"])


def state_bytes(model: nn.Module, recipe: Recipe, zero: int, world: int, offload: bool = False) -> StateBytes:
    """On each rank's device, at the point of a step where it holds the most gradients."""
    whole, moments = 4 * sum(weight.numel() for weight in model.parameters()), 4 * optimizer_elements(model, recipe)
    if zero == 0:
        return StateBytes(whole, whole, moments)
    part, bucket = 0 if offload else whole // world, 4 * bucket_elements(whole // 4)
    optimizer = 0 if offload else moments // world
    if zero == 3:
        return StateBytes(part, part + bucket, optimizer)
    # These stages keep a master copy of their partition, even of fp32 weights.
    return StateBytes(whole, whole if zero == 1 else part + bucket, optimizer + part)


def largest_that_fits(share: int, unit: int, fits: Callable[[int], bool]) -> int:
    """Of the sizes that cut a rank's share into equal parts."""
    sizes = sorted({min(share, -(-share // (parts * unit)) * unit) for parts in range(1, share + 1)})
    low, high = -1, len(sizes)
    while high - low > 1:
        middle = high - 1 if high == len(sizes) else (low + high) // 2
        low, high = (middle, high) if fits(sizes[middle]) else (low, middle)
    if low < 0:
        raise UserError(f"Not even {sizes[0]} images fit in memory. Set parallel.activation_checkpointing=true.")
    return sizes[low]


def trial(
    objective: Objective, recipe: Recipe, layout: Layout, device: torch.device, reserved: int
) -> Callable[[int], bool]:
    """Whether a forward and backward pass of that many images succeeds with `reserved` bytes set aside."""
    model = copy.deepcopy(objective).to(device).train()
    checkpoint_blocks(model, recipe.parallel.activation_checkpointing)

    def fits(count: int) -> bool:
        try:
            ballast = torch.empty(max(0, reserved), dtype=torch.uint8, device=device)
            with layout.autocast():
                loss = model(*model.largest_inputs(count, recipe.data.image_size, device))
            loss.backward()
            del ballast
        except torch.OutOfMemoryError:
            return False
        return True

    return fits


def choose_micro_batch(objective: Objective, recipe: Recipe, layout: Layout, ranks: Ranks, share: int) -> int:
    if recipe.train.micro_batch_size != "auto":
        return recipe.train.micro_batch_size
    state = sum(state_bytes(objective, recipe, layout.zero, ranks.world, layout.offload))
    if layout.on_gpu:
        # The trial's own weights and gradients stand for those of the run.
        own = 8 * sum(weight.numel() for weight in objective.parameters())
        headroom = int(HEADROOM * torch.cuda.get_device_properties(ranks.device).total_memory)
        size = largest_that_fits(
            share, unit_of(recipe), trial(objective, recipe, layout, ranks.device, state - own + headroom)
        )
        torch.cuda.empty_cache()
    else:
        # A CPU that runs out is killed and not told, so this goes by the estimate, and by half of the memory.
        half, checkpointing = layout.precision != "fp32", recipe.parallel.activation_checkpointing
        each = activation_bytes(objective.model.config, recipe.data.image_size, half, checkpointing)
        room = psutil.virtual_memory().total // 2 // ranks.sharing_cores - state
        size = largest_that_fits(share, unit_of(recipe), lambda count: count * each <= room or count <= 2)
    return min(ranks.gather(size))
