"""Dealing one rank's samples evenly among its decoding workers, however few lanes or images a step it has.

The rank's positions in the batch are cut into equal stretches, one for each worker, and a cut may fall inside a lane.
Workers that share a lane each take their part of every window of it, as samples that lie together on disk. So nothing
is read twice, and the order is the same for any number of workers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swinvit.data.randomness import key
from swinvit.data.sampling.order import Lanes


class Part(NamedTuple):
    """A worker's samples from one window of a lane, in the order in which they are needed."""

    rows: np.ndarray
    steps: np.ndarray
    positions: np.ndarray  # in the global batch
    whole_steps: int  # the lane's later windows have no sample for a step before this one


class _Stretch(NamedTuple):
    """A worker's share of the rank's part of a lane. It counts in positions times workers, to stay in whole numbers."""

    start: int
    stop: int
    out_of: int  # the length of the rank's part


@dataclass(frozen=True)
class Hand:
    """What one of a rank's workers is dealt."""

    order: Lanes
    positions: range  # the rank's
    worker: int = 0
    workers: int = 1

    def lanes(self) -> range:
        count = len(self.positions)
        first = self.worker * count // self.workers
        last = ((self.worker + 1) * count - 1) // self.workers
        return self.order.lanes_over(self.positions[first : last + 1])

    def _stretch(self, lane: int) -> _Stretch:
        first = max(int(self.order.lane_starts[lane]), self.positions.start)
        stop = min(int(self.order.lane_starts[lane + 1]), self.positions.stop)
        length = (stop - first) * self.workers
        start = self.worker * len(self.positions) - (first - self.positions.start) * self.workers
        return _Stretch(max(0, start), min(length, start + len(self.positions)), out_of=length)

    def parts(self, lane: int, step: int) -> Iterator[Part]:
        """Yields one part for each of the lane's windows from `step` on, for ever."""
        quota = self.order.quota(lane)
        stretch = self._stretch(lane)
        taken = step * quota
        for rows in self.order.windows(lane, step):
            steps, columns = np.divmod(taken + np.arange(len(rows)), quota)
            positions = self.order.lane_starts[lane] + columns
            taken += len(rows)
            of_rank = np.flatnonzero((positions >= self.positions.start) & (positions < self.positions.stop))
            in_disk_order = of_rank[np.argsort(rows[of_rank])]
            # The cuts are rounded at random, and alike in every worker, so that none always gets the odd sample.
            rounding = key(lane, "dealing", taken) % stretch.out_of
            first = (stretch.start * len(of_rank) + rounding) // stretch.out_of
            last = (stretch.stop * len(of_rank) + rounding) // stretch.out_of
            own = np.sort(in_disk_order[first:last])
            yield Part(rows[own], steps[own], positions[own], whole_steps=taken // quota)
