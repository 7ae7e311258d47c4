"""Reading a worker's samples ahead of need, window by window along its lanes.

Steps here count the batches of the sample order. `sampling/repeats.py` says which training steps use each.
"""

import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from swinvit.data.dataset import Encoded
from swinvit.data.loading.dealing import Hand, Part
from swinvit.data.sampling.mixture import Mixture

READ_THREADS = 8
DOWNLOAD_THREADS = 2
MIN_STEPS_AHEAD = 2


class Sample(NamedTuple):
    step: int
    position: int  # in the global batch
    row: int
    image: Encoded


class _Lane:
    """Holds what is left of one window and, once three quarters of that are used, the next."""

    def __init__(self, mixture: Mixture, hand: Hand, lane: int, step: int, pool: ThreadPoolExecutor) -> None:
        self.mixture = mixture
        self.pool = pool
        self.parts = hand.parts(lane, step)
        self.steps_ahead = max(MIN_STEPS_AHEAD, math.ceil(hand.order.window / 4 / hand.order.quota(lane)))
        self.ready: deque[Sample] = deque()
        self.coming: deque[tuple[Part, Future[list[Encoded]]]] = deque()
        self.requested_until = step
        self.ready_until = step

    def request(self, until: int) -> None:
        while self.requested_until < until:
            part = next(self.parts)
            self.coming.append((part, self.pool.submit(self.mixture.read, part.rows)))
            self.requested_until = part.whole_steps

    def take(self, steps: range) -> list[Sample]:
        self.request(steps.start + max(self.steps_ahead, 2 * len(steps)))
        while self.ready_until < steps.stop:
            part, images = self.coming.popleft()
            places = part.steps.tolist(), part.positions.tolist(), part.rows.tolist()
            self.ready.extend(map(Sample, *places, images.result()))
            self.ready_until = part.whole_steps
        taken = []
        while self.ready and self.ready[0].step < steps.stop:
            taken.append(self.ready.popleft())
        return taken


def _download_lead(mixture: Mixture, hand: Hand) -> int | None:
    """Returns how many steps ahead to fetch shards into the cache, if they go through it: about half a shard."""
    if not mixture.uses_cache:
        return None
    rows_a_shard = hand.order.size // len(mixture.shards)
    steps_a_shard = rows_a_shard // hand.order.quota(hand.lanes().start)
    return max(1, steps_a_shard // 2)


def read_rounds(mixture: Mixture, hand: Hand, rounds: Iterable[range]) -> Generator[list[Sample], None, None]:
    """Yields the worker's samples for each of those runs of steps, which must follow one another."""
    pool = ThreadPoolExecutor(READ_THREADS)
    downloads = ThreadPoolExecutor(DOWNLOAD_THREADS)
    lead = _download_lead(mixture, hand)
    next_download = 0
    lanes: list[_Lane] = []
    try:
        for steps in rounds:
            if not lanes:
                lanes = [_Lane(mixture, hand, lane, steps.start, pool) for lane in hand.lanes()]
            for lane in lanes:  # all of them before any is waited for
                lane.request(steps.stop)
            yield [sample for lane in lanes for sample in lane.take(steps)]
            if lead and steps.stop >= next_download:
                next_download = steps.stop + lead // 4
                for number in hand.lanes():
                    window = next(hand.order.windows(number, steps.stop + lead))
                    downloads.submit(mixture.prefetch, int(window[0]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        downloads.shutdown(wait=False, cancel_futures=True)
