"""The model's inputs, made ready one step ahead.

ZeRO waits for the device at the end of each step. Whatever the host did after that would leave the device idle, so
the next batch is taken from the workers, and its first micro-batch augmented, while the device is busy with this one.
"""

import time
from collections.abc import Iterator
from typing import Any

from swinvit.console import warn
from swinvit.data.batches import make_batch
from swinvit.data.loader import Decoded
from swinvit.data.order import split_evenly
from swinvit.errors import Outage
from swinvit.train.layout import unit_of
from swinvit.train.session import Session
from swinvit.train.watchdog import COMPUTING, READING

MicroBatch = tuple[tuple[Any, ...], bool]


def micro_batches(run: Session, decoded: Decoded, step: int) -> Iterator[MicroBatch]:
    """The model's inputs, and whether they count: a rank that has run out of images repeats some, with no weight."""
    unit = unit_of(run.recipe)
    for positions in split_evenly(run.share, run.engine.layout.micro_steps, unit):
        batch = make_batch(run.corpus, decoded, step, run.share, positions or run.share[:unit], run.apply_augmentation)
        yield run.engine.objective.inputs(run.corpus, batch), bool(positions)


def _then(first: list[MicroBatch], rest: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
    yield first.pop()  # out of the list, so that it is freed once it has been used
    yield from rest


class Feed:
    def __init__(self, run: Session, loader: Iterator[Decoded], steps: range) -> None:
        self.run, self.loader, self.steps = run, loader, steps
        self._read(steps.start)

    def _read(self, step: int) -> None:
        self.run.beat(READING, step)
        began = time.perf_counter()
        decoded = next(self.loader)
        self.run.meter.add_wait(time.perf_counter() - began)
        batches = micro_batches(self.run, decoded, step)
        self.step, self.bad, self.batches = step, decoded.bad, _then([next(batches)], batches)

    def take(self) -> Iterator[MicroBatch]:
        """The micro-batches of the step that was read last."""
        self.run.meter.add_bad(self.bad)
        return self.batches

    def read_ahead(self) -> None:
        """Called during a step. It also casts this rank's vote, since a rank with no more data must stop them all."""
        current, starved = self.step, False
        try:
            if current + 1 in self.steps:
                self._read(current + 1)
        except Outage as outage:
            warn(str(outage), every_rank=True)
            starved = True
        self.run.beat(COMPUTING, current)
        self.run.votes.cast(starved)
