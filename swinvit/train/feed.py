"""The model's inputs, made ready one step ahead.

ZeRO waits for the device at the end of each step. Whatever the host did after that would leave the device idle, so
the next batch is taken from the workers, and its first micro-batch augmented, while the device is busy with this one.
"""

import time
from collections.abc import Iterator

from swinvit.console import warn
from swinvit.data.loading.batches import Batch, BatchMaker
from swinvit.data.loading.loader import Decoded
from swinvit.data.sampling.order import split_evenly
from swinvit.errors import Outage
from swinvit.parallel.layout import unit_of
from swinvit.runs.watchdog import COMPUTING, READING, STARTING
from swinvit.train.run import Run


def _then(first: list[Batch], rest: Iterator[Batch]) -> Iterator[Batch]:
    yield first.pop()  # out of the list, so that it is freed once it has been used
    yield from rest


class Feed:
    def __init__(self, run: Run, loader: Iterator[Decoded], steps: range) -> None:
        self.run = run
        self.loader = loader
        self.steps = steps
        self.maker = BatchMaker(run.corpus, run.setup.apply_augmentation)
        new_sizes = {steps.start, *(phase.steps.start for phase in run.corpus.timeline.phases())}
        self.compiling_steps = new_sizes if run.engine.layout.compiled else set()
        self._read(steps.start)

    def _beat(self, doing: str, step: int) -> None:
        watchdog = self.run.place.watchdog
        watchdog.step = step
        watchdog.beat(STARTING if doing == COMPUTING and step in self.compiling_steps else doing)

    def _micro_batches(self, decoded: Decoded, step: int) -> Iterator[Batch]:
        """A rank that has run out of images repeats some, which do not count."""
        share, unit = self.run.share, unit_of(self.run.corpus.recipe)
        for positions in split_evenly(share, self.run.engine.layout.micro_steps, unit):
            yield self.maker.make(decoded, step, share, positions or share[:unit], counts=bool(positions))

    def _read(self, step: int) -> None:
        self._beat(READING, step)
        began = time.perf_counter()
        decoded = next(self.loader)
        self.run.monitor.meter.add_wait(time.perf_counter() - began)
        batches = self._micro_batches(decoded, step)
        self.step = step
        self.bad = decoded.bad
        self.batches = _then(first := [next(batches)], batches)
        if step == 0:
            self.run.monitor.keep_samples(first[0].images)

    def take(self) -> Iterator[Batch]:
        """The micro-batches of the step that was read last."""
        self._beat(COMPUTING, self.step)
        self.run.monitor.note_bad(self.bad)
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
        self._beat(COMPUTING, current)
        self.run.stopping.vote(starved)
