"""Compiling inner loops with numba, which keeps the result on disk where it can."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from numba import njit

from swinvit.console import warn


class Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> Callable[P, R]: ...


@cache
def _warn_of_no_cache() -> None:
    warn(
        "numba can write its cache neither beside swinvit's code nor in ~/.cache/numba, so it compiles at every "
        "start. Set NUMBA_CACHE_DIR to a folder that can be written to."
    )


def compiled(**options: object) -> Decorator:
    """Returns `njit` with a cache, or without where none can be written, since numba would then fail on import."""

    def decorate[**P, R](function: Callable[P, R]) -> Callable[P, R]:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
        _warn_of_no_cache()
        return njit(**options)(function)

    return decorate
