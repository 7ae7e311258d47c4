"""Writing checkpoints in the background, and reading them onto any layout.

Training stops only while each rank copies its own fragments to host memory. A thread then sends them to rank 0, which
joins them into whole tensors, one kind of state at a time.
"""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from swinvit import checkpoints
from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import digest, flush_to_disk, write_json
from swinvit.partials import atomic
from swinvit.train.engine import Engine
from swinvit.train.objectives import Objective

_DTYPES = {torch.float32: "F32", torch.int64: "I64"}


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum. Unlike `save_file`, this copies nothing and leaves the GIL to the training loop."""
    names, header, offset = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)), {}, 0
    for name in names:
        tensor = tensors[name]
        header[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    state = xxhash.xxh3_64()
    with path.open("wb") as file:
        contents = (tensors[name].reshape(-1).numpy().data for name in names)
        for data in (memoryview(len(text).to_bytes(8, "little") + text), *contents):
            state.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return state.hexdigest()


class Saver:
    def __init__(self, engine: Engine, before_commit: Callable[[], None] = lambda: None) -> None:
        self.engine, self.ranks, self.before_commit = engine, engine.ranks, before_commit
        self.sharded = engine.layout.zero > 0 and self.ranks.world > 1
        takes_part = self.sharded or self.ranks.leads
        self.held = {kind: engine.held(kind) if takes_part else [] for kind in engine.optimizer.slots}
        self.pieces = self.ranks.gather({kind: [piece for piece, _ in held] for kind, held in self.held.items()})
        # Zeros, so that the memory is really there now and the first save does not wait for it.
        self.snapshots = {
            kind: torch.zeros(sum(piece.length for piece, _ in held), pin_memory=engine.layout.on_gpu)
            for kind, held in self.held.items()
        }
        self.thread, self.writing = ThreadPoolExecutor(1), Future[None]()
        self.writing.set_result(None)

    def wait(self) -> None:
        self.writing.result()

    def raise_if_failed(self) -> None:
        if self.writing.done():
            self.wait()

    def save(self, folder: Path, manifest: dict[str, Any], then: Callable[[], None] = lambda: None) -> None:
        """`then` runs on rank 0 once the checkpoint is whole."""
        self.wait()
        for kind, held in self.held.items():
            for (_, values), copy in zip(held, self.snapshots[kind].split([piece.length for piece, _ in held])):
                copy.copy_(values, non_blocking=True)
        # Reading the guard also waits for those copies.
        manifest = {"version": checkpoints.VERSION, **manifest, "guard": self.engine.guard.read()}
        self.writing = (
            self.thread.submit(self._write, folder, manifest, then)
            if self.ranks.leads
            else self.thread.submit(self._send)
        )

    def _send(self) -> None:
        for snapshot in self.snapshots.values():
            if len(snapshot):
                dist.send(snapshot, 0, self.ranks.saving_group)

    def _collect(self, kind: str) -> dict[str, Tensor]:
        shapes, whole = self.engine.shapes, dict[str, Tensor]()
        for rank, pieces in enumerate(of_rank[kind] for of_rank in self.pieces):
            lengths = [piece.length for piece in pieces]
            values = self.snapshots[kind] if rank == 0 else torch.empty(sum(lengths))
            if rank and pieces:
                dist.recv(values, rank, self.ranks.saving_group)
            for (name, start, length), part in zip(pieces, values.split(lengths)):
                if length == shapes[name].numel():
                    whole[name] = part
                else:
                    whole.setdefault(name, torch.empty(shapes[name].numel()))[start : start + length] = part
        whole = {name: values.view(shapes[name]) for name, values in whole.items()}
        return whole | self.engine.constants if kind in ("model", "ema") else whole

    def _write(self, folder: Path, manifest: dict[str, Any], then: Callable[[], None]) -> None:
        try:
            with atomic(folder) as partial:
                partial.mkdir()
                names = {kind: f"{kind}.safetensors" for kind in self.snapshots}
                manifest["files"] = {
                    name: write_safetensors(partial / name, self._collect(kind)) for kind, name in names.items()
                }
                write_json(partial / checkpoints.MANIFEST, manifest | {"checksum": digest(manifest)})
                flush_to_disk(partial / checkpoints.MANIFEST)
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
    if misfits := [
        name
        for name in sorted({*stored, *own})
        if name not in stored or name not in own or stored[name].shape != own[name].shape
    ]:
        raise UserError(
            f"{checkpoint} is of another architecture: {misfits[0]} does not fit. To carry weights over to another "
            "size or head, use model.init in place of run.branch_from."
        )
    for name, tensor in own.items():
        tensor.copy_(stored[name])


def restore_state(engine: Engine, checkpoint: Path) -> None:
    """Each rank reads only its own fragments."""
    manifest = checkpoints.read_manifest(checkpoint)
    engine.guard.restore(manifest["guard"])
    for updates in engine.optimizer.updates.values():
        updates.fill_(manifest["step"] - manifest["guard"]["skipped"])
    for kind in engine.optimizer.slots.keys() - {"model"}:
        if f"{kind}.safetensors" not in manifest["files"]:
            warn(f"{checkpoint} has no {kind}, so the average starts from its weights.")
            continue
        with safe_open(checkpoint / f"{kind}.safetensors", "pt") as file:
            for (name, start, length), values in engine.held(kind):
                values.copy_(file.get_tensor(name).view(-1)[start : start + length])
