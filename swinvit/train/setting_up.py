"""Everything that a launch decides on its device before the first step, ending in the engine."""

from dataclasses import replace
from typing import NamedTuple

from swinvit.data.augment import Apply
from swinvit.recipe.schema import Recipe
from swinvit.train.choices import Choices
from swinvit.train.compiling import should_compile
from swinvit.train.engine import Engine
from swinvit.train.fusing import choose_augmentation
from swinvit.train.graphs import graph_obstacle, with_micro_batch
from swinvit.train.layout import Layout
from swinvit.train.micro_batch import choose_micro_batch
from swinvit.train.objectives import Objective
from swinvit.train.preparing import Prepared
from swinvit.train.ranks import Ranks


class Setup(NamedTuple):
    engine: Engine
    apply_augmentation: Apply
    micro_batch_size: int
    choices: Choices


def set_up(objective: Objective, recipe: Recipe, layout: Layout, ranks: Ranks, too_large: int | None = None) -> Setup:
    """`too_large` is a micro-batch size that has run out of memory in this run before."""
    choices = Choices()
    layout = replace(layout, compiled=should_compile(objective, recipe, ranks, choices))
    apply_augmentation = choose_augmentation(recipe, ranks, choices)
    prepared = Prepared(objective, recipe, layout, ranks, choices)
    micro_batch_size = choose_micro_batch(prepared, recipe, layout, ranks, too_large, choices)
    layout = with_micro_batch(layout, recipe, ranks.world, micro_batch_size)
    if layout.on_gpu and recipe.train.cuda_graphs and not layout.graphed:
        choices.note(f"CUDA graphs are not used: {graph_obstacle(recipe, layout, ranks.world)}.")
    return Setup(Engine(prepared, recipe, layout, ranks), apply_augmentation, micro_batch_size, choices)
