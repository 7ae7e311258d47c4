"""Running a compiled loop on torch's own OpenMP threads. They spin between operations, so others would have to wait."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _run_on_all_threads() -> Any:
    return ctypes.CDLL(torch._C.__file__).GOMP_parallel


def as_rows(tensor: Tensor) -> np.ndarray:
    """Returns the matrix that a loop takes. It shares the memory of a tensor that is contiguous."""
    return tensor.detach().contiguous().view(-1, tensor.shape[-1]).numpy()


def share_count(items: int) -> int:
    return max(1, min(torch.get_num_threads(), items))


def in_threads(work: Callable[[int, int, int], None], items: int) -> None:
    """Calls `work(share, first, stop)` for each thread's share of the items. It has to release the GIL."""
    count = share_count(items)
    shares = iter(range(count))
    errors: list[BaseException] = []

    def take_shares(_: object) -> None:
        try:
            for share in shares:
                work(share, items * share // count, items * (share + 1) // count)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    if count == 1:
        take_shares(None)
    else:
        _run_on_all_threads()(_Task(take_shares), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
