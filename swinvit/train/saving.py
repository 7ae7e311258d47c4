"""Writing checkpoints in the background, and reading them onto any layout.

Training stops only while each rank copies its own fragments to host memory. A thread then sends them to rank 0, which
joins them into whole tensors, one kind of state at a time.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import flush_to_disk
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import EMA, MODEL
from swinvit.parallel.fragments import Piece
from swinvit.partials import atomic
from swinvit.runs import checkpoints
from swinvit.runs.checkpoints import Manifest
from swinvit.runs.tensor_files import write_safetensors
from swinvit.train.engine import Engine


def _lengths(pieces: list[Piece]) -> list[int]:
    return [piece.length for piece in pieces]


class Saver:
    def __init__(self, engine: Engine, before_commit: Callable[[], None] = lambda: None) -> None:
        self.engine = engine
        self.ranks = engine.ranks
        self.before_commit = before_commit
        self.takes_part = engine.backend.is_sharded or self.ranks.leads
        own = {kind: [piece for piece, _ in self._held(kind)] for kind in engine.kinds}
        self.pieces_by_rank = self.ranks.gather(own)
        # Zeros, so that the memory is really there now and the first save does not wait for it.
        self.snapshots = {kind: torch.zeros(sum(_lengths(own[kind])), pin_memory=engine.layout.on_gpu) for kind in own}
        self.buffers: dict[str, Tensor] = {}
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def _held(self, kind: str) -> list[tuple[Piece, Tensor]]:
        return self.engine.held(kind) if self.takes_part else []

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def _take_snapshot(self) -> None:
        for kind, snapshot in self.snapshots.items():
            held = self._held(kind)
            for (_, values), copy in zip(held, snapshot.split([piece.length for piece, _ in held])):
                copy.copy_(values, non_blocking=True)
        self.buffers = {name: tensor.to("cpu", copy=True) for name, tensor in self.engine.buffers().items()}
        if self.engine.layout.on_gpu:
            torch.cuda.synchronize()

    def save(self, folder: Path, manifest: Manifest, then: Callable[[], None] = lambda: None) -> None:
        """`then` runs on rank 0 once the checkpoint is whole."""
        self.wait()
        self._take_snapshot()
        if self.ranks.leads:
            self.writing = self.thread.submit(self._write, folder, manifest, then)
        else:
            self.writing = self.thread.submit(self._send)

    def _send(self) -> None:
        for snapshot in self.snapshots.values():
            if len(snapshot):
                dist.send(snapshot, 0, self.ranks.saving_group)

    def _receive(self, kind: str, rank: int, pieces: list[Piece]) -> tuple[Tensor, ...]:
        values = self.snapshots[kind] if rank == 0 else torch.empty(sum(_lengths(pieces)))
        if rank and pieces:
            dist.recv(values, rank, self.ranks.saving_group)
        return values.split(_lengths(pieces))

    def _collect(self, kind: str) -> dict[str, Tensor]:
        shapes = self.engine.shapes
        flat: dict[str, Tensor] = {}
        for rank, of_rank in enumerate(self.pieces_by_rank):
            for piece, values in zip(of_rank[kind], self._receive(kind, rank, of_rank[kind])):
                size = shapes[piece.name].numel()
                if piece.length == size:
                    flat[piece.name] = values
                else:
                    flat.setdefault(piece.name, torch.empty(size))[piece.start : piece.stop] = values
        whole = {name: values.view(shapes[name]) for name, values in flat.items()}
        return whole | self.buffers if kind in (MODEL, EMA) else whole

    def _write(self, folder: Path, manifest: Manifest, then: Callable[[], None]) -> None:
        try:
            with atomic(folder) as partial:
                partial.mkdir()
                files = {}
                for kind in self.snapshots:
                    name = f"{kind}.safetensors"
                    files[name] = write_safetensors(partial / name, self._collect(kind))
                checkpoints.write_manifest(partial, manifest.model_copy(update={"files": files}))
                flush_to_disk(partial)
                self.before_commit()
            flush_to_disk(folder.parent)
        except OSError as error:
            raise UserError(
                f"Cannot write the checkpoint {folder}: {error.strerror}. Earlier ones are untouched; "
                "make room and run the same command again."
            ) from None
        then()


@torch.no_grad()
def restore_weights(objective: Objective, checkpoint: Path) -> None:
    """Before the engine takes the model apart."""
    stored, own = load_file(checkpoint / "model.safetensors"), objective.stored_tensors()
    for name in sorted({*stored, *own}):
        if name not in stored or name not in own or stored[name].shape != own[name].shape:
            raise UserError(
                f"{checkpoint} is of another architecture: {name} does not fit. To carry weights over to another "
                "size or head, use model.init in place of run.branch_from."
            )
    for name, tensor in own.items():
        tensor.copy_(stored[name])


def _restore_kind(engine: Engine, path: Path, kind: str) -> None:
    with safe_open(path, "pt") as file:
        stored = set(file.keys())
        pieces = engine.trained_pieces(kind)
        for piece, values in pieces:
            if piece.name in stored:
                values.copy_(file.get_tensor(piece.name).view(-1)[piece.start : piece.stop])
    if thawed := [piece.name for piece, _ in pieces if piece.name not in stored]:
        warn(f"{thawed[0]} and others were frozen in {path.parent}, so their {kind} starts at zero.")


def restore_state(engine: Engine, checkpoint: Path) -> None:
    """Each rank reads only its own fragments."""
    manifest = checkpoints.read_manifest(checkpoint)
    engine.scaler.restore(manifest.guard)
    for count in engine.optimizer.update_counts.values():
        count.fill_(manifest.step - manifest.guard.skipped)
    for kind in engine.kinds:
        if not manifest.checksum_of(kind):
            warn(f"{checkpoint} has no {kind}, so that starts afresh.")
        elif kind != MODEL:
            _restore_kind(engine, checkpoint / f"{kind}.safetensors", kind)
