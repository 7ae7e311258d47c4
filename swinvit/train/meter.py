"""Speed, waiting, memory and compute between log lines, over all ranks."""

import time

import psutil
import torch

from swinvit.models.cost import TRAINING_FLOP_PER_MAC
from swinvit.objectives.contract import Objective
from swinvit.parallel.cards import peak_tflops
from swinvit.parallel.hardware import device_name
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.timeline import Timeline


class Compute:
    """Training FLOP as a function of the step. Recomputed activations do not count."""

    def __init__(self, timeline: Timeline, objective: Objective) -> None:
        for_each_mac = TRAINING_FLOP_PER_MAC * timeline.recipe.train.batch_size
        self.phases = timeline.phases()
        self.flop_a_step = [for_each_mac * objective.macs(phase.image_size, phase.patch_drop) for phase in self.phases]

    def of(self, steps: range) -> int:
        total = 0
        for phase, flop in zip(self.phases, self.flop_a_step):
            shared = range(max(phase.steps.start, steps.start), min(phase.steps.stop, steps.stop))
            total += flop * len(shared)
        return total


def flop_before_training(objective: Objective, samples: int) -> int:
    return TRAINING_FLOP_PER_MAC * samples * objective.macs_before_training()


def _memory_in_use(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


class Meter:
    def __init__(self, timeline: Timeline, compute: Compute, ranks: Ranks, first_step: int) -> None:
        self.timeline = timeline
        self.compute = compute
        self.ranks = ranks
        self.peak_tflops = timeline.recipe.run.peak_tflops or peak_tflops(device_name(ranks.device))
        self._restart(first_step)

    def _restart(self, step: int) -> None:
        self.first_step = step
        self.began = time.perf_counter()
        self.waited = 0.0

    def add_wait(self, seconds: float) -> None:
        self.waited += seconds

    def read(self, done: int) -> dict[str, float]:
        """The figures since the last reading."""
        steps, seconds = range(self.first_step, done), time.perf_counter() - self.began
        own = self.waited / seconds, _memory_in_use(self.ranks.device)
        waits, memories = zip(*self.ranks.gather(own))
        flop_a_second = self.compute.of(steps) / seconds
        left = self.compute.of(range(done, self.timeline.total))
        values = {
            "epoch": done / self.timeline.steps_per_epoch,
            "images_per_s": len(steps) * self.timeline.recipe.train.batch_size / seconds,
            "data_wait": max(waits),
            "memory_gb": max(memories) / 1e9,
            "eta_s": left / flop_a_second if flop_a_second else 0.0,
        }
        if self.peak_tflops:
            values["mfu"] = flop_a_second / (self.peak_tflops * 1e12 * self.ranks.world)
        self._restart(done)
        return values
