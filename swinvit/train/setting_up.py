"""Everything that a launch decides on its device before the first step, ending in the engine."""

from dataclasses import dataclass, replace

from swinvit.data.images.augment import Apply
from swinvit.objectives.contract import Objective
from swinvit.parallel.graphs import graph_obstacle, with_micro_batch
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.choices import Choices
from swinvit.train.compiling import should_compile
from swinvit.train.engine import Engine
from swinvit.train.fusing import choose_augmentation
from swinvit.train.micro_batch import choose_micro_batch
from swinvit.train.preparing import Prepared
from swinvit.user_code import is_user_code


@dataclass(frozen=True)
class Setup:
    engine: Engine
    apply_augmentation: Apply
    micro_batch_size: int
    choices: Choices


def set_up(objective: Objective, layout: Layout, ranks: Ranks, too_large: int | None = None) -> Setup:
    """`too_large` is a micro-batch size that has run out of memory in this run before."""
    recipe, choices = objective.recipe, Choices()
    is_built_in = objective.model.architecture.is_built_in and not is_user_code(recipe.train.objective)
    layout = replace(layout, is_built_in=is_built_in, compiled=should_compile(objective, ranks, choices))
    apply_augmentation = choose_augmentation(recipe, ranks, choices)
    prepared = Prepared(objective, layout, ranks, choices)
    micro_batch_size = choose_micro_batch(prepared, layout, ranks, too_large, choices)
    layout = with_micro_batch(layout, recipe, ranks.world, micro_batch_size)
    if layout.on_gpu and recipe.train.cuda_graphs and not layout.graphed:
        choices.note(f"CUDA graphs are not used: {graph_obstacle(recipe, layout, ranks.world)}.")
    return Setup(Engine(prepared, layout, ranks), apply_augmentation, micro_batch_size, choices)
