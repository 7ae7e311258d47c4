"""How ranks agree on the step at which to save or stop, when each hears of it at a different moment."""

import math
import os
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from swinvit.parallel.ranks import TIMEOUT, Ranks
from swinvit.processes import StopSignals, leave_by
from swinvit.recipe.schema import Run

OUTAGE = "a storage outage"


@dataclass(frozen=True)
class Decision:
    stop: str | None  # the reason, if any
    save: bool


def _deadline_of(run: Run) -> float:
    """The earlier of the recipe's and the job's."""
    own = run.deadline.timestamp() if run.deadline else math.inf
    return min(own, float(os.environ.get("SWINVIT_DEADLINE") or math.inf))


class StopAgreement:
    """Each rank votes during a step and counts after it, so that no device waits for the votes."""

    def __init__(self, run: Run, ranks: Ranks, signals: StopSignals) -> None:
        self.ranks = ranks
        self.signals = signals
        self.seconds_between_saves = 60 * run.checkpoint_minutes
        self.deadline = _deadline_of(run)
        self.pending: dist.Work | None = None
        self.saved_at = time.monotonic()
        if not signals.received:
            leave_by(self.deadline)

    def note_save(self) -> None:
        self.saved_at = time.monotonic()

    def _is_time_to_save(self) -> bool:
        is_due = self.ranks.leads and 0 < self.seconds_between_saves < time.monotonic() - self.saved_at
        if is_due:
            self.note_save()
        return is_due

    def vote(self, starved: bool) -> None:
        """`starved` says that this rank has no data for the next step."""
        is_late = time.time() > self.deadline
        self.ballot = torch.tensor([starved, bool(self.signals.received), is_late, self._is_time_to_save()]).int()
        if self.ranks.world > 1:
            self.pending = dist.all_reduce(self.ballot, group=self.ranks.host_group, async_op=True)

    def wait(self, timeout: timedelta = TIMEOUT) -> None:
        if self.pending:
            self.pending.wait(timeout)
        self.pending = None

    def decide(self) -> Decision:
        self.wait()
        starved, signalled, late, save = map(bool, self.ballot.tolist())
        if signalled:
            return Decision(self.signals.received or "a signal", save)
        if late:
            return Decision("the deadline", save)
        return Decision(OUTAGE if starved else None, save)

    def close(self) -> None:
        leave_by(math.inf)  # this run's deadline is not that of the next in this process
