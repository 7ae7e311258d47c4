"""Running the cases, each in a process of its own, so that one that fails hides no other."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpu.turns import READY
from swinvit.check.results import Outcome, Results, failure

RELEASE_SECONDS = 0.5  # for the driver to take back an ended process's memory
SCRIPT = Path(__file__).parents[1] / "gpu_check.py"


class Case:
    """`function` is one of this folder's, such as `speed.timm`. It starts at once."""

    def __init__(self, work, function, *arguments):
        self.title = " ".join([function.split(".")[1], *(str(argument) for argument in arguments if argument != "")])
        self.log = work.parent / "logs" / f"{self.title.replace(' ', '-')}.log"
        command = [sys.executable, SCRIPT, "--case", function, work, *map(str, arguments)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )

    def _line_with(self, start):
        """Never reads to the end of the output, which the compiler's workers can hold open for a while."""
        return next((line for line in self.process.stdout if line.startswith(start)), None)

    def wait_until_ready(self):
        self._line_with(READY)

    def finish(self):
        """Gives it its turn. Returns its figures, or None if it failed."""
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        line = self._line_with("{")
        status = self.process.wait()
        time.sleep(RELEASE_SECONDS)
        return None if status or line is None else json.loads(line)


class TimedResults(Results):
    def collect(self, cases):
        """For cases that may share the machine."""
        for case in cases:
            figures = case.finish()
            if figures is None:
                self.add(case.title, failure(case.log.read_text().strip().rpartition("\n")[2], case.log))
            else:
                self.add(case.title, Outcome(figures))

    def take_turns(self, cases):
        """For timed cases: once all have compiled, each runs alone."""
        for case in cases:
            case.wait_until_ready()
        self.collect(cases)
