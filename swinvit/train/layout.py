"""How a recipe is laid over the ranks at hand. None of this changes what is computed."""

from dataclasses import dataclass, field

import torch

from swinvit.data.order import split_evenly
from swinvit.errors import UserError
from swinvit.recipe.schema import Recipe

MAX_BUCKET_ELEMENTS = 25_000_000
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Layout:
    zero: int
    offload: bool
    precision: str
    on_gpu: bool
    micro_steps: int = 1
    compiled: bool = False
    graphed: bool = False
    zero_tuning: dict[str, int | bool] = field(default_factory=dict)  # from the user's DeepSpeed config file

    def autocast(self) -> torch.autocast:
        half = self.precision != "fp32"
        return torch.autocast("cuda" if self.on_gpu else "cpu", DTYPES[self.precision] if half else None, half)


def bucket_elements(parameters: int) -> int:
    """Several buckets, so that reducing one overlaps the backward pass of the next."""
    return min(MAX_BUCKET_ELEMENTS, parameters // 8 + 1)


def unit_of(recipe: Recipe) -> int:
    """Mixed pairs stay together."""
    return 2 if recipe.mixes else 1


def shares(recipe: Recipe, world: int) -> list[range]:
    """Each rank's positions in the batch."""
    parts = split_evenly(range(recipe.train.batch_size), world, unit_of(recipe))
    if not parts[-1]:
        raise UserError(
            f"train.batch_size={recipe.train.batch_size} leaves some of the {world} ranks without "
            f"{'a pair of images to mix' if recipe.mixes else 'an image'}. Raise it, or use fewer ranks."
        )
    return parts


def micro_steps_for(recipe: Recipe, world: int, micro_batch_size: int) -> int:
    """The same number on every rank, since ZeRO communicates in each."""
    unit, largest = unit_of(recipe), len(shares(recipe, world)[0])
    return 1 if largest <= micro_batch_size else -(-largest // max(unit, micro_batch_size // unit * unit))
