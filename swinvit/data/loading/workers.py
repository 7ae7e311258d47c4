"""Running generators in worker processes, a few items ahead of whoever takes their results."""

import atexit
import gc
import multiprocessing
import signal
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection

import torch

from swinvit.errors import Outage, RunFailure, UserError
from swinvit.processes import STOP_SIGNALS, die_with_parent

PREFETCHED = 3  # items that a producer may have made beyond the last one taken from it


def _produce[T](producer: Callable[[], Iterator[T]], parent: Connection) -> None:
    """Makes one item each time that the parent asks. An error is sent in place of an item, and ends the work."""
    die_with_parent()
    torch.set_num_threads(1)
    items = producer()
    try:
        while True:
            parent.recv_bytes()
            parent.send(next(items))
    except (StopIteration, UserError, Outage, OSError) as error:
        parent.send(error)
    except Exception:
        parent.send(RuntimeError(f"A decoding worker failed.\n{traceback.format_exc()}"))
    signal.pause()  # until it is killed; an exit now could reset the connection before the parent has read it all


class _Worker[T]:
    def __init__(self, producer: Callable[[], Iterator[T]]) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, its_end = context.Pipe()
        self.process = context.Process(target=_produce, args=(producer, its_end), daemon=True)
        self.process.start()
        atexit.register(self.process.kill)  # multiprocessing would send TERM, which workers block, and then wait
        its_end.close()
        for _ in range(PREFETCHED):
            self._ask()

    def _ask(self) -> None:
        with suppress(ConnectionError):  # `take` reports a dead worker
            self.connection.send_bytes(b"")

    def take(self) -> T:
        try:
            item = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            raise RunFailure(_describe_death(self.process.exitcode or 0)) from None
        if isinstance(item, Exception):
            raise item
        self._ask()
        return item

    def close(self) -> None:
        self.process.kill()  # one that is stuck in a read ignores everything else
        self.connection.close()
        atexit.unregister(self.process.kill)


def _describe_death(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return (
            "A decoding worker was killed, most likely for lack of host memory. "
            "Ask for more memory, or lower data.workers, or ramp.spell if a stage has repeats."
        )
    cause = signal.Signals(-exit_code).name if exit_code < 0 else f"status {exit_code}"
    return f"A decoding worker ended with {cause}. Look for an image that causes it with `swinvit audit`."


@contextmanager
def _safe_to_fork() -> Iterator[None]:
    # Workers inherit the blocked signals, so a TERM to the whole group leaves them feeding the last steps.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.freeze()  # a worker that collected the parent's garbage would try to free GPU memory
    try:
        yield
    finally:
        gc.unfreeze()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def in_rounds[T](producers: Sequence[Callable[[], Iterator[T]]], in_process: bool) -> Generator[list[T], None, None]:
    """Yields the next item of every producer. Each has a process of its own, unless the only one is `in_process`."""
    if in_process:
        (producer,) = producers
        yield from ([item] for item in producer())
        return
    with ExitStack() as running:
        workers = []
        with _safe_to_fork():
            for producer in producers:
                workers.append(_Worker(producer))
                running.callback(workers[-1].close)
        with suppress(StopIteration):
            while True:
                yield [worker.take() for worker in workers]
