"""The trace that run.profile_at asks for."""

from pathlib import Path

import torch

PROFILED_STEPS = 3


class Profiler:
    """`first` counts from 1, as the log does."""

    def __init__(self, first: int | None, run: Path) -> None:
        self.first = first
        self.path = run / "profile" / f"step-{first}.json"
        self.running: torch.profiler.profile | None = None

    def before_step(self, step: int) -> None:
        if self.first is None:
            return
        if step + 1 == self.first:
            self.running = torch.profiler.profile(record_shapes=True)
            self.running.start()
        elif step + 1 == self.first + PROFILED_STEPS:
            self.stop()

    def stop(self) -> None:
        if self.running:
            self.running.stop()
            self.path.parent.mkdir(exist_ok=True)
            self.running.export_chrome_trace(str(self.path))
            self.running = None
