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
from typing import Any, Self

from swinvit.console import say
from swinvit.errors import UserError
from swinvit.files import write_json
from swinvit.processes import birth_of

BEAT_SECONDS = 2.0
SILENCE_SECONDS = 45.0


def _whoami() -> dict[str, Any]:
    # Process numbers can be compared only within one boot and one container.
    machine = [Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")]
    job = {"job": os.environ.get("SLURM_JOB_ID"), "restart": os.environ.get("SLURM_RESTART_COUNT", "0")}
    return {"host": socket.gethostname(), "machine": machine, "pid": os.getpid(), "born": birth_of(os.getpid()), **job}


def _newest(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("[0-9]*")), default=0)


def _look(path: Path) -> tuple[dict[str, Any], float]:
    with path.open("rb") as file:  # opening makes NFS ask the server
        return json.loads(file.read() or "{}"), os.fstat(file.fileno()).st_mtime


def _known_alive(holder: dict[str, Any]) -> bool | None:
    me = _whoami()
    if holder.get("released") or (me["job"] and holder.get("job") == me["job"] and holder["restart"] != me["restart"]):
        return False
    return birth_of(holder["pid"]) == holder["born"] if holder.get("machine") == me["machine"] else None


def is_held(run: Path) -> bool:
    """A quick guess that changes nothing, for `swinvit status`."""
    if not (number := _newest(run / ".lock")):
        return False
    holder, touched = _look(run / ".lock" / str(number))
    alive = _known_alive(holder)
    return time.time() - touched < SILENCE_SECONDS if alive is None else alive


class Lock:
    def __init__(self, run: Path) -> None:
        self.run, self.folder, self.released = run, run / ".lock", threading.Event()

    def _is_alive(self, path: Path) -> bool:
        holder, touched = _look(path)
        if (alive := _known_alive(holder)) is not None:
            return alive
        say(f"{self.run} was held on {holder.get('host')}; waiting {SILENCE_SECONDS:.0f} s for a sign of life.")
        while True:
            (self.folder / "clock").touch()  # the file server's time, since the nodes' clocks may differ
            holder, now = _look(path)
            if holder.get("released") or (self.folder / "clock").stat().st_mtime - now > SILENCE_SECONDS:
                return False
            if now != touched:
                return True
            time.sleep(BEAT_SECONDS / 4)

    def __enter__(self) -> Self:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            last = self.folder / str(_newest(self.folder))
            if last.exists() and self._is_alive(last):
                holder = _look(last)[0]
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
