"""Reading samples' bytes in a few long reads, and doing so ahead of need along the lanes."""

import os
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from swinvit.data.addresses import redact
from swinvit.data.cache import ShardCache
from swinvit.data.dataset import MAX_IMAGE_BYTES, Dataset
from swinvit.data.order import Order
from swinvit.data.tar import BLOCK, DamagedShard, announces
from swinvit.errors import UserError
from swinvit.recipe.schema import Data

MAX_GAP = 1 << 19  # reading through less than this costs less than a new request
MAX_READ = 1 << 25
READ_THREADS = 8


class Request(NamedTuple):
    shard: int
    offset: int
    length: int
    samples: list[tuple[int, int]]  # where each image starts in these bytes, and its size


def _read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@dataclass(frozen=True)
class Reader:
    dataset: Dataset
    cache: ShardCache = field(default_factory=lambda: ShardCache.of(Data()))

    def requests(self, rows: np.ndarray) -> Iterator[Request]:
        """For sorted rows."""
        samples, shards = self.dataset.samples[rows], self.dataset.shard_of(rows).tolist()
        shard = start = end = -1
        pending: list[tuple[int, int]] = []
        for holder, offset, size in zip(shards, samples["offset"].tolist(), samples["size"].tolist()):
            if holder != shard or offset - end > MAX_GAP or offset + size - start > MAX_READ:
                if pending:
                    yield Request(shard, start, end - start, pending)
                shard, start, pending = holder, offset - BLOCK, []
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

    def fetch(self, request: Request) -> list[bytes]:
        descriptor = self._open(request.shard)
        try:
            sound = request.offset >= 0 and 0 < request.length <= MAX_READ + MAX_IMAGE_BYTES
            data = os.pread(descriptor, request.length, request.offset) if sound else b""
        finally:
            os.close(descriptor)
        for at, size in request.samples:
            if at + size > len(data) or not announces(data[at - BLOCK : at], size):
                name, remedy = redact(self.dataset.shards[request.shard].address), "Restore it, or index it again."
                raise DamagedShard(name, request.offset + at, "the shard was cut or changed after indexing", remedy)
        return [data[at : at + size] for at, size in request.samples]

    def prefetch(self, row: int) -> None:
        """Brings a row's shard into the cache. A failure is left for the read that needs it to report."""
        with suppress(UserError):
            os.close(self._open(int(self.dataset.shard_of(row))))

    def read(self, rows: np.ndarray) -> list[bytes]:
        """The encoded images, in the order asked for."""
        if (files := self.dataset.files) is not None:
            try:
                return [_read_file(files[row]) for row in rows.tolist()]
            except (FileNotFoundError, PermissionError) as error:
                raise UserError(f"Cannot read {error.filename}: {error.strerror}. Restore it.") from None
        order = np.argsort(rows)
        images = [image for request in self.requests(rows[order]) for image in self.fetch(request)]
        return [images[at] for at in np.argsort(order).tolist()]


class _Lane:
    """Holds what is left of one window and, once that runs low, the next."""

    def __init__(self, reader: Reader, order: Order, lane: int, step: int, pool: ThreadPoolExecutor) -> None:
        self.reader, self.pool, self.quota = reader, pool, order.quota(lane)
        self.windows = order.windows(lane, step)
        self.low = max(order.window // 4, 2 * self.quota)
        self.ready: deque[tuple[int, bytes]] = deque()
        self.coming: deque[tuple[np.ndarray, Future[list[bytes]]]] = deque()
        self.held = 0
        self._request(self.quota)

    def _request(self, at_least: int) -> None:
        while self.held < at_least:
            rows = next(self.windows)
            self.coming.append((rows, self.pool.submit(self.reader.read, rows)))
            self.held += len(rows)

    def take(self) -> list[tuple[int, bytes]]:
        self._request(self.low)
        while len(self.ready) < self.quota:
            rows, images = self.coming.popleft()
            self.ready.extend(zip(rows.tolist(), images.result()))
        self.held -= self.quota
        return [self.ready.popleft() for _ in range(self.quota)]


def read_steps(
    reader: Reader, order: Order, positions: range, step: int
) -> Generator[list[tuple[int, bytes]], None, None]:
    """For each step from `step` on, the row and encoded image at each of `positions`."""
    numbers, shards = order.lanes_over(positions), reader.dataset.shards
    first = positions.start - int(order.lane_starts[numbers.start])
    # A download takes far longer than a read, so shards are fetched about half a shard before their first window.
    cached = bool(shards) and reader.cache.serves(shards[0])
    lead = max(1, order.size // max(1, len(shards)) // order.quota(numbers.start) // 2)
    pool, downloads = ThreadPoolExecutor(READ_THREADS), ThreadPoolExecutor(2)
    try:
        lanes = [_Lane(reader, order, lane, step, pool) for lane in numbers]
        while True:
            yield [sample for lane in lanes for sample in lane.take()][first : first + len(positions)]
            step += 1
            if cached and step % max(1, lead // 4) == 0:
                for lane in numbers:
                    downloads.submit(reader.prefetch, int(next(order.windows(lane, step + lead))[0]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        downloads.shutdown(wait=False, cancel_futures=True)
