"""A plain copy of the objective for validation, filled in from the pieces that the ranks hold."""

import copy
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swinvit.objectives.contract import Objective
from swinvit.optim.groups import MODEL
from swinvit.parallel.blocks import dense_weights, encoders_in, regions_of
from swinvit.parallel.fragments import Piece
from swinvit.train.engine import Engine


class _Pieces:
    def __init__(self, engine: Engine, kind: str) -> None:
        self.engine = engine
        self.by_name: dict[str, list[tuple[Piece, Tensor]]] = defaultdict(list)
        for piece, values in engine.held(kind):
            self.by_name[piece.name].append((piece, values))

    def joined(self, names: list[str]) -> list[Tensor]:
        """Those weights, whole. All ranks must ask for them together."""
        shapes = [self.engine.shapes[name] for name in names]
        sizes = [shape.numel() for shape in shapes]
        flat = torch.zeros(sum(sizes), device=self.engine.ranks.device)
        for name, whole in zip(names, flat.split(sizes)):
            for piece, values in self.by_name[name]:
                whole[piece.start : piece.stop] = values
        if self.engine.backend.is_sharded:
            self.engine.ranks.sum(flat)
        return [whole.view(shape) for whole, shape in zip(flat.split(sizes), shapes)]


def _fetch(pieces: _Pieces, weights: dict[str, Tensor], *_: Any) -> None:
    for weight, whole in zip(weights.values(), pieces.joined(list(weights))):
        weight.data = whole


def _release(weights: dict[str, Tensor], *_: Any) -> None:
    for weight in weights.values():
        weight.data = weight.new_empty(0)


def replica(engine: Engine, kind: str = MODEL) -> Objective:
    """All ranks must ask for it together.

    A rank can run it on its own, except under ZeRO-3. There each of the image model's regions fetches its matrices when
    it is called, so all ranks must call the model equally often.
    """
    engine.prepared.make_room()
    blank, pieces = engine.prepared.blank, _Pieces(engine, kind)
    empty = {name: nn.Parameter(torch.empty(0, device=engine.ranks.device), False) for name in engine.shapes}
    blanks = blank.stored_tensors()
    in_place_of: dict[int, Tensor] = {id(blanks[name]): tensor for name, tensor in empty.items()}
    for own, real in zip(blank.buffers(), engine.objective.buffers()):
        in_place_of[id(own)] = real
    objective = copy.deepcopy(blank, in_place_of).eval()

    names: dict[Tensor, str] = {weight: name for name, weight in empty.items()}
    if engine.backend.moves_weights:
        for region in (region for encoder in encoders_in(objective) for region in regions_of(encoder)):
            matrices = {names.pop(weight): weight for weight in dense_weights(region).values() if weight in names}
            region.register_forward_pre_hook(partial(_fetch, pieces, matrices))
            region.register_forward_hook(partial(_release, matrices))
    _fetch(pieces, {name: weight for weight, name in names.items()})
    return objective
