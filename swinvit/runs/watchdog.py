"""Ending a job whose ranks have stopped making progress, and saying which rank is to blame.

No rank writes anything while all is well. In trouble each one that still can leaves a report in a shared folder, so
those that leave none are dead or frozen.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from swinvit.console import say
from swinvit.errors import OUTAGE_STATUS, USER_ERROR_STATUS, Outage, RunFailure, UserError, exit_status
from swinvit.files import read_json, write_json
from swinvit.runs.folder import RunFolder
from swinvit.user_code import line_in_user_code

STARTING = "starting"
READING = "waiting for data"
COMPUTING = "computing"
IDLE_SECONDS = 2.0  # after which a rank looks whether another has reported
GRACE_SECONDS = 6.0  # for the other ranks to report
STARTING_SECONDS = 1800  # setting up and compiling take longer than any step
WATCH_SECONDS = 0.5
POLL_SECONDS = 0.2
RANKS_NAMED = 8
_KINDS = {USER_ERROR_STATUS: UserError, OUTAGE_STATUS: Outage}
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    doing: str
    step: int
    error: str | None = None
    status: int | None = None  # the exit status that the error calls for


@dataclass(frozen=True)
class Verdict:
    error: Exception
    writer: int  # the one rank that notes it in the run's events


def _cause_of(error: Exception) -> str:
    if isinstance(error, UserError | RunFailure):
        return str(error)
    line = line_in_user_code(error)
    return f"{type(error).__name__}: {error}" + (f" (at {line})" if line else "")


class Watchdog:
    def __init__(self, run: RunFolder, reports: Path, rank: int, hosts: list[str], seconds: float) -> None:
        self.run = run
        self.reports = reports
        self.rank = rank
        self.hosts = hosts
        self.seconds = seconds
        self.step = 0
        self.stopped = threading.Event()
        self.reporting = threading.Lock()
        self.beat(STARTING)
        threading.Thread(target=self._watch, daemon=True).start()

    def beat(self, doing: str) -> None:
        self.doing = doing
        self.since = time.monotonic()

    def _is_in_trouble(self) -> bool:
        idle = time.monotonic() - self.since
        limit = max(self.seconds, STARTING_SECONDS) if self.doing == STARTING else self.seconds
        return idle > limit or (idle > IDLE_SECONDS and len(self.hosts) > 1 and self.reports.exists())

    def _watch(self) -> None:
        while not self.stopped.wait(WATCH_SECONDS):
            if self._is_in_trouble():
                with self.reporting:
                    if self.stopped.is_set():  # the main thread has reported meanwhile
                        return
                    error = self._inquire(None)
                    say(f"Error: {error}", every_rank=True)
                    os._exit(exit_status(error))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Reports an error to the other ranks. One that is only the echo of another rank's is replaced by that."""
        try:
            yield
        except Exception as error:
            self.stopped.set()
            with self.reporting:
                if len(self.hosts) > 1 and not isinstance(error, UserError) and _LOST_PEER.search(str(error)):
                    raise self._inquire(None, lost=str(error).splitlines()[0]) from None
                self._inquire(error)
            raise

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}"

    def _exchange_reports(self, own: Report) -> dict[int, Report]:
        """Waits a little for the others', until one names an error."""
        with suppress(OSError):  # a full disk may be the very trouble
            write_json(self.reports / f"{self.rank}.json", asdict(own))
        reports = {self.rank: own}
        deadline = time.monotonic() + GRACE_SECONDS
        while len(reports) < len(self.hosts) and time.monotonic() < deadline:
            if any(report.error for report in reports.values()):
                break
            time.sleep(POLL_SECONDS)
            reports |= {int(path.stem): Report(**read_json(path)) for path in self.reports.glob("[0-9]*.json")}
        return reports

    def _verdict(self, reports: dict[int, Report], lost: str | None) -> Verdict:
        if failed := [rank for rank in sorted(reports) if reports[rank].error]:
            rank, report = failed[0], reports[failed[0]]
            kind = _KINDS.get(report.status or 1, RunFailure)
            return Verdict(kind(f"{self._name(rank)} failed at step {report.step}: {report.error}"), rank)
        if silent := [rank for rank in range(len(self.hosts)) if rank not in reports]:
            names = ", ".join(map(self._name, silent[:RANKS_NAMED]))
            return Verdict(
                RunFailure(f"{names} died or froze at step {self.step}: it no longer answers."), min(reports)
            )
        # One that waits for data holds up the others. Failing that, the one that is furthest behind does.
        stuck = min(reports, key=lambda rank: (reports[rank].doing != READING, reports[rank].step, rank))
        cause = f"lost its connection ({lost})" if lost else f"is stuck {reports[stuck].doing}"
        return Verdict(RunFailure(f"{self._name(stuck)} {cause} at step {reports[stuck].step}."), 0)

    def _inquire(self, error: Exception | None, lost: str | None = None) -> Exception:
        own = Report(self.doing, self.step)
        if error:
            own = Report(self.doing, self.step, _cause_of(error), exit_status(error))
        verdict = self._verdict(self._exchange_reports(own), lost)
        if verdict.writer == self.rank:
            with suppress(OSError):
                is_outage = isinstance(verdict.error, Outage)
                self.run.record("failed", step=self.step, error=str(verdict.error), outage=is_outage)
        return verdict.error
