"""The node-local cache that holds remote and staged shards."""

import json
import os
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from swinvit.data.dataset import Shard
from swinvit.data.remote.addresses import is_remote, redact
from swinvit.data.remote.download import PATIENCE_MINUTES, download, leave_if_exiting
from swinvit.disks import explain
from swinvit.errors import Outage, UserError
from swinvit.files import checksum, digest, locked, write_json
from swinvit.outputs import HEX_NAME
from swinvit.recipe.schema import Data

ELSEWHERE = "move the shard cache with data.cache_dir or TMPDIR, and keep data.cache_gb within the room there"
ABANDONED_SECONDS = 3600  # a download that has not been written to for this long may be evicted


class _Held(NamedTuple):
    """A file in the cache. These sort from the least recently read."""

    read_at: float
    size: int
    path: Path

    @property
    def is_in_flight(self) -> bool:
        return self.path.suffix == ".shardpart" and time.time() - self.read_at < ABANDONED_SECONDS


class _LastFailure:
    """Tells those who queued for a shard that fetching it failed, so that they do not each wait as long again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.before_queueing = self._read()

    def _read(self) -> str | None:
        return self.path.read_text() if os.path.exists(self.path) else None

    def record(self, error: Outage | UserError) -> None:
        write_json(self.path, {"id": uuid.uuid4().hex, "outage": isinstance(error, Outage), "message": str(error)})

    def raise_if_new(self) -> None:
        text = self._read()
        if text and text != self.before_queueing:
            failure = json.loads(text)
            kind = Outage if failure["outage"] else UserError
            raise kind(failure["message"])


@dataclass(frozen=True)
class ShardCache:
    """Whole shards, shared by the ranks and workers of a node. The least recently read go first."""

    folder: Path
    max_bytes: int
    stage: bool = False
    patience_minutes: float = PATIENCE_MINUTES

    @classmethod
    def of(cls, data: Data) -> "ShardCache":
        folder = Path(data.cache_dir or f"{tempfile.gettempdir()}/swinvit-shards-{os.getuid()}").expanduser()
        return cls(folder, int(data.cache_gb * 1e9), data.stage, data.patience_minutes)

    def serves(self, shard: Shard) -> bool:
        return self.stage or is_remote(shard.address)

    def _held(self) -> list[_Held]:
        held = []
        for path in self.folder.glob(f"{HEX_NAME}-[0-9]*.shard*"):
            with suppress(FileNotFoundError):
                # A download counts at its full size, which is in its name: <digest>-<size>.shard
                stem = path.name.partition(".")[0]
                size = int(stem.split("-")[1])
                held.append(_Held(path.stat().st_mtime, size, path))
        return held

    def _reserve(self, partial: Path, size: int) -> None:
        with locked(self.folder / ".swinvit-shards.lock"):
            held = self._held()
            used = sum(file.size for file in held if file.path != partial)
            for file in sorted(held):
                if used + size > self.max_bytes and not file.is_in_flight:
                    file.path.unlink(missing_ok=True)
                    used -= file.size
            partial.touch()

    def open(self, shard: Shard) -> int:
        """Returns a descriptor, which stays good even if the shard is evicted."""
        if shard.size > self.max_bytes:
            raise UserError(f"{shard.name} is larger than the cache. Raise data.cache_gb above {shard.size / 1e9:.3g}.")
        try:
            descriptor = self._open(shard)
        except OSError as error:
            if explanation := explain(error, self.folder, ELSEWHERE):
                raise explanation from None
            raise
        os.utime(descriptor)
        return descriptor

    def _open(self, shard: Shard) -> int:
        # Tars within an outer one, which is always local, share its copy.
        version = (shard.digest, shard.checksum) if is_remote(shard.address) else os.stat(shard.address).st_mtime_ns
        path = self.folder / f"{digest(shard.address, version)}-{shard.size}.shard"
        with suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        failure = _LastFailure(path.with_suffix(".failure"))
        with locked(path.with_suffix(".lock"), while_waiting=leave_if_exiting):
            with suppress(FileNotFoundError):
                return os.open(path, os.O_RDONLY)
            failure.raise_if_new()
            try:
                return self._fetch(shard, path)
            except (Outage, UserError) as error:
                failure.record(error)
                raise

    def _fetch(self, shard: Shard, path: Path) -> int:
        partial = path.with_suffix(".shardpart")
        self._reserve(partial, shard.size)
        try:
            download(shard.address, partial, shard.size, self.patience_minutes)
            if shard.checksum and is_remote(shard.address) and checksum(partial) != shard.checksum:
                raise UserError(
                    f"{redact(shard.address)} has changed since it was indexed. "
                    "Restore it, or run `swinvit index` on the data again."
                )
            descriptor = os.open(partial, os.O_RDONLY)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return descriptor
