"""One writer for a folder, on a shared disk without cross-node flock, and without a dead job blocking the next.

Each writer creates the next numbered file, which only one can do, and touches it while it lives.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self, TypedDict

from swinvit.console import say
from swinvit.errors import UserError
from swinvit.files import write_json
from swinvit.processes import birth_of

BEAT_SECONDS = 2.0  # between a holder's touches of its file
SILENCE_SECONDS = 45.0  # without a touch, after which a holder on another machine is taken to be dead


class _Holder(TypedDict, total=False):
    """What a lock file says. It is empty while it is being written, and has only `released` at the end."""

    host: str
    machine: list[str]
    pid: int
    born: int | None
    job: str | None
    restart: str
    released: bool


def _whoami() -> _Holder:
    # Process numbers can be compared only within one boot and one container.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    container = os.readlink("/proc/self/ns/pid")
    return _Holder(
        host=socket.gethostname(),
        machine=[boot, container],
        pid=os.getpid(),
        born=birth_of(os.getpid()),
        job=os.environ.get("SLURM_JOB_ID"),
        restart=os.environ.get("SLURM_RESTART_COUNT", "0"),
    )


def _newest(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("[0-9]*")), default=0)


def _look(path: Path) -> tuple[_Holder, float]:
    """Returns a lock file's holder, and when it was last touched."""
    with path.open("rb") as file:  # opening makes NFS ask the server
        holder = json.loads(file.read() or "{}")
        return holder, os.fstat(file.fileno()).st_mtime


def _known_alive(holder: _Holder) -> bool | None:
    """Returns whether the holder lives, or None if only its touches can tell."""
    me = _whoami()
    if holder.get("released"):
        return False
    if me["job"] and holder.get("job") == me["job"] and holder["restart"] != me["restart"]:
        return False  # it was this very job, before Slurm requeued it
    if holder.get("machine") == me["machine"]:
        return birth_of(holder["pid"]) == holder["born"]
    return None


def is_held(run: Path) -> bool:
    """Returns a quick guess, without waiting or changing anything."""
    if not (number := _newest(run / ".lock")):
        return False
    holder, touched = _look(run / ".lock" / str(number))
    alive = _known_alive(holder)
    if alive is not None:
        return alive
    return time.time() - touched < SILENCE_SECONDS


class Lock:
    def __init__(self, run: Path) -> None:
        self.run = run
        self.folder = run / ".lock"
        self.released = threading.Event()

    def _is_alive(self, path: Path) -> bool:
        holder, first_touched = _look(path)
        if (alive := _known_alive(holder)) is not None:
            return alive
        say(f"{self.run} was held on {holder.get('host')}; waiting {SILENCE_SECONDS:.0f} s for a sign of life.")
        clock = self.folder / "clock"  # gives the file server's time, since the nodes' clocks may differ
        while True:
            clock.touch()
            holder, touched = _look(path)
            if holder.get("released") or clock.stat().st_mtime - touched > SILENCE_SECONDS:
                return False
            if touched != first_touched:
                return True
            time.sleep(BEAT_SECONDS / 4)

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            last = self.folder / str(_newest(self.folder))
            if last.exists() and self._is_alive(last):
                holder, _ = _look(last)
                job = f", Slurm job {holder['job']}" if holder.get("job") else ""
                raise UserError(
                    f"{self.run} is in use by process {holder.get('pid')} on {holder.get('host')}{job}. "
                    "Stop that one, or choose another folder."
                )
            self.path = self.folder / str(int(last.name) + 1)
            with self.path.open("x") as file:
                json.dump(_whoami(), file)
        except FileExistsError:
            raise UserError(f"{self.run} is in use by another job, or is not a folder. Choose another.") from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.run}: {error.strerror}. Choose another folder.") from None
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def _beat(self) -> None:
        while not self.released.wait(BEAT_SECONDS):
            with suppress(OSError):
                os.utime(self.path)

    def check(self) -> None:
        """A job that was only frozen may wake to find that it has a successor."""
        if _newest(self.folder) != int(self.path.name):
            raise UserError(f"Another job has taken over {self.run}, so this one stops.")

    def __exit__(self, *_: object) -> None:
        self.released.set()
        with suppress(OSError):
            write_json(self.path, {"released": True})
