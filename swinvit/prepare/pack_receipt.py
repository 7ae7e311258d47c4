"""pack.json: what a folder was packed from, so that it is never passed off as a pack of anything else."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NotRequired, TypedDict

from swinvit.data.classes import class_list_beside, lists_digest
from swinvit.data.dataset import Dataset
from swinvit.data.remote.addresses import is_remote
from swinvit.data.shards.contents import Contents, version_of
from swinvit.data.shards.indexing import stamps_of
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.seekable import needs_copy
from swinvit.data.sources.opening import existing_index, open_source
from swinvit.data.sources.source import PACKED_INDEX, PACKING, Source, is_packed
from swinvit.data.split_names import VAL
from swinvit.errors import UserError
from swinvit.files import digest, locked, read_json, read_text, write_json
from swinvit.outputs import Format, Output
from swinvit.prepare.pack_plan import PackOptions

VERSION = 1
RECEIPT = "pack.json"
CLASSES = "classes.txt"
LISTS = (CLASSES, "_info.json")
RESERVED = ("*.tar", PACKED_INDEX, PACKING)  # any other tar would be taken for a shard by those who glob


class Stored(TypedDict):
    """What pack.json holds."""

    version: int
    request: dict[str, object]  # the options, and a digest of the source's address
    # These are added once the shards are written.
    stamp: NotRequired[str]
    source_version: NotRequired[str]
    lists: NotRequired[str]
    contents: NotRequired[str]  # only older receipts have it, in their place


def _recognise(folder: Path) -> list[str]:
    """Returns the names that are a pack's own. A held-out split's receipt is in the folder above it."""
    receipt = folder / RECEIPT
    if folder.name == VAL and not receipt.exists():
        receipt = folder.parent / RECEIPT
    if not read_json(receipt, VERSION)["request"]["source"]:
        return []
    return [RECEIPT, *LISTS, *RESERVED, VAL]


def pack_output(folder: Path, inner_splits: Sequence[str] = ()) -> Output:
    reserved = (*RESERVED, *inner_splits)
    return Output(folder, Format("pack", (RECEIPT, *LISTS), reserved, _recognise))


def source_stamp(source: Source, opened: Dataset | None, patience_minutes: float) -> str:
    """Returns what changes when the source may have. Shards need not be `opened` for it, which can take hours."""
    if opened is not None and not opened.shards:
        return digest(opened.fingerprint, opened.file_stamps["mtime_ns"].tobytes())
    if opened is not None:
        return digest(opened.fingerprint, Contents(Reader(opened)).stamps)
    assert source.shards
    return digest(stamps_of(source.shards, patience_minutes), lists_digest(source.shards))


def is_read_in_place(source: Source) -> bool:
    """Returns whether it opens as it is, with no copying or scanning first."""
    if not source.shards:
        return True
    return existing_index(source) is not None and not is_remote(source.shards[0])


def _digest_of_list(path: Path) -> str:
    lines = (line.strip() for line in read_text(path, errors="surrogateescape").split("\n"))
    return digest(list(filter(None, lines)))


class Receipt:
    """Making one claims the folder for this source and these options."""

    def __init__(self, output: Output, source: Source, options: PackOptions) -> None:
        self.output = output
        self.source = source
        self.path = output.folder / RECEIPT
        named_lists = [options.classes, options.keep_classes, *(options.exclude or [])]
        self.list_paths = [Path(path) for path in named_lists if path]
        self.lists = digest(list(map(_digest_of_list, self.list_paths)))
        address = source.shards or str(source.index or source.files or source.name)
        request = asdict(options) | {"source": digest(address)}
        if not self.path.exists():
            output.reserve()
            with locked(output.folder / PACKING / "claim.lock"):
                if not self.path.exists():  # another task of the array may have just written it
                    self._write({"version": VERSION, "request": request})
        self.stored: Stored = read_json(self.path, VERSION)
        earlier = {"block_maps": options.block_maps} | self.stored["request"]  # an older pack had no such choice
        changed = [name for name in request if earlier.get(name) != request[name]]
        if changed == ["source"] and "source_version" in self.stored and is_packed(output.folder):
            changed = []  # it may only have moved, which `require_unchanged` can tell
        if changed:
            raise UserError(
                f"{output.folder} was packed with another {', '.join(changed)}. Choose a new folder, or delete it."
            )

    def _write(self, stored: Stored) -> None:
        with self.output.replacing(RECEIPT) as new:
            write_json(new / RECEIPT, stored)

    @contextmanager
    def released_if_refused(self) -> Iterator[None]:
        """A source that was not understood leaves the folder free for the command with the option that it lacked."""
        try:
            yield
        except UserError as error:
            is_of_the_disk = isinstance(error.__context__, OSError)
            if not (is_of_the_disk or any(self.output.folder.glob("*.tar"))):
                self.path.unlink(missing_ok=True)
            raise

    def finish(self, stamp: str, dataset: Dataset) -> None:
        self._write(self.stored | {"stamp": stamp, "source_version": version_of(dataset), "lists": self.lists})

    def _has_the_same_source(self, stamp: str, opened: Dataset | None) -> bool:
        if self.stored["stamp"] == stamp:
            return True
        if opened is None and any(map(needs_copy, self.source.shards or [])):
            return False  # only decompressing or fetching all of it again could tell
        return version_of(opened or open_source(self.source)) == self.stored["source_version"]

    def _is_newer_than_its_source(self, opened: Dataset | None) -> bool:
        """A receipt without stamps has only its own time to stand for them."""
        shards = self.source.shards or []
        local = [Path(address) for address in shards if not is_remote(address)]
        paths = [*local, *self.list_paths]
        if shards:
            contents = digest([path.stat().st_size for path in local])
            if class_list := class_list_beside(shards[0]):
                paths.append(class_list)
        else:
            contents = (opened or open_source(self.source)).fingerprint
        times = [path.stat().st_mtime_ns for path in paths]
        if opened:
            times.append(int(opened.file_stamps["mtime_ns"].max(initial=0)))
        has_the_same_contents = self.stored.get("contents") in (None, contents)
        return has_the_same_contents and max(times, default=0) <= self.path.stat().st_mtime_ns

    def _what_has_changed(self, stamp: str, opened: Dataset | None) -> str | None:
        if "stamp" not in self.stored:
            return None if self._is_newer_than_its_source(opened) else f"{self.source.name} or a class list"
        if self.stored["lists"] != self.lists:
            return " or ".join(map(str, self.list_paths))
        return None if self._has_the_same_source(stamp, opened) else self.source.name

    def require_unchanged(self, stamp: str, opened: Dataset | None) -> None:
        if what := self._what_has_changed(stamp, opened):
            raise UserError(
                f"{what} has changed since it was packed into {self.output.folder}. Pack into a new folder."
            )
