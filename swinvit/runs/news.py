"""Noticing the results of scheduled evaluations, which other jobs write, so that the training log can show them."""

from contextlib import suppress
from pathlib import Path

from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.runs.due import RESULTS
from swinvit.runs.folder import RunFolder
from swinvit.runs.results import Result


def _lines_of(file: Path) -> list[str]:
    stored = read_json(file, 1)
    lines = []
    for result in map(Result.of, stored["results"]):
        what = f"{result.line.task} {result.line.method}"
        lines.append(
            f"transfer at step {stored['origin']['step']}: {what}, {result.line.metric_name} {result.score.percent()}"
        )
    return lines


class TransferNews:
    def __init__(self, run: RunFolder) -> None:
        self.run = run
        saved = run.events("saved")
        since = saved[-1]["time"] if saved else 0  # an earlier start has shown those from before
        self.seen = {file for file in self._files() if file.stat().st_mtime < since}

    def _files(self) -> list[Path]:
        return sorted(self.run.path.glob(f"transfer/step-*/*/{RESULTS}"))

    def read(self) -> list[str]:
        """Returns a line for each result that has appeared since the last call."""
        lines = []
        for file in self._files():
            if file not in self.seen:
                with suppress(UserError):  # it is being replaced, and the next call will find it
                    lines += _lines_of(file)
                    self.seen.add(file)
        return lines
