"""Running generators of decoded images in worker processes."""

import gc
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from swinvit.errors import UserError
from swinvit.processes import STOP_SIGNALS, die_with_parent

Producer = Callable[[], Iterator[Any]]
PREFETCHED = 3  # items that a producer may have made beyond the last one taken from it


def new_pixels(count: int, size: int) -> Tensor:
    """In a worker, already in shared memory, so that handing it over copies nothing."""
    if get_worker_info() is None:
        return torch.from_numpy(np.empty((count, 3, size, size), np.uint8))  # NumPy asks for huge pages
    storage = torch.UntypedStorage._new_shared(count * 3 * size * size)
    return torch.empty(0, dtype=torch.uint8).set_(storage).view(count, 3, size, size)


class _Producers(IterableDataset):
    def __init__(self, producers: Sequence[Producer]) -> None:
        self.producers = producers

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker:
            die_with_parent()
        try:
            yield from self.producers[worker.id if worker else 0]()
        except UserError as error:
            yield error  # raised here, it would arrive wrapped in a traceback


def interleave(producers: Sequence[Producer], in_process: bool, pin: bool) -> Generator[Any, None, None]:
    """One item from each producer in turn. Each has a process of its own, unless the only one is `in_process`."""
    others = set(multiprocessing.active_children())
    # Workers inherit the blocked signals, so a TERM to the whole group leaves them feeding the last steps.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, () if in_process else STOP_SIGNALS)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            loader = DataLoader(
                _Producers(producers),
                batch_size=None,
                prefetch_factor=None if in_process else PREFETCHED,
                num_workers=0 if in_process else len(producers),
                collate_fn=lambda item: item,
                pin_memory=pin,
                multiprocessing_context=None if in_process else "fork",
                generator=torch.Generator(),  # or it would draw from the one that dropout uses
            )
            gc.freeze()  # a worker that collected the parent's garbage would try to free GPU memory
            items = iter(loader)
    finally:
        gc.unfreeze()
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    workers = set(multiprocessing.active_children()) - others
    try:
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        del items
        for worker in workers:
            worker.kill()  # one that is stuck in a read ignores everything else
