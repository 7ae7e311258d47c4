"""Training's side of a tracker. A process of its own follows metrics.jsonl, so no tracker can hold up or end a run."""

import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from swinvit.console import warn
from swinvit.environment import own_environment
from swinvit.errors import UserError
from swinvit.processes import die_with_parent

CLOSING_SECONDS = 45  # which a job that is about to be preempted can spare, once it has saved


def require_installed(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UserError(f'The tracker {name} is not installed. Run: pip install "swinvit[{name}]"')


class Follower:
    """It ends when its input is closed."""

    def __init__(self, run: Path, name: str, start: int) -> None:
        self.run = run
        self.name = name
        self.process = subprocess.Popen(
            [sys.executable, "-m", "swinvit", "track", f"--follow-from={start}", "--", str(run), name],
            stdin=subprocess.PIPE,
            stdout=2,
            env=own_environment() | {"CUDA_VISIBLE_DEVICES": ""},
            start_new_session=True,  # Ctrl-C is for the run, which still logs while it saves
            preexec_fn=die_with_parent,
        )

    def close(self) -> None:
        try:
            self.process.communicate(timeout=CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        if self.process.returncode:
            warn(f"{self.name} may lack some values. `swinvit track {self.run} {self.name}` sends them.")
