"""An objective on its device, as a step runs it: with fused kernels, recomputed, compiled and replayed."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from swinvit.recipe.schema import Recipe
from swinvit.train.choices import Choices
from swinvit.train.fusing import fuse_layers
from swinvit.train.graphs import Graphs
from swinvit.train.layout import Layout
from swinvit.train.objectives import Objective
from swinvit.train.ranks import Ranks
from swinvit.train.regions import checkpoint_blocks, compile_blocks


class Prepared:
    """It knows no back end and sends nothing, so a rank can try a pass on its own."""

    def __init__(
        self, objective: Objective, recipe: Recipe, layout: Layout, ranks: Ranks, choices: Choices | None = None
    ) -> None:
        self.objective = objective.to(ranks.device).train()
        without_values = {id(weight): nn.Parameter(weight.to("meta")) for weight in objective.parameters()}
        self.blank = copy.deepcopy(objective, without_values)  # still plain, for validation to fill in

        fuse_layers(objective.model, recipe, layout, ranks, choices or Choices())
        if recipe.train.has_bf16_residual(layout.precision):
            objective.model.residual_dtype = torch.bfloat16
        checkpoint_blocks(objective, recipe.parallel.activation_checkpointing)
        if layout.compiled:
            compile_blocks(objective, embedding=layout.zero < 3)  # stage 3 has hooks inside it
        self.graphs = Graphs(objective.model) if layout.on_gpu and layout.compiled else None
        objective.forward = layout.autocast()(objective.forward)  # type: ignore[method-assign]

    def one_pass(self, inputs: tuple[Any, ...], graphed: bool) -> AbstractContextManager[None]:
        """Around a forward pass on these inputs."""
        if not (graphed and self.graphs):
            return nullcontext()
        images, _, patches, *_ = inputs
        return self.graphs.one_pass((images.shape, None if patches is None else patches.shape))

    def forget_graphs(self) -> None:
        if self.graphs:
            self.graphs.forget()
