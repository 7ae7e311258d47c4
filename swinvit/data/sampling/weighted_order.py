"""The order of a mixture whose sources have given shares of each batch.

A source gets the whole part of its share as lanes of its own, which follow its own order and its own epochs. The
fractions add up to a few more positions, and the sources take turns at those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.randomness import key
from swinvit.data.sampling.order import Lanes, Order
from swinvit.errors import UserError

GOLDEN_RATIO = 0.6180339887498949  # its multiples spread more evenly over [0, 1) than random numbers do
TURNS_AT_ONCE = 8
ROUNDING_SLACK = 1e-9  # a share that should be whole may come out just below


@dataclass(frozen=True)
class Weighted:
    dataset: Dataset
    kept: np.ndarray | None
    first_row: int  # in the mixture
    weight: float

    @property
    def size(self) -> int:
        return len(self.dataset if self.kept is None else self.kept)


@dataclass(frozen=True)
class _Lane:
    source: int | None  # None for a position at which the sources take turns
    number: int  # among those of its source
    quota: int
    place: float  # from 0 to 1, so that each rank gets lanes of all sources


class WeightedOrder(Lanes):
    def __init__(self, sources: Sequence[Weighted], batch_size: int, seed: int, lanes: int, window_mb: float) -> None:
        self.sources = sources
        self.batch_size = batch_size
        weights = np.array([source.weight for source in sources])
        exact = weights / weights.sum() * batch_size
        whole = np.floor(exact + ROUNDING_SLACK).astype(int)
        self.fraction_ends = np.cumsum((exact - whole).clip(0))

        def order_of(number: int, quota: int, purpose: str) -> Order:
            source = sources[number]
            if quota > source.size:
                raise UserError(
                    f"data.weights gives {source.dataset.name} {quota} images of each batch, and it has only "
                    f"{source.size}. Lower its weight or train.batch_size."
                )
            own_lanes = max(1, lanes * quota // batch_size)
            return Order(source.dataset, source.kept, quota, key(seed, purpose, number), own_lanes, window_mb)

        self.orders = {number: order_of(number, int(quota), "source") for number, quota in enumerate(whole) if quota}
        turns = range(batch_size - whole.sum())
        self.turn_orders = []
        self.layout = []
        for turn in turns:
            self.turn_orders.append([order_of(number, 1, f"turn {turn}") for number in range(len(sources))])
            self.layout.append(_Lane(source=None, number=turn, quota=1, place=1.0))
        for number, order in self.orders.items():
            places = (np.arange(order.lanes) + 0.5) / order.lanes
            self.layout += [_Lane(number, lane, order.quota(lane), places[lane]) for lane in range(order.lanes)]
        self.layout.sort(key=lambda lane: lane.place)

        self.lanes = len(self.layout)
        self.lane_starts = np.cumsum([0, *(lane.quota for lane in self.layout)])
        self.size = sum(source.size for source in sources)
        self.steps_per_epoch = max(1, self.size // batch_size)
        self.samplers = [order_of(number, 1, "source") for number in range(len(sources))]
        self.window = min(order.window for order in self.samplers)
        self.sample_bytes = int(np.average([order.sample_bytes for order in self.samplers], weights=weights))

    def _whose_turn(self, turn: int, steps: np.ndarray) -> np.ndarray:
        sources = self.fraction_ends.searchsorted(steps * GOLDEN_RATIO % 1 + turn, side="right")
        return sources.clip(max=len(self.sources) - 1)

    def _windows_in_turns(self, turn: int, step: int) -> Iterator[np.ndarray]:
        taken = np.bincount(self._whose_turn(turn, np.arange(step)), minlength=len(self.sources))
        orders = self.turn_orders[turn]
        streams = [chain.from_iterable(order.windows(0, int(done))) for order, done in zip(orders, taken)]
        for first in count(step, TURNS_AT_ONCE):
            whose = self._whose_turn(turn, np.arange(first, first + TURNS_AT_ONCE))
            yield np.array([next(streams[source]) + self.sources[source].first_row for source in whose])

    def windows(self, lane: int, step: int) -> Iterator[np.ndarray]:
        own = self.layout[lane]
        if own.source is None:
            return self._windows_in_turns(own.number, step)
        first_row = self.sources[own.source].first_row
        return (rows + first_row for rows in self.orders[own.source].windows(own.number, step))

    def stand_in(self, row: int, attempt: int) -> int:
        number = max(number for number, source in enumerate(self.sources) if source.first_row <= row)
        first_row = self.sources[number].first_row
        return first_row + self.samplers[number].stand_in(row - first_row, attempt)
