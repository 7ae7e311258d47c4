"""How a recipe is laid over the ranks at hand. None of this changes what is computed."""

import math
from dataclasses import dataclass, field

import torch

from swinvit.data.sampling.order import split_evenly
from swinvit.errors import UserError
from swinvit.recipe.schema import Recipe

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Layout:
    zero: int  # the stage, or 0 for DDP
    offload: bool
    precision: str
    on_gpu: bool
    micro_steps: int = 1
    compiled: bool = False
    graphed: bool = False
    deterministic: bool = False
    is_built_in: bool = True  # whether swinvit knows all that the model and the objective do
    shard_ranks: int = 0  # under stage 3, how many hold a copy of the weights between them; 0 if it takes all
    zero_tuning: dict[str, int | bool] = field(default_factory=dict)  # from the user's DeepSpeed config file

    @property
    def wire_dtype(self) -> torch.dtype:
        """Of gradients and dense weights between ranks. fp16 has too little range for a sum over micro-batches."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def autocast(self) -> torch.autocast:
        device_type = "cuda" if self.on_gpu else "cpu"
        if self.precision == "fp32":
            return torch.autocast(device_type, enabled=False)
        return torch.autocast(device_type, DTYPES[self.precision])


def unit_of(recipe: Recipe) -> int:
    """The number of images that must stay together, as a group or as a pair that is mixed."""
    return math.lcm(recipe.train.group_size, 2 if recipe.mixes else 1)


def shares(recipe: Recipe, world: int) -> list[range]:
    """Each rank's positions in the batch."""
    parts = split_evenly(range(recipe.train.batch_size), world, unit_of(recipe))
    if not parts[-1]:
        lacking = "a pair of images to mix" if recipe.mixes else "an image"
        if recipe.train.group_size > 1:
            lacking = f"a group of train.group_size={recipe.train.group_size}"
        raise UserError(
            f"train.batch_size={recipe.train.batch_size} leaves some of the {world} ranks without "
            f"{lacking}. Raise it, or use fewer ranks, which in `plan` is --gpus."
        )
    return parts


def micro_steps_for(recipe: Recipe, world: int, micro_batch_size: int) -> int:
    """The same number on every rank, since ZeRO communicates in each."""
    unit = unit_of(recipe)
    largest_share = len(shares(recipe, world)[0])
    if largest_share <= micro_batch_size:
        return 1
    whole_units = max(unit, micro_batch_size // unit * unit)
    return math.ceil(largest_share / whole_units)
