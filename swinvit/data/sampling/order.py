"""Which sample sits at position i of step s. It follows from the seed and the data, never from the layout.

Each epoch the shards are shuffled and laid end to end, and that stream is turned by a random amount. Every lane owns
some positions of each batch and a contiguous run of the stream, which it cuts into windows and shuffles within them.
What is left after the last run, less than one batch, sits the epoch out.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.randomness import hashes, key, permutation
from swinvit.data.sampling.mixture import Mixture
from swinvit.errors import UserError

VERSION = 1  # checkpoints record it; raise it with any change to what this file or randomness.py returns
TAR_BYTES_PER_SAMPLE = 2048  # about what its headers, its label and their padding add to an image
LOOSE_WINDOW = 8  # loose files are shuffled one by one already, and gain nothing from long reads


class Lanes(ABC):
    """A batch is cut into lanes, each of which fills its positions from its own stream of rows."""

    batch_size: int
    lanes: int
    lane_starts: np.ndarray  # the first position of each lane, and then the batch size
    size: int  # how many rows there are to train on
    steps_per_epoch: int
    window: int  # how many rows a lane reads at a time
    sample_bytes: int

    @abstractmethod
    def windows(self, lane: int, step: int) -> Iterator[np.ndarray]:
        """Yields the lane's rows from `step` on, for ever, one shuffled window at a time."""

    @abstractmethod
    def stand_in(self, row: int, attempt: int) -> int:
        """Returns the row that takes an undecodable sample's place."""

    def quota(self, lane: int) -> int:
        """Returns how many positions of each batch the lane fills."""
        return int(self.lane_starts[lane + 1] - self.lane_starts[lane])

    def lanes_over(self, positions: range) -> range:
        first, last = self.lane_starts.searchsorted([positions.start, positions.stop - 1], side="right") - 1
        return range(first, last + 1)

    def batches(self, step: int, steps: int = 1) -> np.ndarray:
        """Returns the rows of consecutive steps, [steps, batch_size]."""
        columns = []
        for lane in range(self.lanes):
            wanted = self.quota(lane) * steps
            windows = self.windows(lane, step)
            taken = []
            while wanted > 0:
                taken.append(next(windows)[:wanted])
                wanted -= len(taken[-1])
            columns.append(np.concatenate(taken).reshape(steps, -1))  # [steps, quota]
        return np.concatenate(columns, axis=1)


class _Stream(NamedTuple):
    """One epoch's shuffled shards, laid end to end."""

    shard_ends: np.ndarray
    to_ordinal: np.ndarray  # for each shard, what to add to a place in the stream to get an ordinal
    run_starts: np.ndarray  # for each lane


class Order(Lanes):
    def __init__(
        self,
        dataset: Dataset | Mixture,
        kept: np.ndarray | None,
        batch_size: int,
        seed: int,
        lanes: int,
        window_mb: float,
    ) -> None:
        self.kept = kept
        self.batch_size = batch_size
        self.seed = seed
        # Ordinals number the kept rows.
        self.shard_starts = dataset.starts if kept is None else kept.searchsorted(dataset.starts.astype(kept.dtype))
        self.size = int(self.shard_starts[-1])
        self.steps_per_epoch = self.size // batch_size
        if not self.steps_per_epoch:
            raise UserError(
                f"train.batch_size={batch_size} is more than the {self.size} samples to train on. Lower it."
            )
        self.lanes = min(lanes, batch_size)
        self.lane_starts = np.arange(self.lanes + 1) * batch_size // self.lanes
        self.sample_bytes = dataset.image_bytes // len(dataset) + TAR_BYTES_PER_SAMPLE
        self.window = max(1, int(window_mb * 2**20) // self.sample_bytes) if dataset.shards else LOOSE_WINDOW
        self._streams: dict[int, _Stream] = {}

    def _new_stream(self, epoch: int) -> _Stream:
        shards = permutation(key(self.seed, "shards", epoch), len(self.shard_starts) - 1)
        shard_ends = np.cumsum(np.diff(self.shard_starts)[shards])
        to_ordinal = self.shard_starts[shards + 1] - shard_ends
        # Runs are dealt at random, so that neighbours in a batch, which get mixed, are not neighbours on disk.
        dealt = permutation(key(self.seed, "runs", epoch), self.lanes)
        lengths = np.diff(self.lane_starts)[dealt] * self.steps_per_epoch
        turn = key(self.seed, "turn", epoch) % self.size
        run_starts = np.empty(self.lanes, np.int64)
        run_starts[dealt] = np.cumsum(lengths) - lengths + turn
        return _Stream(shard_ends, to_ordinal, run_starts)

    def _stream(self, epoch: int) -> _Stream:
        stream = self._streams.get(epoch)
        if stream is None:
            stream = self._new_stream(epoch)
            # Lanes cross into an epoch at different times, so the epochs on either side are kept.
            neighbours = {other: each for other, each in self._streams.items() if abs(other - epoch) == 1}
            self._streams = neighbours | {epoch: stream}
        return stream

    def _rows(self, ordinals: np.ndarray) -> np.ndarray:
        return ordinals if self.kept is None else self.kept[ordinals].astype(np.int64)

    def windows(self, lane: int, step: int) -> Iterator[np.ndarray]:
        first_epoch, steps_done = divmod(step, self.steps_per_epoch)
        length = self.quota(lane) * self.steps_per_epoch  # of the lane's run
        at = self.quota(lane) * steps_done
        # Lanes cut their windows at different places, so that they do not all read at the same step.
        phase = key(self.seed, "phase", lane) % self.window if length > self.window else 0
        for epoch in count(first_epoch):
            stream = self._stream(epoch)
            shuffle = key(self.seed, "window", epoch)
            while at < length:
                window_start = at - (at + phase) % self.window
                start = max(window_start, 0)
                stop = min(window_start + self.window, length)
                places = (stream.run_starts[lane] + np.arange(start, stop)) % self.size
                shards = stream.shard_ends.searchsorted(places, side="right")
                rows = self._rows(places + stream.to_ordinal[shards])
                shuffled = rows[np.argsort(hashes(shuffle, rows))]
                yield shuffled[at - start :]
                at = stop
            at = 0

    def stand_in(self, row: int, attempt: int) -> int:
        """Returns the next kept row, which is nearly always in the same shard."""
        ordinal = row if self.kept is None else int(self.kept.searchsorted(self.kept.dtype.type(row)))
        return int(self._rows(np.array((ordinal + attempt) % self.size)))


def split_evenly(positions: range, parts: int, unit: int = 1) -> list[range]:
    """Returns contiguous parts, cut at multiples of `unit`, that differ by a unit at most. The larger come first."""
    units = math.ceil(len(positions) / unit)
    size, larger = divmod(units, parts)
    cuts = [(part * size + min(part, larger)) * unit for part in range(parts + 1)]
    return [positions[start:stop] for start, stop in zip(cuts, cuts[1:])]
