"""Reading a checkpoint onto any layout. Each rank reads only what it holds."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import EMA, MODEL
from swinvit.parallel.fragments import Piece
from swinvit.runs import checkpoints
from swinvit.runs.tensor_files import read_blanks, read_tensor
from swinvit.train.engine import Engine


class _Stored:
    """One kind of a checkpoint's state."""

    def __init__(self, checkpoint: Path, kind: str) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        for file in checkpoints.read_manifest(checkpoint).files_of(kind):
            for name, blank in read_blanks(checkpoint / file).items():
                self.paths[name] = checkpoint / file
                self.shapes[name] = blank.shape

    def read(self, name: str) -> Tensor:
        return read_tensor(self.paths[name], name)

    def fill(self, pieces: Iterable[tuple[Piece, Tensor]]) -> None:
        for piece, values in pieces:
            values.copy_(self.read(piece.name).view(-1)[piece.start : piece.stop])


def require_same_architecture(objective: Objective, checkpoint: Path) -> None:
    stored = _Stored(checkpoint, MODEL).shapes
    own = {name: tensor.shape for name, tensor in objective.stored_tensors().items()}
    for name in sorted({*stored, *own}):
        if stored.get(name) != own.get(name):
            raise UserError(
                f"{checkpoint} is of another architecture: {name} does not fit. To carry weights over to another "
                "size or head, use model.init in place of run.branch_from."
            )


def _restore_weights(engine: Engine, stored: _Stored) -> None:
    stored.fill(engine.backend.part_of(weight, name) for name, weight in engine.weights.items())
    if engine.backend.is_sharded:
        stored.fill(engine.trained_pieces(MODEL))
    for name, buffer in engine.buffers().items():
        buffer.copy_(stored.read(name))


def _restore_optimizer(engine: Engine, checkpoint: Path, kind: str) -> None:
    stored, pieces = _Stored(checkpoint, kind), engine.trained_pieces(kind)
    if not stored.paths:
        warn(f"{checkpoint} has no {kind}, so that starts afresh.")
        if kind == EMA:
            _Stored(checkpoint, MODEL).fill(pieces)
        return
    stored.fill((piece, values) for piece, values in pieces if piece.name in stored.paths)
    if thawed := [piece.name for piece, _ in pieces if piece.name not in stored.paths]:
        warn(f"{thawed[0]} and others were frozen in {checkpoint}, so their {kind} starts at zero.")


@torch.no_grad()
def restore(engine: Engine, checkpoint: Path) -> None:
    """Before the engine's first step."""
    manifest = checkpoints.read_manifest(checkpoint)
    engine.scaler.restore(manifest.guard)
    for count in engine.optimizer.update_counts.values():
        count.fill_(manifest.step - manifest.guard.skipped)
    _restore_weights(engine, _Stored(checkpoint, MODEL))
    for kind in engine.kinds:
        if kind != MODEL:
            _restore_optimizer(engine, checkpoint, kind)
