"""Compiling dedup's inner loops with numba, which keeps the result on disk where it can."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numba import njit

from swinvit.console import warn


@cache
def _warn_of_no_cache() -> None:
    warn(
        "numba can write its cache neither beside swinvit's code nor in ~/.cache/numba, so dedup compiles at every "
        "start. Set NUMBA_CACHE_DIR to a folder that can be written to."
    )


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit` with a cache. Where there is no place for one, numba itself would fail while this package is imported."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
        _warn_of_no_cache()
        return njit(**options)(function)

    return decorate
