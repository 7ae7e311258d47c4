"""Spreading work over cores, ranks and the tasks of a job array, and stopping it."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from swinvit.console import track
from swinvit.errors import UserError

T = TypeVar("T")
R = TypeVar("R")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOPPED_STATUS = 75  # saved and left early; only callers that ask for it get this in place of 0
FAILURE_GRACE_SECONDS = 12
_PR_SET_PDEATHSIG, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_work: Callable[[Any], Any]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def die_with_parent() -> None:
    """A killed parent cannot stop its children, so ask the kernel to."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_freed_memory() -> None:
    """glibc hands a step's activations back to the kernel, and faulting them in again takes a fifth of a CPU's time."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _call(item: Any) -> Any:
    return _work(item)


def _results(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def parallel_map(work: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """`map` on all cores, in order, with progress. Workers are forked, so `work` may be any closure."""
    workers = min(usable_cores(), len(items))
    return track(_results(work, items, workers) if workers > 1 else map(work, items), title, len(items))


@dataclass(frozen=True)
class ArrayTask:
    """One of several jobs that share a list of work."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "ArrayTask":
        index, _, count = text.partition("/")
        if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
            raise UserError(f"--part {text}: write I/N with I from 0 to N-1, such as 3/64.")
        return cls(int(index), int(count))

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def birth_of(pid: int) -> int | None:
    """When a live process began, in tenths of a second since boot, which a change of the clock does not move."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round((process.create_time() - psutil.boot_time()) * 10)
    return None


def forward_stop_signals(children: Sequence[subprocess.Popen[bytes]]) -> None:
    def forward(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)


def run_ranks(command: Sequence[str], count: int) -> int:
    """Runs `count` ranks on this machine, passes stop signals on to them, and returns the job's exit status."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = []
    for number in range(count):
        variables = {name: str(value) for name, value in (shared | {"RANK": number, "LOCAL_RANK": number}).items()}
        ranks.append(subprocess.Popen(command, env=os.environ | variables, preexec_fn=die_with_parent))
    forward_stop_signals(ranks)
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(0.1)
    # The others get time to say what went wrong.
    deadline = time.monotonic() + FAILURE_GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
    return max(1 if status and status < 0 else status or 0 for status in (rank.wait() for rank in ranks))


class StopSignals:
    """Notes TERM, Ctrl-C and Slurm's USR1, for the loop to act on. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.received: str | None = None
        self.first_at = 0.0

    def install(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def _note(self, number: int, _: object) -> None:
        # Launchers pass on a Ctrl-C that the terminal has already delivered, so a quick repeat is not the user's.
        if self.received is None:
            self.received, self.first_at = signal.Signals(number).name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.first_at > 2:
            os._exit(128 + number)
