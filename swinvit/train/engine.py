"""An objective, its optimiser and a back end, joined so that they take steps."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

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


def summed_loss(losses: Tensor, batch: Batch) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape[:1] != (len(batch),):
        raise UserError(
            "An objective's forward must return the loss of each sample, as a tensor [B] or [B, ...]. A mean over the "
            'micro-batch would depend on the layout, so pass reduction="none".'
        )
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
        self.shapes = {name: weight.shape for name, weight in weights.items()}  # stage 3 is about to hide them
        self.frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}
        names: dict[Tensor, str] = {weight: name for name, weight in weights.items() if weight.requires_grad}
        self.scaler = LossScaler(is_dynamic=layout.precision == "fp16", device=ranks.device)
        self.optimizer = Optimizer(groups_of(self.objective), recipe.optim, self.scaler, recipe.train.ema)
        self.backend = backend_for(layout)
        self.backend.attach(self.objective, self.optimizer, names, ranks)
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
                    loss = summed_loss(self.backend.wrapped(batch), batch) * weight
                if is_last:
                    meanwhile()
                self.backend.backward(loss * (loss_scale * self.ranks.world))  # a back end averages over the ranks
            total += loss.detach()
        norm = self.backend.finish_step().to(loss_scale) / loss_scale
        self.scaler.observe(norm.isfinite())
        self.optimizer.update_average()
        return StepResult(total, norm)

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
        parts = [self.backend.own_part(weight, name) for name, weight in frozen.items()]
        return self.trained_pieces(kind) + [(piece, values) for piece, values in parts if piece.length]

    def buffers(self) -> dict[str, Tensor]:
        """The tensors that are no weights. Every rank holds them whole."""
        return {name: tensor for name, tensor in self.objective.stored_tensors().items() if name not in self.shapes}

    def replica(self, kind: str = MODEL) -> Objective:
        """A plain copy with whole weights, which a rank can run on its own. All ranks must ask for it."""
        self.prepared.make_room()
        sizes = [shape.numel() for shape in self.shapes.values()]
        flat = torch.zeros(sum(sizes), device=self.ranks.device)
        whole = dict(zip(self.shapes, flat.split(sizes)))
        for piece, values in self.held(kind):
            whole[piece.name][piece.start : piece.stop] = values
        if self.backend.is_sharded:
            self.ranks.sum(flat)
        filled = {name: nn.Parameter(whole[name].view(shape), False) for name, shape in self.shapes.items()}
        blanks = self.prepared.blank.stored_tensors()
        in_place_of = {id(blanks[name]): tensor for name, tensor in (self.buffers() | filled).items()}
        return copy.deepcopy(self.prepared.blank, in_place_of).eval()
