"""Estimates of what a rank holds on its device."""

from typing import NamedTuple

from torch import nn

from swinvit.models.cost import activation_bytes
from swinvit.recipe.schema import Recipe
from swinvit.train.layout import bucket_elements
from swinvit.train.objectives import Objective
from swinvit.train.optimizer import parameter_groups, state_kinds

HEADROOM = 0.08  # of a GPU's memory, for fragmentation and NCCL


class StateBytes(NamedTuple):
    parameters: int
    gradients: int
    optimizer: int


def optimizer_elements(model: nn.Module, recipe: Recipe) -> int:
    groups = parameter_groups(model, recipe.optim)
    return sum(len(state_kinds(g["rule"], recipe.train.ema > 0)) * w.numel() for g in groups for w in g["params"])


def muon_elements(model: nn.Module, recipe: Recipe) -> int:
    groups = [group for group in parameter_groups(model, recipe.optim) if group["rule"] == "muon"]
    return sum(weight.numel() for group in groups for weight in group["params"])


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


def read_ahead_bytes(recipe: Recipe, micro: int, share: int) -> int:
    """The next step's first micro-batch in fp32, and the rank's share of the next two steps in uint8."""
    return 3 * recipe.data.image_size**2 * (4 * micro + 2 * share)


def peak_bytes(
    objective: Objective, recipe: Recipe, zero: int, world: int, checkpointing: int | str, micro: int
) -> int:
    train, weights = recipe.train, sum(weight.numel() for weight in objective.parameters())
    precision = "bf16" if train.precision == "auto" else train.precision
    half = precision != "fp32"
    each = activation_bytes(
        objective.model.config,
        recipe.data.image_size,
        half,
        checkpointing,
        fused_windows=train.fused_kernels and train.fused_windows,
        half_residual=train.has_bf16_residual(precision),
    )
    # The backward pass keeps the weights that the forward pass used: a half-precision copy, or what ZeRO-3 gathered.
    used = 2 * weights if half else 4 * weights * (zero == 3)
    state = sum(state_bytes(objective, recipe, zero, world, recipe.parallel.offload))
    return state + used + micro * each + read_ahead_bytes(recipe, micro, train.batch_size // world)
