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
from pathlib import Path
from typing import Any

from swinvit.console import say
from swinvit.errors import OUTAGE_STATUS, USER_ERROR_STATUS, Outage, RunFailure, UserError, exit_status
from swinvit.files import read_json, write_json
from swinvit.train.run_folder import RunFolder

READING = "waiting for data"
COMPUTING = "computing"
IDLE_SECONDS = 2.0  # after which a rank looks whether another has reported
GRACE_SECONDS = 6.0
_KINDS = {USER_ERROR_STATUS: UserError, OUTAGE_STATUS: Outage}
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe", re.IGNORECASE)


class Watchdog:
    def __init__(self, run: RunFolder, reports: Path, rank: int, hosts: list[str], seconds: float) -> None:
        self.run, self.reports, self.rank, self.hosts, self.seconds = run, reports, rank, hosts, seconds
        self.step, self.doing, self.since = 0, "starting", time.monotonic()
        self.stopped, self.reporting = threading.Event(), threading.Lock()
        threading.Thread(target=self._watch, daemon=True).start()

    def beat(self, doing: str) -> None:
        self.doing, self.since = doing, time.monotonic()

    def _watch(self) -> None:
        while not self.stopped.wait(0.5):
            idle = time.monotonic() - self.since
            # Setting up and compiling take longer than any step.
            limit = max(self.seconds, 1800) if self.doing == "starting" else self.seconds
            if idle > limit or (idle > IDLE_SECONDS and len(self.hosts) > 1 and self.reports.exists()):
                with self.reporting:
                    if self.stopped.is_set():  # the main thread has reported meanwhile
                        return
                    verdict = self._inquire(None)
                    say(f"Error: {verdict}", every_rank=True)
                    os._exit(exit_status(verdict))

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

    def _read_reports(self) -> dict[int, dict[str, Any]]:
        return {int(path.stem): read_json(path) for path in sorted(self.reports.glob("[0-9]*.json"))}

    def _inquire(self, error: Exception | None, lost: str | None = None) -> Exception:
        cause = error and (
            str(error) if isinstance(error, UserError | RunFailure) else f"{type(error).__name__}: {error}"
        )
        own: dict[str, Any] = {
            "doing": self.doing,
            "step": self.step,
            "error": cause,
            "status": error and exit_status(error),
        }
        reports, deadline = {self.rank: own}, time.monotonic() + GRACE_SECONDS
        with suppress(OSError):  # a full disk may be the very trouble
            write_json(self.reports / f"{self.rank}.json", own)
        while (
            len(reports) < len(self.hosts)
            and time.monotonic() < deadline
            and not any(r["error"] for r in reports.values())
        ):
            time.sleep(0.2)
            reports |= self._read_reports()

        verdict: Exception
        if failed := [rank for rank in sorted(reports) if reports[rank]["error"]]:
            report, writer = reports[failed[0]], failed[0]
            message = f"{self._name(writer)} failed at step {report['step']}: {report['error']}"
            verdict = _KINDS.get(report["status"], RunFailure)(message)
        elif silent := [rank for rank in range(len(self.hosts)) if rank not in reports]:
            names, writer = ", ".join(map(self._name, silent[:8])), min(reports)
            verdict = RunFailure(f"{names} died or froze at step {self.step}: it no longer answers.")
        else:
            stuck, writer = min(reports, key=lambda r: (reports[r]["doing"] != READING, reports[r]["step"], r)), 0
            cause = f"lost its connection ({lost})" if lost else f"is stuck {reports[stuck]['doing']}"
            verdict = RunFailure(f"{self._name(stuck)} {cause} at step {reports[stuck]['step']}.")
        if writer == self.rank:
            with suppress(OSError):
                self.run.record("failed", step=self.step, error=str(verdict), outage=isinstance(verdict, Outage))
        return verdict
