"""Reading samples' bytes in a few long reads."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import MAX_IMAGE_BYTES, Dataset, Encoded, max_map_bytes
from swinvit.data.remote.addresses import redact
from swinvit.data.remote.cache import ShardCache
from swinvit.data.shards.tar import BLOCK, DamagedShard, announces, map_in, map_room
from swinvit.errors import Outage, UserError
from swinvit.recipe.schema import Data

MAX_GAP = 1 << 19  # reading through less than this costs less than a new request
MAX_READ = 1 << 25  # which bounds the memory of one request


class Request(NamedTuple):
    shard: int
    offset: int
    length: int
    samples: list[tuple[int, int]]  # where each image starts in these bytes, and its size


def _room_for_map(image_bytes: int) -> int:
    return BLOCK + map_room(max_map_bytes(image_bytes))


def _image(data: bytes, at: int, size: int) -> bytes:
    return data[at : at + size]


def _image_and_map(data: bytes, at: int, size: int) -> Encoded:
    return Encoded(_image(data, at, size), map_in(data, max(0, at - _room_for_map(size)), at - BLOCK))


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    cache: ShardCache = field(default_factory=lambda: ShardCache.of(Data()))

    @property
    def uses_cache(self) -> bool:
        return bool(self.dataset.shards) and self.cache.serves(self.dataset.shards[0])

    def requests(self, rows: np.ndarray, with_maps: bool) -> Iterator[Request]:
        """Yields the reads that cover these sorted rows. Each image comes with its header, which `fetch` checks."""
        samples = self.dataset.samples[rows]
        shards = self.dataset.shard_of(rows).tolist()
        shard = start = end = -1
        pending: list[tuple[int, int]] = []
        for holder, offset, size in zip(shards, samples["offset"].tolist(), samples["size"].tolist()):
            if holder != shard or offset - end > MAX_GAP or offset + size - start > MAX_READ:
                if pending:
                    yield Request(shard, start, end - start, pending)
                shard = holder
                start = max(0, offset - (_room_for_map(size) if with_maps else BLOCK))
                pending = []
            pending.append((offset - start, size))
            end = offset + size
        if pending:
            yield Request(shard, start, end - start, pending)

    def _open(self, number: int) -> int:
        shard = self.dataset.shards[number]
        try:
            return self.cache.open(shard) if self.cache.serves(shard) else os.open(shard.address, os.O_RDONLY)
        except FileNotFoundError:
            raise UserError(f"The shard {redact(shard.address)} has gone. Restore it.") from None

    def fetch(self, request: Request) -> bytes:
        descriptor = self._open(request.shard)
        try:
            sound = 0 < request.length <= MAX_READ + 2 * MAX_IMAGE_BYTES
            data = os.pread(descriptor, request.length, request.offset) if sound else b""
        finally:
            os.close(descriptor)
        for at, size in request.samples:
            if at + size > len(data) or not announces(data[at - BLOCK : at], size):
                name = redact(self.dataset.shards[request.shard].address)
                remedy = "Restore it, or index it again."
                raise DamagedShard(name, request.offset + at, "the shard was cut or changed after indexing", remedy)
        return data

    def prefetch(self, row: int) -> None:
        """Brings a row's shard into the cache. A failure is left for the read that needs it to report."""
        with suppress(UserError, Outage):
            os.close(self._open(int(self.dataset.shard_of(row))))

    def read_with_maps(self, rows: np.ndarray) -> list[Encoded]:
        """Returns the encoded images, in the order asked for."""
        if self.dataset.files is not None:
            return list(map(Encoded, self.read(rows)))
        return self._read_shards(rows, _image_and_map, with_maps=True)

    def read(self, rows: np.ndarray) -> list[bytes]:
        """Returns the images' files, in the order asked for."""
        if (files := self.dataset.files) is not None:
            try:
                return [_read_file(files[row]) for row in rows.tolist()]
            except (FileNotFoundError, PermissionError) as error:
                raise UserError(f"Cannot read {error.filename}: {error.strerror}. Restore it.") from None
        return self._read_shards(rows, _image, with_maps=False)

    def _read_shards[T](self, rows: np.ndarray, take: Callable[[bytes, int, int], T], with_maps: bool) -> list[T]:
        order = np.argsort(rows)
        images = []
        for request in self.requests(rows[order], with_maps):
            data = self.fetch(request)
            images += [take(data, at, size) for at, size in request.samples]
        return [images[at] for at in np.argsort(order).tolist()]
