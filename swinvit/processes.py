"""Spreading work over cores, ranks and the tasks of a job array, and stopping it."""

import ctypes
import math
import mmap
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from swinvit.console import track
from swinvit.errors import RunFailure, UserError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOPPED_STATUS = 75  # saved and left early; only callers that ask for it get this in place of 0
SIGNAL_STATUS_BASE = 128  # a shell reports death by a signal as this plus the signal's number
FAILURE_GRACE_SECONDS = 12  # for the other ranks to say what went wrong, once one has failed
RANK_POLL_SECONDS = 0.1
# Launchers pass on a Ctrl-C that the terminal has already delivered, so a repeat this quick is not the user's.
ECHO_SECONDS = 2
ITEMS_AHEAD_PER_WORKER = 4  # keeps the workers busy, and bounds the results that wait in memory
_CANCEL_SIGNAL = signal.SIGUSR2

# From <sys/prctl.h> and <malloc.h>.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_leaving_at = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))  # shared with forked workers
_worker: "_Worker"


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


def return_freed_memory() -> None:
    """The opposite, for where memory matters more. Small tensors would break up the holes that large ones leave."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


class _Cancelled(BaseException):
    """Unwinds a worker's item, so that its partial files are removed."""


class _Worker:
    """What a process of `parallel_map` does. A failure elsewhere cancels it, since an item may take hours."""

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work
        self.busy = False
        self.cancelled = False

    def cancel(self, *_: object) -> None:
        self.cancelled = True
        if self.busy:
            raise _Cancelled

    def call(self, item: Any) -> Any:
        try:
            self.busy = True
            if self.cancelled:
                raise _Cancelled
            return self.work(item)
        finally:
            self.busy = False


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _worker
    _worker = _Worker(work)
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(_CANCEL_SIGNAL, _worker.cancel)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _call(item: Any) -> Any:
    return _worker.call(item)


def _death(workers: Iterable[BaseProcess], title: str) -> RunFailure:
    """The pool ends the other workers with TERM and we with KILL, so any other end is the cause."""
    ends = {worker.exitcode or 0 for worker in workers} - {0, -signal.SIGKILL, -signal.SIGTERM}
    if not ends:
        cause = (
            "was killed, most likely for lack of memory. Give the job more memory (sbatch --mem) or fewer cores "
            "(sbatch --cpus-per-task, or taskset), since each core runs one worker"
        )
    elif -signal.SIGBUS in ends:
        cause = "died of a bus error. Check that its disks and /dev/shm have room, and that no input was replaced"
    else:
        end = ends.pop()
        how = signal.strsignal(-end) if end < 0 else f"exit status {end}"
        cause = f"crashed ({how}). If that happens again, look for a damaged image with `swinvit audit`"
    return RunFailure(f"{title}: a worker process {cause}. Finished work is kept, and the same command continues.")


def _results[T, R](work: Callable[[T], R], items: Sequence[T], count: int, title: str) -> Iterator[R]:
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(work,))
    workers: set[BaseProcess] = set()
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if not workers:  # the first item forks them all
                workers = set(multiprocessing.active_children()) - others
            if len(pending) > ITEMS_AHEAD_PER_WORKER * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        for worker in workers:
            worker.kill()  # one that inherited a handler for TERM could wait for ever on the dead one's lock
        pool.shutdown()
        raise _death(workers, title) from None
    except BaseException:
        for worker in workers:
            if worker.pid and worker.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, _CANCEL_SIGNAL)
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def parallel_map[T, R](work: Callable[[T], R], items: Sequence[T], title: str) -> Iterator[R]:
    """Maps on all cores, in order, with progress. Workers are forked, so `work` may be any closure."""
    workers = min(usable_cores(), len(items))
    results = _results(work, items, workers, title) if workers > 1 else map(work, items)
    return track(results, title, len(items))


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

    def share[T](self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def birth_of(pid: int) -> int | None:
    """Returns when a live process began, in tenths of a second since boot, which a change of the clock cannot move."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round((process.create_time() - psutil.boot_time()) * 10)
    return None


def forward_stop_signals(children: Sequence[subprocess.Popen[bytes]]) -> None:
    def forward(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)


def _wait_for_all_or_a_failure(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    while True:
        statuses = [rank.poll() for rank in ranks]
        have_all_ended = None not in statuses
        has_one_failed = any(status not in (None, 0) for status in statuses)
        if have_all_ended or has_one_failed:
            return
        time.sleep(RANK_POLL_SECONDS)


def run_ranks(command: Sequence[str], count: int) -> int:
    """Runs `count` ranks on this machine, passes stop signals on to them, and returns the job's exit status."""
    shared = {
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    ranks = []
    for number in range(count):
        own = {"RANK": str(number), "LOCAL_RANK": str(number)}
        ranks.append(subprocess.Popen(command, env=os.environ | shared | own, preexec_fn=die_with_parent))
    forward_stop_signals(ranks)
    _wait_for_all_or_a_failure(ranks)

    deadline = time.monotonic() + FAILURE_GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
    statuses = [rank.wait() for rank in ranks]
    return max(1 if status < 0 else status for status in statuses)  # a status is negative after a signal


def leave_by(moment: float) -> None:
    """Tells whatever waits for storage, here or in a forked worker, to give up at that time."""
    _leaving_at.value = moment


def is_leaving() -> bool:
    return 0 < _leaving_at.value <= time.time()


class StopSignals:
    """Notes TERM, Ctrl-C and Slurm's USR1, for the loop to act on. A second Ctrl-C does not wait."""

    def __init__(self, ends_the_process: bool = True) -> None:
        self.ends_the_process = ends_the_process
        self.received: str | None = None
        self.first_at = 0.0

    def install(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For a program that goes on afterwards. Only its main thread can have handlers."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self.install()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
            leave_by(math.inf)

    def _note(self, number: int, _: object) -> None:
        if self.received is None:
            self.first_at = time.monotonic()  # set first, since another signal may interrupt this handler
            self.received = signal.Signals(number).name
            leave_by(time.time())
        elif number == signal.SIGINT and time.monotonic() - self.first_at > ECHO_SECONDS:
            if not self.ends_the_process:
                raise KeyboardInterrupt
            os._exit(SIGNAL_STATUS_BASE + number)
