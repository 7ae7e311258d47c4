"""The plain formats that stages exchange, and locks and checksums on files."""

import csv
import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import xxhash

from swinvit.disks import writing
from swinvit.errors import UserError
from swinvit.partials import atomic

MAX_LIST_BYTES = 4 << 30
CHECKSUM_BLOCK_BYTES = 1 << 20
SHIPPED_FOLDERS = ("configs", "examples", "launch", "pipelines", "slurm")
# A spreadsheet runs text that begins so as a formula. The apostrophe, which prevents that, needs escaping too.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
LOCK_POLL_SECONDS = 0.02
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # Lustre mounted without flock, NFS without its lock daemon


def shipped(folder: str) -> Path:
    """Returns where one of SHIPPED_FOLDERS is: inside an installed wheel, or at the top of a checkout."""
    package = Path(__file__).parent
    if (package / "shipped").is_dir():
        return package / "shipped" / folder
    return package.parent / folder


def copy_shipped(target: Path) -> tuple[int, int]:
    """Returns how many files were copied, and how many were already there and left alone."""
    sources = [file for name in SHIPPED_FOLDERS for file in shipped(name).glob("*.*")]
    missing = [file for file in sources if not (target / file.parent.name / file.name).exists()]
    for file in missing:
        (target / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target / file.parent.name)
    return len(missing), len(sources) - len(missing)


@contextmanager
def locked(path: Path, while_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds the lock on a file. The kernel frees that of a killed process. `while_waiting` may raise to give up.

    Some shared disks have no locks. There nobody waits, so work on them must also be divided in a way that needs none.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        while not _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
            while_waiting()
            time.sleep(LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            _flock(file, fcntl.LOCK_UN)  # closing would not free it while a forked child has the file open


def _flock(file: TextIO, operation: int) -> bool:
    """Returns False if another holds the lock."""
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise
    return True


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for row in rows:
            cells = []
            for cell in row:
                is_formula = isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
                cells.append(f"'{cell}" if is_formula else cell)
            writer.writerow(cells)


def read_json(path: Path, version: int | None = None) -> Any:
    """With `version`, the file must be an object that some swinvit up to that format version wrote."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path} as JSON: {error}. Restore the file or write it again.") from None
    if version is not None:
        found = value.get("version") if isinstance(value, dict) else None
        if not isinstance(found, int):
            raise UserError(f"{path} has no format version, so swinvit did not write it. Check the path.")
        if found > version:
            raise NewerFormat(f"{path} has format version {found}; this swinvit reads up to {version}. Upgrade it.")
    return value


class NewerFormat(UserError):
    """Not damage: the file must be left as it is."""


def append_record(path: Path, record: dict[str, Any]) -> None:
    with writing(path), path.open("a+b") as file:
        line = json.dumps(record).encode() + b"\n"
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line  # a kill cut the last line short
        file.write(line)


def read_records(path: Path) -> list[dict[str, Any]]:
    """Returns the objects of a JSON-lines log, less any line that a kill cut short."""
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            records.append(json.loads(line))
    return records


def read_text(path: Path, max_bytes: int = MAX_LIST_BYTES, errors: str = "strict") -> str:
    """Reads a file that a person wrote."""
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than the limit of {max_bytes >> 20} MB. Is it the right file?")
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the numbered lines that hold anything, without the space around them."""
    lines = map(str.strip, read_text(path).split("\n"))
    return [(number, line) for number, line in enumerate(lines, start=1) if line]


def digest(*parts: object) -> str:
    """Returns a short hash of JSON values and buffers, for telling whether an input has changed."""
    state = xxhash.xxh3_64()
    for part in parts:
        if isinstance(part, bytes | memoryview):
            state.update(part)
        else:
            state.update(json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()


def checksum(path: Path) -> str:
    state = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            state.update(block)
    return state.hexdigest()
