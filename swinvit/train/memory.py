"""Estimates of what a rank holds on its device."""

import math
from dataclasses import replace

from swinvit.models.cost import Storage
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import MUON, Group, parameter_groups
from swinvit.parallel.backend import FP32_BYTES, ModelSize
from swinvit.parallel.blocks import largest_region
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.layout import Layout

HEADROOM = 0.08  # of a GPU's memory, for fragmentation and NCCL
STEPS_READ_AHEAD = 2


def groups_of(objective: Objective) -> list[Group]:
    return parameter_groups(objective, objective.all_blocks(), objective.model, objective.recipe.optim)


def size_of(objective: Objective) -> ModelSize:
    groups, has_ema = groups_of(objective), objective.recipe.train.ema > 0
    return ModelSize(
        trained=sum(group.elements for group in groups),
        frozen=sum(weight.numel() for weight in objective.parameters() if not weight.requires_grad),
        optimizer_state=sum(group.elements * len(group.state_kinds(has_ema)) for group in groups),
        muon=sum(group.elements for group in groups if group.rule == MUON),
        largest_region=largest_region(objective),
    )


class MemoryEstimate:
    def __init__(self, objective: Objective, layout: Layout, world: int, checkpointing: int | str) -> None:
        recipe, backend = objective.recipe, backend_for(replace(layout, micro_steps=2))  # the costlier case
        storage = Storage(
            half=layout.precision != "fp32",
            checkpointing=checkpointing,
            fused_windows=recipe.train.fused_kernels and recipe.train.fused_windows,
            half_residual=recipe.train.has_bf16_residual(layout.precision),
        )
        self.size = size_of(objective)
        self.state = backend.state_bytes(self.size, world).total
        self.kept_weights = backend.kept_weight_bytes(self.size)
        teacher = objective.frozen_teacher
        self.teacher = sum(weight.nbytes for weight in teacher.model.parameters()) if teacher else 0
        self.each_sample = objective.activation_bytes(recipe.data.image_size, storage)
        self.pixels = sum(3 * size**2 for size in objective.needs(recipe).view_sizes(recipe.data.image_size))
        self.share = math.ceil(recipe.train.batch_size / world)

    def read_ahead(self, micro_batch_size: int) -> int:
        """The next step's first micro-batch in fp32, and the rank's share of the next steps in uint8."""
        return self.pixels * (FP32_BYTES * micro_batch_size + STEPS_READ_AHEAD * self.share)

    def peak(self, micro_batch_size: int) -> int:
        activations = micro_batch_size * self.each_sample
        return self.state + self.teacher + self.kept_weights + activations + self.read_ahead(micro_batch_size)
