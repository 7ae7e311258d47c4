"""Which sample sits at position i of step s. It follows from the seed and the data, never from the layout.

Each epoch the shards are shuffled and laid end to end, and that stream is turned by a random amount. Every lane owns
some positions of each batch and a contiguous run of the stream, which it cuts into windows and shuffles within them.
What is left after the last run, less than one batch, sits the epoch out.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.randomness import hashes, key, permutation
from swinvit.data.sampling.mixture import Mixture
from swinvit.errors import UserError

VERSION = 1  # checkpoints record it; raise it with any change to what this file or randomness.py returns
TAR_BYTES_PER_SAMPLE = 2048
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
        """The lane's rows from `step` on, for ever, one shuffled window at a time."""

    @abstractmethod
    def stand_in(self, row: int, attempt: int) -> int:
        """What takes an undecodable sample's place."""

    def quota(self, lane: int) -> int:
        return int(self.lane_starts[lane + 1] - self.lane_starts[lane])

    def lanes_over(self, positions: range) -> range:
        first, last = self.lane_starts.searchsorted([positions.start, positions.stop - 1], side="right") - 1
        return range(first, last + 1)

    def batches(self, step: int, steps: int = 1) -> np.ndarray:
        """The rows of consecutive steps, [steps, batch_size]."""
        columns = []
        for lane in range(self.lanes):
            wanted, windows, taken = self.quota(lane) * steps, self.windows(lane, step), []
            while wanted > 0:
                taken.append(next(windows)[:wanted])
                wanted -= len(taken[-1])
            columns.append(np.concatenate(taken).reshape(steps, -1))
        return np.concatenate(columns, axis=1)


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
        self.kept, self.batch_size, self.seed = kept, batch_size, seed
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
        self._layouts: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def _layout(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each shuffled shard's end in the stream and its offset to ordinals, and each lane's start."""
        if (layout := self._layouts.get(epoch)) is None:
            shards = permutation(key(self.seed, "shards", epoch), len(self.shard_starts) - 1)
            ends = np.cumsum(np.diff(self.shard_starts)[shards])
            # Runs are dealt at random, so that neighbours in a batch, which get mixed, are not neighbours on disk.
            dealt = permutation(key(self.seed, "runs", epoch), self.lanes)
            lengths = np.diff(self.lane_starts)[dealt] * self.steps_per_epoch
            runs = np.empty(self.lanes, np.int64)
            runs[dealt] = np.cumsum(lengths) - lengths + key(self.seed, "turn", epoch) % self.size
            layout = ends, self.shard_starts[shards + 1] - ends, runs
            self._layouts = {e: kept for e, kept in self._layouts.items() if abs(e - epoch) == 1} | {epoch: layout}
        return layout

    def _rows(self, ordinals: np.ndarray) -> np.ndarray:
        return ordinals if self.kept is None else self.kept[ordinals].astype(np.int64)

    def windows(self, lane: int, step: int) -> Iterator[np.ndarray]:
        first_epoch, steps_done = divmod(step, self.steps_per_epoch)
        length, at = self.quota(lane) * self.steps_per_epoch, self.quota(lane) * steps_done
        # Lanes cut their windows at different places, so that they do not all read at the same step.
        phase = key(self.seed, "phase", lane) % self.window if length > self.window else 0
        for epoch in count(first_epoch):
            ends, to_ordinal, runs = self._layout(epoch)
            shuffle = key(self.seed, "window", epoch)
            while at < length:
                start = at - (at + phase) % self.window
                start, stop = max(start, 0), min(start + self.window, length)
                places = (runs[lane] + np.arange(start, stop)) % self.size
                rows = self._rows(places + to_ordinal[ends.searchsorted(places, side="right")])
                yield rows[np.argsort(hashes(shuffle, rows))][at - start :]
                at = stop
            at = 0

    def stand_in(self, row: int, attempt: int) -> int:
        """The next kept row, which is nearly always in the same shard."""
        ordinal = row if self.kept is None else int(self.kept.searchsorted(self.kept.dtype.type(row)))
        return int(self._rows(np.array((ordinal + attempt) % self.size)))


def split_evenly(positions: range, parts: int, unit: int = 1) -> list[range]:
    """Contiguous parts, cut at multiples of `unit`, whose sizes differ by a unit at most. The larger come first."""
    size, larger = divmod(-(-len(positions) // unit), parts)
    cuts = [(part * size + min(part, larger)) * unit for part in range(parts + 1)]
    return [positions[start:stop] for start, stop in zip(cuts, cuts[1:])]
