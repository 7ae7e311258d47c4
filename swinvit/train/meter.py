"""Speed, waiting, memory and compute between log lines, over all ranks."""

import time

import psutil
import torch

from swinvit.data.corpus import Corpus
from swinvit.models.cost import TRAINING_FLOP_PER_MAC, macs
from swinvit.train.hardware import device_name, peak_tflops
from swinvit.train.objectives import Objective
from swinvit.train.ranks import Ranks


class Compute:
    """Training FLOP as a function of the step. Recomputed activations do not count."""

    def __init__(self, corpus: Corpus, objective: Objective) -> None:
        config, batch, self.stages = objective.model.config, corpus.recipe.train.batch_size, []
        start = 0
        for end, size, dropped in corpus.schedule.stages():
            each = TRAINING_FLOP_PER_MAC * batch * (macs(config, size, dropped) + objective.macs(size))
            self.stages.append((start, end, each))
            start = end

    def between(self, first: int, stop: int) -> int:
        return sum(each * max(0, min(end, stop) - max(start, first)) for start, end, each in self.stages)


class Meter:
    def __init__(self, corpus: Corpus, compute: Compute, ranks: Ranks, start: int) -> None:
        self.corpus, self.compute, self.ranks = corpus, compute, ranks
        self.peak = corpus.recipe.run.peak_tflops or peak_tflops(device_name(ranks.device))
        self.bad: list[tuple[int, str]] = []
        self._restart(start)

    def _restart(self, step: int) -> None:
        self.first, self.began, self.waited = step, time.perf_counter(), 0.0

    def add_wait(self, seconds: float) -> None:
        self.waited += seconds

    def add_bad(self, bad: list[tuple[int, str]]) -> None:
        self.bad += bad

    def take_bad(self) -> list[tuple[int, str]]:
        everyone, self.bad = self.ranks.gather(self.bad), []
        return [fault for faults in everyone for fault in faults]

    def read(self, done: int, loss: float) -> dict[str, float]:
        device, seconds = self.ranks.device, time.perf_counter() - self.began
        memory = (
            torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
        )
        losses, waits, memories = zip(*self.ranks.gather((loss, self.waited / seconds, memory)))
        rate = self.compute.between(self.first, done) / seconds
        values = {
            "loss": sum(losses),
            "epoch": done / self.corpus.order.steps_per_epoch,
            "images_per_s": (done - self.first) * self.corpus.order.batch_size / seconds,
            "data_wait": max(waits),
            "memory_gb": max(memories) / 1e9,
            "eta_s": self.compute.between(done, self.corpus.schedule.total) / rate,
        }
        self._restart(done)
        return values | ({"mfu": rate / (self.peak * 1e12 * self.ranks.world)} if self.peak else {})
