"""How ranks agree on the step at which to save or stop, when each hears of it at a different moment."""

import os
import time
from typing import Any

import torch
import torch.distributed as dist

from swinvit.processes import StopSignals
from swinvit.recipe.schema import Run
from swinvit.train.ranks import Ranks


class Votes:
    """A vote is cast after one step and counted after the next, so no rank waits for it."""

    def __init__(self, run: Run, ranks: Ranks, signals: StopSignals) -> None:
        self.ranks, self.signals, self.seconds = ranks, signals, 60 * run.checkpoint_minutes
        deadlines = [run.deadline and run.deadline.timestamp(), os.environ.get("SWINVIT_DEADLINE")]
        self.deadline = min((float(deadline) for deadline in deadlines if deadline), default=float("inf"))
        self.pending: tuple[Any, torch.Tensor] | None = None
        self.saved()

    def saved(self) -> None:
        self.saved_at = time.monotonic()

    def _is_time_to_save(self) -> bool:
        if due := self.ranks.leads and 0 < self.seconds < time.monotonic() - self.saved_at:
            self.saved()
        return due

    def count(self) -> tuple[str | None, bool]:
        """Why to stop now, if at all, and whether to save."""
        ballot = torch.tensor([bool(self.signals.received), time.time() > self.deadline, self._is_time_to_save()]).int()
        if self.ranks.world > 1:
            earlier, self.pending = (
                self.pending,
                (dist.all_reduce(ballot, group=self.ranks.host_group, async_op=True), ballot),
            )
            if earlier is None:
                return None, False
            earlier[0].wait()
            ballot = earlier[1]
        signalled, late, save = ballot.tolist()
        return (self.signals.received or "a signal") if signalled else "the deadline" if late else None, bool(save)
