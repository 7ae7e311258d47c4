"""Running the cases, each in a process of its own, so that one that fails hides no other."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpu.turns import READY
from swinvit.files import write_json

OUT = Path("runs/gpu-check") / time.strftime("%Y-%m-%d-%H%M%S")
RELEASE_SECONDS = 0.5  # for the driver to take back an ended process's memory
SCRIPT = Path(__file__).parents[1] / "gpu_check.py"


class Case:
    """`function` is one of this folder's, such as `speed.timm`. It starts at once."""

    def __init__(self, work, function, *arguments, ranks=1):
        self.title = " ".join([function.split(".")[1], *(str(argument) for argument in arguments if argument != "")])
        self.log = OUT / "logs" / f"{self.title.replace(' ', '-')}.log"
        self.log.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, SCRIPT, "--case", function, work, *map(str, arguments)]
        if ranks > 1:
            command = [sys.executable, SCRIPT, "--ranks", str(ranks), *command]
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


class Results:
    """Prints each case's figures, and keeps them all in a file."""

    def __init__(self, machine):
        self.machine, self.figures = machine, {}

    def add(self, title, figures):
        self.figures[title] = figures
        write_json(OUT / "results.json", {"machine": self.machine, "cases": self.figures})
        if figures:
            _show(f"ok  {title}", figures)

    def collect(self, cases):
        """For cases that may share the machine."""
        for case in cases:
            figures = case.finish()
            self.add(case.title, figures)
            if figures is None:
                last_line = case.log.read_text().strip().rpartition("\n")[2]
                print(f"FAILED {case.title}: {last_line}\n    The rest is in {case.log}", flush=True)

    def take_turns(self, cases):
        """For timed cases: once all have compiled, each runs alone."""
        for case in cases:
            case.wait_until_ready()
        self.collect(cases)

    def conclude(self):
        """Returns whether every case passed."""
        failed = [title for title, figures in self.figures.items() if figures is None]
        print(f"Failed: {', '.join(failed)}." if failed else "Every case passed.", f"Figures and logs are in {OUT}.")
        return not failed


def _show(title, figures):
    numbers = [f"{name} {value:.4g}" for name, value in figures.items() if isinstance(value, int | float)]
    print(f"{title:48}", ", ".join(numbers), flush=True)
    for name, value in figures.items():
        if isinstance(value, dict) and name != "kernels":
            _show(f"      {name}", value)
