"""An objective on its device, as a step runs it: with fused kernels, recomputed, compiled and replayed."""

import copy
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from swinvit.data.loading.batches import Batch
from swinvit.kernels.onednn import dense_layers_by_onednn
from swinvit.objectives.contract import Objective
from swinvit.parallel.blocks import checkpoint_blocks, compile_blocks, wrap_forward
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.graphs import Graphs
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.schema import Recipe
from swinvit.train.choices import Choices
from swinvit.train.fusing import fuse_cpu_layers, fuse_layers


def _without_values(objective: Objective) -> Objective:
    blanks = {}
    for weight in objective.parameters():
        blanks[id(weight)] = nn.Parameter(torch.empty(weight.shape, device="meta"), weight.requires_grad)
    return copy.deepcopy(objective, blanks)


def _uses_onednn(recipe: Recipe, layout: Layout, choices: Choices) -> bool:
    if not recipe.train.onednn or layout.on_gpu:
        return False
    obstacles = {
        "compiling": layout.compiled,
        "activation checkpointing": recipe.parallel.activation_checkpointing,
        "half precision": layout.precision != "fp32",
    }
    if present := [name for name, is_present in obstacles.items() if is_present]:
        choices.note(f"train.onednn is not used with {' or '.join(present)}.")
        return False
    choices.note("Dense layers run on oneDNN.")
    return True


class Prepared:
    """It sends nothing to other devices, so a rank can try a pass on its own."""

    def __init__(self, objective: Objective, layout: Layout, ranks: Ranks, choices: Choices | None = None) -> None:
        recipe, model = objective.recipe, objective.model
        self.objective = objective.train()
        self.backend = backend_for(layout)
        self.blank = _without_values(objective)  # still plain, for validation to fill in
        choices = choices or Choices()
        self.onednn = _uses_onednn(recipe, layout, choices)

        for encoder in dict.fromkeys([model, objective.result]):
            fuse_layers(encoder, recipe, layout, ranks, choices)
            if self.onednn:
                fuse_cpu_layers(encoder, recipe, layout, ranks, choices)
            if recipe.train.has_bf16_residual(layout.precision):
                encoder.residual_dtype = torch.bfloat16
        checkpoint_blocks(objective.all_blocks(), recipe.parallel.activation_checkpointing)
        if layout.compiled:
            has_hooks_inside = self.backend.moves_weights
            compile_blocks(objective, embedding=not has_hooks_inside, whole=layout.is_built_in)
            if (teacher := objective.frozen_teacher) and not recipe.distill.stored:
                compile_blocks(teacher.model, whole=teacher.model.architecture.is_built_in)
        self.backend.place(objective, ranks.device)
        self.graphs = Graphs(model) if layout.on_gpu and layout.compiled else None
        wrap_forward(objective, layout.autocast())

    def one_pass(self, batch: Batch, graphed: bool) -> AbstractContextManager[None]:
        """Around a forward pass on this batch."""
        if self.onednn:
            return dense_layers_by_onednn(batch.images.device)
        if not (graphed and self.graphs):
            return nullcontext()
        return self.graphs.one_pass((*(view.shape for view in batch.views), batch.patch_drop))

    def make_room(self) -> None:
        """For other work on the device."""
        if self.graphs:
            self.graphs.make_room()

    def forget_graphs(self) -> None:
        if self.graphs:
            self.graphs.forget()
