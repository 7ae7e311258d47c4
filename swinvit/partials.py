"""Files that appear whole or not at all, and finding what a killed writer left of them."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from swinvit.disks import writing

SCRATCH = "swinvit-scratch"
SILENCE_SECONDS = 60  # after which a writer on another machine is taken to be dead
_PARTIAL = re.compile(r"\.(?P<name>.+)\.((?P<machine>[0-9a-f]{8})-(?P<pid>\d+)-)?[0-9a-f]{8}\.partial")


def _machine() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _hidden_name(beside: Path, shown: Path) -> Iterator[Path]:
    """Yields a name that tells who its writer is. A failure of the disk names `shown` in place of it."""
    writer = f"{_machine()}-{os.getpid()}"
    unique = uuid.uuid4().hex[:8]
    partial = beside.with_name(f".{beside.name}.{writer}-{unique}.partial")
    with writing(shown, partial):
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
        finally:
            if os.path.lexists(partial):  # on a read-only disk, even deleting nothing is an error
                remove(partial)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write a file or a new folder at, and renames it to `path` if all went well."""
    with _hidden_name(path, path) as partial:
        yield partial
        os.replace(partial, path)


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder that is deleted afterwards, or after a kill by the next one in the same place."""
    for partial, _ in abandoned_partials(parent.glob(f".{SCRATCH}.*.partial")):
        remove(partial)
    with _hidden_name(parent / SCRATCH, parent) as folder:
        folder.mkdir()
        yield folder


def _is_being_written(path: Path, machine: str | None, pid: str | None) -> bool:
    if pid is None:
        return False
    if machine != _machine():
        return time.time() - path.lstat().st_mtime < SILENCE_SECONDS
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def abandoned_partials(paths: Iterable[Path]) -> list[tuple[Path, str]]:
    """Returns the paths that a dead writer left, each with the name that it was to get."""
    found = []
    for path in paths:
        with suppress(FileNotFoundError):
            parts = _PARTIAL.fullmatch(path.name)
            if parts and not _is_being_written(path, parts["machine"], parts["pid"]):
                found.append((path, parts["name"]))
    return found


def remove_partials(folder: Path) -> None:
    """Deletes all unfinished files. Only for a folder that is wholly ours, and that nobody else is writing to."""
    for partial in folder.glob(".*.partial"):
        remove(partial)
