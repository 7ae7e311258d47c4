"""Writing checkpoints in the background.

Training stops only while each rank copies its own pieces to host memory. A thread then sends them to the ranks that
write, which join them into whole tensors, a few at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.errors import UserError
from swinvit.files import flush_to_disk
from swinvit.optim.groups import EMA, MODEL
from swinvit.parallel.fragments import Piece
from swinvit.partials import atomic
from swinvit.runs import checkpoints
from swinvit.runs.checkpoints import Manifest
from swinvit.runs.tensor_files import write_safetensors
from swinvit.train.checkpoint_files import File, plan_files
from swinvit.train.engine import Engine


@dataclass(frozen=True)
class _Chunk:
    """Some consecutive tensors of a file. Each rank sends its pieces of them as one message."""

    file: File
    names: list[str]
    tag: int
    held: list[tuple[Piece, Tensor]]  # by this rank


def _lengths(pieces: list[Piece]) -> list[int]:
    return [piece.length for piece in pieces]


def _blanks_of(engine: Engine, kind: str) -> dict[str, Tensor]:
    own = {piece.name for piece, _ in engine.held(kind)}
    names = set().union(*engine.ranks.gather(own))
    blanks = {name: torch.empty(engine.shapes[name], device="meta") for name in names}
    if kind in (MODEL, EMA):
        blanks |= {name: buffer.to("meta") for name, buffer in engine.buffers().items()}
    return blanks


def _chunks_of(engine: Engine, files: list[File]) -> list[_Chunk]:
    held: dict[tuple[str, str], list[tuple[Piece, Tensor]]] = defaultdict(list)
    for kind in engine.kinds:
        for piece, values in engine.held(kind):
            held[kind, piece.name].append((piece, values))
    chunks: list[_Chunk] = []
    for file in files:
        takes_part = engine.backend.is_sharded or file.writer == engine.ranks.rank
        for names in file.chunks():
            own = [each for name in names for each in held[file.kind, name]] if takes_part else []
            chunks.append(_Chunk(file, names, len(chunks), own))
    return chunks


class Saver:
    def __init__(self, engine: Engine, before_commit: Callable[[], None] = lambda: None) -> None:
        self.engine = engine
        self.ranks = engine.ranks
        self.before_commit = before_commit
        self.files = plan_files({kind: _blanks_of(engine, kind) for kind in engine.kinds}, self.ranks.world)
        self.chunks = _chunks_of(engine, self.files)
        own = [[piece for piece, _ in chunk.held] for chunk in self.chunks]
        self.pieces_by_rank = self.ranks.gather(own)
        sizes = [sum(_lengths(pieces)) for pieces in own]
        # Zeros, so that the memory is really there now and the first save does not wait for it.
        self.snapshot = torch.zeros(sum(sizes), pin_memory=engine.layout.on_gpu)
        self.messages = self.snapshot.split(sizes)  # by tag
        self.buffers: dict[str, Tensor] = {}
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future[None] | None = None

    def wait(self) -> None:
        if self.writing:
            self.writing.result()

    def raise_if_failed(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def _take_snapshot(self) -> None:
        held = [values for chunk in self.chunks for _, values in chunk.held]
        for values, copy in zip(held, self.snapshot.split(list(map(len, held))) if held else []):
            copy.copy_(values, non_blocking=True)
        self.buffers = {name: tensor.to("cpu", copy=True) for name, tensor in self.engine.buffers().items()}
        if self.engine.layout.on_gpu:
            torch.cuda.synchronize()

    def save(self, folder: Path, manifest: Manifest, then: Callable[[], None] = lambda: None) -> None:
        """`then` runs on rank 0 once the checkpoint is whole."""
        self.wait()
        self._take_snapshot()
        self.writing = self.thread.submit(self._save, folder, manifest, then)

    def _message_from(self, rank: int, chunk: _Chunk) -> Tensor:
        if rank == self.ranks.rank:
            return self.messages[chunk.tag]
        message = torch.empty(sum(_lengths(self.pieces_by_rank[rank][chunk.tag])))
        dist.recv(message, rank, self.ranks.saving_group, chunk.tag)
        return message

    def _joined(self, chunk: _Chunk) -> list[Tensor]:
        whole = dict(self.buffers)
        for rank, by_tag in enumerate(self.pieces_by_rank):
            pieces = by_tag[chunk.tag]
            if not pieces:
                continue
            for piece, values in zip(pieces, self._message_from(rank, chunk).split(_lengths(pieces))):
                size = self.engine.shapes[piece.name].numel()
                if piece.length == size:
                    whole[piece.name] = values
                    continue
                if piece.name not in whole:
                    whole[piece.name] = torch.empty(size)
                whole[piece.name][piece.start : piece.stop] = values
        return [whole[name] for name in chunk.names]

    def _values_of(self, file: File) -> Iterator[Tensor]:
        for chunk in self.chunks:
            if chunk.file is file:
                yield from self._joined(chunk)

    def _write_own_files(self, folder: Path) -> dict[str, str]:
        """Returns their checksums."""
        outgoing = [chunk for chunk in self.chunks if chunk.held and chunk.file.writer != self.ranks.rank]
        group = self.ranks.saving_group
        sends = [dist.isend(self.messages[chunk.tag], chunk.file.writer, group, chunk.tag) for chunk in outgoing]
        checksums = {}
        for file in self.files:
            if file.writer == self.ranks.rank:
                folder.mkdir(exist_ok=True)
                checksums[file.name] = write_safetensors(folder / file.name, file.blanks, self._values_of(file))
        for send in filter(None, sends):
            send.wait()
        return checksums

    def _write(self, folder: Path, manifest: Manifest) -> None:
        with ExitStack() as committing:
            hidden = committing.enter_context(atomic(folder)) if self.ranks.leads else folder
            hidden = self.ranks.gather(hidden, self.ranks.saving_group)[0]
            by_rank = self.ranks.gather(self._write_own_files(hidden), self.ranks.saving_group)
            if self.ranks.leads:
                checksums = {file.name: by_rank[file.writer][file.name] for file in self.files}
                checkpoints.write_manifest(hidden, manifest.with_files(checksums))
                flush_to_disk(hidden)
                self.before_commit()

    def _save(self, folder: Path, manifest: Manifest, then: Callable[[], None]) -> None:
        try:
            self._write(folder, manifest)
            if self.ranks.leads:
                flush_to_disk(folder.parent)
        except OSError as error:
            raise UserError(
                f"Cannot write the checkpoint {folder}: {error.strerror}. Earlier ones are untouched; "
                "make room and run the same command again."
            ) from None
        if self.ranks.leads:
            then()
