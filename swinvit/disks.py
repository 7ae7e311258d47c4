"""Recognising a full or read-only disk, whichever library met it, and saying where it is and what to do."""

import errno
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from swinvit.errors import UserError, causes

FULL = (errno.ENOSPC, errno.EDQUOT)
READ_ONLY = (errno.EROFS, errno.EACCES)


class Cache(NamedTuple):
    """A folder that the user did not name in the command, and so may not know of."""

    owner: str
    variable: str  # moves it
    folder: Path
    package: str = ""  # an error without a file name that was raised in this package is about this folder


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def cache_home() -> Path:
    return Path(os.environ.get("SWINVIT_CACHE") or _user_cache() / "swinvit")


def _caches() -> list[Cache]:
    def cache(owner: str, variable: str, default: str | Path, package: str) -> Cache:
        return Cache(owner, variable, Path(os.environ.get(variable) or default).absolute(), package)

    hub_variable = "HF_HUB_CACHE" if os.environ.get("HF_HUB_CACHE") else "HF_HOME"
    return [
        Cache("swinvit", "SWINVIT_CACHE", cache_home().absolute()),
        cache("the Hugging Face hub", hub_variable, _user_cache() / "huggingface", "huggingface_hub"),
        cache("numba", "NUMBA_CACHE_DIR", _user_cache() / "numba", "numba"),
        cache("matplotlib", "MPLCONFIGDIR", _user_cache() / "matplotlib", "matplotlib"),
        cache("Triton", "TRITON_CACHE_DIR", os.path.expanduser("~/.triton"), "triton"),
    ]


def _error_number(error: BaseException) -> int | None:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    if found := re.search(r"\(os error (\d+)\)", str(error)):  # Rust's words, in safetensors and the hub's client
        return int(found[1])
    if isinstance(error, OSError) and re.search(r"\d+ requested and \d+ written", str(error)):  # NumPy's
        return errno.ENOSPC
    return None


def _disk_error(error: BaseException) -> BaseException | None:
    return next((cause for cause in causes(error) if _error_number(cause) in FULL + READ_ONLY), None)


@contextmanager
def writing(path: Path, hidden: Path | None = None) -> Iterator[None]:
    """Makes a failure of the disk an OSError that names `path`, since a failed write itself names no file.

    `hidden` is a name under which `path` is written first, and which would mean nothing to the user.
    """
    try:
        yield
    except Exception as error:
        number = _error_number(error)
        if number is None or number not in FULL + READ_ONLY or isinstance(error, UserError):
            raise
        named = getattr(error, "filename", None)
        if isinstance(named, str | Path):
            named = Path(named)
            # Making the folders on the way to `path` is writing it too. Any other file speaks for itself.
            if not (named in path.parents or (hidden and named.is_relative_to(hidden))):
                raise
        raise OSError(number, os.strerror(number), str(path)) from None


def _cache_concerned(error: BaseException, place: Path | None) -> Cache | None:
    caches = _caches()
    holders = [cache for cache in caches if place and place.is_relative_to(cache.folder)]
    if holders:
        return max(holders, key=lambda cache: len(cache.folder.parts))  # the innermost
    frames = traceback.walk_tb(error.__traceback__)
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
    if "matplotlib" in packages and place:  # it also writes figures, wherever it is told to
        packages.remove("matplotlib")
    return next((cache for cache in caches if cache.package and cache.package in packages), None)


def _is_temporary(place: Path) -> bool:
    """Returns whether swinvit or torch chose this place in TMPDIR, as opposed to the user."""
    folder = Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp")
    if place == folder:
        return True
    if not place.is_relative_to(folder):
        return False
    outermost = place.relative_to(folder).parts[0]
    return outermost.startswith(("swinvit-", ".swinvit-", "torchinductor"))


def explain(error: BaseException, place: Path | None = None, elsewhere: str | None = None) -> UserError | None:
    """Returns what to tell the user, if a full or read-only disk is behind `error`.

    The caller may know the `place` that was being written, and a setting that would move it `elsewhere`.
    """
    if isinstance(error, FileNotFoundError) and "No usable temporary directory" in str(error):
        return UserError("No folder for temporary files can be written to. Set TMPDIR to one that has room.")
    cause = _disk_error(error)
    if cause is None:
        return None
    number = _error_number(cause) or 0
    named = getattr(cause, "filename", None)
    if place is None and isinstance(named, str | Path):
        place = Path(named).absolute()
    cache = None if elsewhere else _cache_concerned(cause, place)
    if cache:
        place = place or cache.folder
        elsewhere = f"set {cache.variable} to move the cache of {cache.owner}"
    elif place and not elsewhere and _is_temporary(place):
        elsewhere = "set TMPDIR to move temporary files"
    if number == errno.EACCES and not elsewhere:
        return None  # this may as well be a file that cannot be read

    failure = f"Cannot write {place or 'the output'}: {os.strerror(number)}."
    if number in READ_ONLY:
        return UserError(f"{failure} Use a disk that can be written to: {elsewhere or 'choose another path'}.")
    alternative = f", or {elsewhere}" if elsewhere else ""
    return UserError(
        f"{failure} Make room on that disk{alternative}. Finished work is kept, and the same command continues."
    )
