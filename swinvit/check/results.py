"""Each case's outcome, printed as it comes and kept in a file that can be sent with a bug report."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from swinvit.files import write_json

VERSION = 1
LOG_TAIL_LINES = 40


@dataclass(frozen=True)
class Outcome:
    figures: Mapping[str, object] = field(default_factory=dict)
    error: str | None = None
    log: str | None = None  # of the rank that failed
    log_tail: str | None = None


class StoredCase(TypedDict):
    passed: bool
    seconds: float | None
    figures: Mapping[str, object]
    error: str | None
    log: str | None
    log_tail: str | None


def new_folder(parent: Path) -> Path:
    folder = parent.absolute() / f"{time.strftime('%Y-%m-%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    (folder / "logs").mkdir(parents=True)
    return folder


def failure(error: str, log: Path) -> Outcome:
    tail = log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:] if log.exists() else []
    return Outcome(error=error, log=str(log), log_tail="\n".join(tail))


def _show(title: str, figures: Mapping[str, object]) -> None:
    numbers = [f"{name} {value:.4g}" for name, value in figures.items() if isinstance(value, int | float)]
    print(f"{title:48}", ", ".join(numbers), flush=True)
    for name, value in figures.items():
        if isinstance(value, dict) and name != "kernels":  # a profile is too long to print
            _show(f"      {name}", value)


class Results:
    def __init__(self, folder: Path, machine: Mapping[str, object], on_gpu: bool) -> None:
        self.path = folder / "results.json"
        self.machine = machine
        self.on_gpu = on_gpu
        self.cases: dict[str, StoredCase] = {}
        self._write(None)
        if not on_gpu:
            print("There is no GPU here, so this only rehearses the check, at toy sizes.", flush=True)

    def _write(self, passed: bool | None) -> None:
        """`passed` stays null in the file of a check that was cut off."""
        verdict = {"version": VERSION, "passed": passed, "rehearsal": not self.on_gpu}
        write_json(self.path, verdict | {"machine": self.machine, "cases": self.cases})

    def add(self, title: str, outcome: Outcome, seconds: float | None = None) -> None:
        self.cases[title] = {
            "passed": outcome.error is None,
            "seconds": seconds,
            "figures": outcome.figures,
            "error": outcome.error,
            "log": outcome.log,
            "log_tail": outcome.log_tail,
        }
        self._write(None)
        if outcome.error is None:
            _show(f"ok  {title}", outcome.figures)
            return
        print(f"FAILED {title}: {outcome.error}", flush=True)
        if outcome.log:
            print(f"    The rest is in {outcome.log}", flush=True)

    def conclude(self) -> bool:
        """Returns whether every case passed."""
        failed = [title for title, case in self.cases.items() if not case["passed"]]
        self._write(not failed)
        if failed:
            verdict = f"{len(failed)} of {len(self.cases)} cases failed: {'; '.join(failed)}."
        elif self.on_gpu:
            verdict = "Every case passed."
        else:
            verdict = "Every case passed, but no GPU was tested."
        print(f"{verdict} The results are in {self.path}", flush=True)
        return not failed
