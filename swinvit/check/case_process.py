"""A process that runs a part's cases on one rank, in turn, until one fails. A failure may leave the GPU unusable."""

import json
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from swinvit.check.results import Outcome, failure
from swinvit.processes import die_with_parent

MODULE = "swinvit.check.case_process"


def log_of(folder: Path, part: str, title: str) -> Path:
    name = re.sub(r"\W+", "-", f"{part} {title}")
    return folder / "logs" / f"{name}-rank-{os.environ.get('RANK', 0)}.log"


class CaseProcess:
    def __init__(self, folder: Path, part: str, titles: Sequence[str], port: int, on_gpu: bool) -> None:
        self.folder = folder
        self.part = part
        # These processes form a job of their own, beside that of their parents.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC_")}
        variables["MASTER_PORT"] = str(port)
        if not on_gpu:
            variables["TRITON_INTERPRET"] = "1"
        with log_of(folder, part, titles[0]).open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", MODULE, str(folder), part, *titles],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
        self.reports: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self.process.stdout
        for line in self.process.stdout:
            if line.startswith(b"{"):
                self.reports.put(line)

    def poll(self, title: str, seconds: float) -> Outcome | None:
        """Returns the outcome of the case that is next, or None if it is still running after that long."""
        status = self.process.poll()
        log = log_of(self.folder, self.part, title)
        try:
            report = json.loads(self.reports.get(timeout=seconds))
        except queue.Empty:
            if status is None:
                return None
            ending = signal.Signals(-status).name if status < 0 else status
            return failure(f"Its process ended with {ending}.", log)
        if "error" in report:
            return failure(report["error"], log)
        return Outcome(report["figures"])

    def kill(self) -> None:
        """Kills it with its workers and compilers, which would hold on to the GPU's memory."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _run_cases(folder: Path, part: str, titles: Sequence[str]) -> None:
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1) as reports:
        from swinvit.check.parts import PARTS
        from swinvit.parallel.ranks import join
        from swinvit.train.choices import gist

        for title in titles:
            with log_of(folder, part, title).open("a") as log:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(log.fileno(), stream.fileno())
            try:
                join()
                cases = PARTS[part]()
                figures = cases[title](folder / "work")
            except Exception as error:
                traceback.print_exc()
                print(json.dumps({"error": gist(error)}), file=reports)
                return
            print(json.dumps({"figures": figures}), file=reports)


if __name__ == "__main__":
    _run_cases(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    signal.pause()  # until its parent kills it; an exit now could break another rank's last step
