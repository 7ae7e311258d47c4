"""Fetching remote shards, and the node-local cache that holds them."""

import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from swinvit.data.addresses import is_pipe, is_remote, redact
from swinvit.data.dataset import Shard
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.recipe.schema import Data

RETRY_SECONDS = (0.2, 1.0, 5.0)


def _copy(address: str, path: Path) -> None:
    if is_pipe(address):
        with path.open("wb") as file:
            # Its messages are dropped because they may repeat its credentials.
            command = address.removeprefix("pipe:")
            status = subprocess.run(command, shell=True, stdout=file, stderr=subprocess.DEVNULL).returncode
        if status:
            raise OSError(f"the command ended with status {status}")
    elif not is_remote(address):
        shutil.copyfile(address, path)
    else:
        import fsspec

        # Not fsspec.open(): it reads `::` and `*` in an address as chains and globs.
        scheme = urlsplit(address).scheme
        options = {"client_kwargs": {"trust_env": True}} if scheme.startswith("http") else {}
        fsspec.filesystem(scheme, **options).get_file(address, str(path))


def _reason(error: Exception, address: str) -> str:
    parts = urlsplit(address)
    reason = f"{type(error).__name__}: {error}"
    for secret in (parts.query, parts.password, parts.username) if not is_pipe(address) else ():
        if secret and (secret in reason or unquote(secret) in reason):
            return f"{type(error).__name__} {getattr(error, 'status', '')}".strip()
    return redact(reason)


def download(address: str, path: Path, size: int | None = None) -> None:
    for pause in (*RETRY_SECONDS, None):
        try:
            _copy(address, path)
            if size in (None, path.stat().st_size):
                return
            reason = f"the index expects {size} bytes, so it was cut or has changed"
        except ImportError as error:
            raise UserError(f"Cannot fetch {redact(address)}: {error}.") from None
        except Exception as error:  # each storage library has its own
            reason = _reason(error, address)
        if pause:
            time.sleep(pause)
    offset = path.stat().st_size if path.exists() else 0
    raise UserError(f"Cannot fetch {redact(address)}; it stopped at offset {offset} ({reason}). Check the address.")


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:  # flock is sound here: the folder is local to the node
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class ShardCache:
    """Whole shards, shared by the ranks and workers of a node. The least recently read go first."""

    folder: Path
    max_bytes: int
    stage: bool = False

    @classmethod
    def of(cls, data: Data) -> "ShardCache":
        folder = Path(data.cache_dir or f"{tempfile.gettempdir()}/swinvit-shards-{os.getuid()}").expanduser()
        return cls(folder, int(data.cache_gb * 1e9), data.stage)

    def serves(self, shard: Shard) -> bool:
        return self.stage or is_remote(shard.address)

    def _reserve(self, partial: Path, size: int) -> None:
        with _locked(self.folder / "lock"):
            held = []
            for path in self.folder.glob("*.shard*"):
                with suppress(FileNotFoundError):
                    # A download counts at its full size, which is in its name.
                    held.append((path.stat().st_mtime, int(path.name.split(".")[0].split("-")[1]), path))
            used = sum(size for _, size, path in held if path != partial)
            for read_at, freed, path in sorted(held):
                in_flight = path.suffix == ".shardpart" and time.time() - read_at < 3600
                if used + size > self.max_bytes and not in_flight:
                    path.unlink(missing_ok=True)
                    used -= freed
            partial.touch()

    def open(self, shard: Shard) -> int:
        """A descriptor, which stays good even if the shard is evicted."""
        if shard.size > self.max_bytes:
            raise UserError(f"{shard.name} is larger than the cache. Raise data.cache_gb above {shard.size / 1e9:.3g}.")
        version = None if shard.span else shard.digest  # tars within an outer one share its copy
        name = f"{digest(shard.address, version, shard.mtime_ns)}-{shard.size}"
        path, partial = self.folder / f"{name}.shard", self.folder / f"{name}.shardpart"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(self.folder / f"{name}.lock"):
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except FileNotFoundError:
                self._reserve(partial, shard.size)
                try:
                    download(shard.address, partial, shard.size)
                    descriptor = os.open(partial, os.O_RDONLY)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
        os.utime(descriptor)
        return descriptor
