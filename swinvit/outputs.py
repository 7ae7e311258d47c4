"""The one place that decides whether a path is swinvit's to replace.

A folder that a command writes to has a hidden record, to which the command adds the names that it reserves and the
checksum of each file that it writes. Anything else in the folder is left as it is, and a clash is refused.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import append_record, checksum, read_records
from swinvit.partials import SCRATCH, abandoned_partials, remove, scratch_folder

VERSION = 1
RECORD = ".swinvit-files.jsonl"
HEX_NAME = "[0-9a-f]" * 16  # the pattern of a folder that is named by a digest


@dataclass(frozen=True)
class Format:
    """What one kind of output consists of, as glob patterns relative to its folder."""

    name: str
    files: tuple[str, ...] = ()  # written whole. The first vouches for the others, so it appears after them
    reserved: tuple[str, ...] = ()  # folders, logs and shards, which the command fills by itself
    # For a folder without a record, such as an earlier version's: the names and patterns that its contents vouch for.
    recognise: Callable[[Path], Iterable[str]] = lambda folder: ()


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


class Output:
    """Making one refuses any clash, so a command makes it before it does any work."""

    def __init__(self, folder: Path, format: Format) -> None:
        self.folder = folder
        self.format = format
        if os.path.lexists(folder) and not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Choose another place for the {format.name}.")
        self._refuse_clashes()

    def _entries(self) -> list[dict[str, Any]]:
        return [entry for entry in read_records(self.folder / RECORD) if entry.get("format") == self.format.name]

    def _record(self, entries: Iterable[dict[str, str]]) -> None:
        """This only appends, so that jobs on several nodes can share a record."""
        known = self._entries()
        for entry in entries:
            stamped = {"version": VERSION, "format": self.format.name, **entry}
            if stamped not in known:
                append_record(self.folder / RECORD, stamped)

    def _existing(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.folder.glob(pattern))]

    def _recognised(self) -> set[str]:
        try:
            return set(self.format.recognise(self.folder))
        except (UserError, OSError, LookupError, TypeError, ValueError, AttributeError):
            return set()  # it is something else that only has a familiar name

    def _refuse_clashes(self) -> None:
        found = {path.name: path for path in self._existing(self.format.files)}
        for pattern in self.format.reserved:
            if paths := [path for path in self._existing([pattern]) if not _is_empty_folder(path)]:
                found[pattern] = paths[0]
        known = {entry["name"] for entry in self._entries()}  # read last, as a writer records before it writes
        unknown = {name: path for name, path in found.items() if name not in known}
        recognised = self._recognised() if unknown else set()
        if clashes := [str(path) for name, path in unknown.items() if name not in recognised]:
            raise UserError(
                f"The {self.format.name} would clash with {', '.join(clashes)}, which swinvit did not write as part of "
                "one. Choose another place for it, or move what is in the way."
            )
        self._record(self._entry_for(name, path) for name, path in unknown.items())

    def _entry_for(self, name: str, path: Path) -> dict[str, str]:
        if name in self.format.reserved:
            return {"name": name}
        return {"name": name, "checksum": checksum(path)}

    def reserve(self) -> None:
        """Call this before anything is written under the reserved names."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._record({"name": pattern} for pattern in self.format.reserved)

    def _clear_partials_of(self, patterns: Iterable[str]) -> None:
        for partial, name in abandoned_partials(self.folder.glob(".*.partial")):
            if any(fnmatchcase(name, pattern) for pattern in (SCRATCH, *patterns)):
                remove(partial)

    def clear_litter(self) -> None:
        """Deletes the unfinished files of killed writers. Not for an array's task, whose siblings may be slow."""
        self._clear_partials_of([*self.format.files, *self.format.reserved])
        for folder in filter(Path.is_dir, self._existing(self.format.reserved)):
            for partial, _ in abandoned_partials(list(folder.rglob(".*.partial"))):
                remove(partial)

    def _save_if_edited(self, path: Path) -> None:
        """Someone's changes to one of our files are theirs, so the file is moved aside."""
        with suppress(FileNotFoundError):
            found = checksum(path)
            if any(entry["name"] == path.name and entry.get("checksum") == found for entry in self._entries()):
                return
            names = (path.with_name(f"{path.stem}.edited-{number}{path.suffix}") for number in count(1))
            kept = next(name for name in names if not os.path.lexists(name))
            path.rename(kept)
            warn(f"{path} has been changed since swinvit wrote it, so it is kept as {kept}.", every_rank=True)

    def delete(self, *patterns: str) -> None:
        for path in self._existing(patterns):
            self._save_if_edited(path)
            path.unlink(missing_ok=True)

    @contextmanager
    def replacing(self, *patterns: str) -> Iterator[Path]:
        """Yields a folder to write the new files in. They replace all of the format's, or those of these patterns."""
        self._clear_partials_of(self.format.files)
        with scratch_folder(self.folder) as scratch:
            yield scratch
            self._refuse_clashes()  # one may have appeared during the work
            new = {path.name: checksum(path) for path in sorted(scratch.iterdir())}
            self._record({"name": name, "checksum": value} for name, value in new.items())
            self._swap_in(scratch, new, self._existing(patterns or self.format.files))

    def _swap_in(self, scratch: Path, new: dict[str, str], old: list[Path]) -> None:
        """`new` has the checksum of each file in `scratch`, by name."""
        voucher = self.format.files[0]
        outdated = []
        for path in old:
            with suppress(FileNotFoundError):  # another job may be writing the same files
                if new.get(path.name) != checksum(path):
                    outdated.append(path)
        for path in outdated:
            self._save_if_edited(path)
            # A kill must not leave an old voucher beside new files.
            if path.name not in new or (path.name == voucher and len(new) > 1):
                path.unlink(missing_ok=True)
        for name in new:
            if name != voucher:
                os.replace(scratch / name, self.folder / name)
        if voucher in new:
            os.replace(scratch / voucher, self.folder / voucher)
