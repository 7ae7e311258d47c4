"""How ranks agree on the step at which to save or stop, when each hears of it at a different moment."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from swinvit.processes import StopSignals, leave_by
from swinvit.recipe.schema import Run
from swinvit.train.ranks import TIMEOUT, Ranks

OUTAGE = "a storage outage"


class Votes:
    """A vote is cast during a step and counted after it, so no device waits for it."""

    def __init__(self, run: Run, ranks: Ranks, signals: StopSignals) -> None:
        self.ranks, self.signals, self.seconds = ranks, signals, 60 * run.checkpoint_minutes
        deadlines = [run.deadline and run.deadline.timestamp(), os.environ.get("SWINVIT_DEADLINE")]
        self.deadline = min((float(deadline) for deadline in deadlines if deadline), default=float("inf"))
        self.pending: Any = None
        if not signals.received:
            leave_by(self.deadline)
        self.saved()

    def saved(self) -> None:
        self.saved_at = time.monotonic()

    def _is_time_to_save(self) -> bool:
        if due := self.ranks.leads and 0 < self.seconds < time.monotonic() - self.saved_at:
            self.saved()
        return due

    def cast(self, starved: bool) -> None:
        """`starved` says that this rank has no data for the next step."""
        is_late = time.time() > self.deadline
        self.ballot = torch.tensor([starved, bool(self.signals.received), is_late, self._is_time_to_save()]).int()
        if self.ranks.world > 1:
            self.pending = dist.all_reduce(self.ballot, group=self.ranks.host_group, async_op=True)

    def wait(self, timeout: timedelta = TIMEOUT) -> None:
        if self.pending:
            self.pending.wait(timeout)
        self.pending = None

    def count(self) -> tuple[str | None, bool]:
        """Why to stop now, if at all, and whether to save."""
        self.wait()
        starved, signalled, late, save = map(bool, self.ballot.tolist())
        if signalled:
            return self.signals.received or "a signal", save
        if late:
            return "the deadline", save
        return OUTAGE if starved else None, save
