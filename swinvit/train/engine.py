"""An objective, its optimiser and a back end, joined so that they take steps."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from swinvit.data.loading.batches import Batch
from swinvit.errors import UserError
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import EMA, MODEL
from swinvit.optim.loss_scaling import LossScaler
from swinvit.optim.update import Optimizer
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.fragments import Piece
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.memory import groups_of
from swinvit.train.preparing import Prepared


@dataclass(frozen=True)
class StepResult:
    """Both are still on the device."""

    loss: Tensor  # this rank's part of the mean over the global batch
    gradient_norm: Tensor


def _nothing() -> None:
    pass


def summed_loss(objective: Objective, losses: Tensor, batch: Batch) -> Tensor:
    is_a_tensor = isinstance(losses, Tensor)
    if not is_a_tensor or losses.shape[:1] != (len(batch),) or (losses.ndim > 1 and not objective.returns_terms):
        found = f"the shape {list(losses.shape)}" if is_a_tensor else f"a {type(losses).__name__}"
        raise UserError(
            f"{type(objective).__name__}.forward returned {found}. Return the loss of each sample, as a tensor "
            f'[{len(batch)}]. A mean over the micro-batch would depend on the layout, so pass reduction="none".'
        )
    if not losses.requires_grad:
        raise UserError(f"The losses of {type(objective).__name__} have no gradient. Do not detach them.")
    return losses.sum()


class Engine:
    def __init__(self, prepared: Prepared, layout: Layout, ranks: Ranks) -> None:
        self.prepared = prepared
        self.objective = prepared.objective
        self.layout = layout
        self.ranks = ranks
        recipe = self.objective.recipe
        self.batch_size = recipe.train.batch_size

        weights = self.objective.stored_weights()
        self.weights = weights
        self.shapes = {name: weight.shape for name, weight in weights.items()}  # stage 3 is about to hide them
        self.frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}
        names: dict[Tensor, str] = {weight: name for name, weight in weights.items() if weight.requires_grad}
        self.scaler = LossScaler(is_dynamic=layout.precision == "fp16", device=ranks.device)
        self.optimizer = Optimizer(groups_of(self.objective), recipe.optim, self.scaler, recipe.train.ema)
        self.backend = backend_for(layout)
        groups = [{weight: names[weight] for weight in group.weights} for group in self.optimizer.groups]
        self.backend.attach(self.objective, groups, self.optimizer.update, ranks)
        self.optimizer.allocate(self.backend, names, self.shapes)

    def update(self, batches: Iterable[Batch], lr: float, meanwhile: Callable[[], None] = _nothing) -> StepResult:
        """One optimiser step over these micro-batches.

        `meanwhile` is work for the host, which is done while the device is busy with the last forward pass.
        """
        self.optimizer.lr = lr
        loss_scale = self.scaler.scale
        total = torch.zeros((), device=self.ranks.device)
        for number, batch in enumerate(batches, 1):
            is_last = number == self.layout.micro_steps
            weight = 1 / self.batch_size if batch.counts else 0.0
            with self.backend.micro_step(is_last):
                with self.prepared.one_pass(batch, self.layout.graphed):
                    loss = summed_loss(self.objective, self.backend.wrapped(batch), batch) * weight
                if is_last:
                    meanwhile()
                self.backend.backward(loss * (loss_scale * self.ranks.world))  # a back end averages over the ranks
            total += loss.detach()
        norm = self.backend.finish_step().to(loss_scale) / loss_scale
        self.scaler.observe(norm.isfinite())
        self.optimizer.update_average()
        return StepResult(total, norm)

    def after_step(self, step: int) -> None:
        if type(self.objective).after_step is not Objective.after_step:
            with torch.no_grad(), self.backend.editing_weights(self.objective):
                self.objective.after_step(step, self.ranks)

    def close(self) -> None:
        self.prepared.forget_graphs()
        self.backend.close()

    @property
    def kinds(self) -> list[str]:
        """Of the state that it holds: the weights, the optimiser's moments and the EMA."""
        return list(self.optimizer.slots)

    def trained_pieces(self, kind: str) -> list[tuple[Piece, Tensor]]:
        slots = self.optimizer.slots[kind]
        fragments = [fragment for fragment in self.backend.fragments if fragment.holder in slots]
        return [(fragment.piece, fragment.within(slots[fragment.holder])) for fragment in fragments]

    def held(self, kind: str) -> list[tuple[Piece, Tensor]]:
        """This rank's pieces of one kind of state. A frozen weight has no moments, and is its own average."""
        frozen = self.frozen if kind in (MODEL, EMA) else {}
        if self.backend.is_sharded and not (self.backend.moves_weights or self.ranks.leads):
            frozen = {}  # every rank has them whole, and only one may count them
        parts = [self.backend.part_of(weight, name) for name, weight in frozen.items()]
        return self.trained_pieces(kind) + [(piece, values) for piece, values in parts if piece.length]

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that are no weights. Every rank holds them whole."""
        return {name: tensor for name, tensor in self.objective.stored_tensors().items() if name not in self.shapes}
