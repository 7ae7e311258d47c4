"""Making and finding the index of a set of shards, and noticing when they have changed since."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from swinvit.console import say
from swinvit.data.addresses import is_remote, redact, shard_name
from swinvit.data.classes import CLASS_FILES, read_classes
from swinvit.data.dataset import Dataset, Shard
from swinvit.data.download import PATIENCE_MINUTES, download
from swinvit.data.index import MANIFEST, merge_parts, part_head, write_part
from swinvit.data.scan import Scan, inner_tars, scan_shard
from swinvit.disks import cache_home, writing
from swinvit.errors import UserError
from swinvit.files import digest, read_json, remove
from swinvit.processes import ArrayTask, parallel_map

MAX_OUTER_TARS = 16


def places(addresses: Sequence[str], label_field: str | None) -> list[Path]:
    """Where these shards' index may be: beside them, or in the user's cache."""
    found = [
        cache_home() / "index" / digest([a if a.startswith("pipe:") else redact(a) for a in addresses], label_field)
    ]
    parents = {os.path.dirname(address) for address in addresses}
    if len(parents) == 1 and not is_remote(addresses[0]):
        name = digest([os.path.basename(address) for address in addresses], label_field)
        found.insert(0, Path(parents.pop()) / ".swinvit-index" / name)
    return found


def default_place(addresses: Sequence[str], label_field: str | None) -> Path:
    *beside, cached = places(addresses, label_field)
    writable = beside and os.access(folder := beside[0].parents[1], os.W_OK) and folder.stat().st_mode & 0o222
    return beside[0] if writable else cached


def list_shards(addresses: Sequence[str], only: Sequence[str] | None = None) -> list[Shard]:
    """The shards of a data set, where an outer tar stands for the tars in it. `only` picks some of its addresses."""
    may_be_outer = len(addresses) <= MAX_OUTER_TARS
    shards = []
    for address in addresses if only is None else only:
        shard = Shard(address, shard_name(address))
        inner = inner_tars(shard) if may_be_outer and not is_remote(address) else []
        shards += inner or [shard]
    return shards


def classes_beside(address: str) -> list[str] | None:
    """`pack` leaves its class list beside the shards, and CLIP_benchmark one folder up."""
    folder = Path(address).parent
    lists = [folder / name for name in CLASS_FILES] + [folder.parent / "classnames.txt"]
    return next((read_classes(path, unique=False) for path in lists if not is_remote(address) and path.exists()), None)


def _stamped(shard: Shard, path: str) -> Shard:
    try:
        status = os.stat(path)
    except OSError as error:
        raise UserError(f"Cannot open the shard {path}: {error.strerror}. Restore it, or index the rest.") from None
    return replace(shard, size=status.st_size, mtime_ns=status.st_mtime_ns if path == shard.address else 0)


def scan(shard: Shard, label_field: str | None, patience_minutes: float = PATIENCE_MINUTES) -> tuple[Shard, Scan]:
    if not is_remote(shard.address):
        return _stamped(shard, shard.address), scan_shard(shard, shard.address, label_field)
    with tempfile.NamedTemporaryFile(prefix="swinvit-") as copy:
        with writing(Path(copy.name)):
            download(shard.address, Path(copy.name), patience_minutes=patience_minutes)
        return _stamped(shard, copy.name), scan_shard(shard, copy.name, label_field)


def _parts_folder(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.parts")


def scan_to_parts(
    shards: Sequence[Shard], folder: Path, label_field: str | None, patience_minutes: float = PATIENCE_MINUTES
) -> list[Path]:
    """Each shard's part of the index that is to be at `folder`. Parts that earlier calls wrote are kept."""
    parts = [_parts_folder(folder) / digest(shard.address, shard.span, label_field) for shard in shards]

    def scan_unless_done(number: int) -> None:
        shard, part = shards[number], parts[number]
        if part.exists():
            then = replace(shard, **part_head(part)["shard"])
            if is_remote(shard.address) or _stamped(then, shard.address) == then:
                return
        write_part(part, *scan(shard, label_field, patience_minutes))

    list(parallel_map(scan_unless_done, range(len(shards)), "Indexing shards"))
    return parts


def build_index(
    addresses: Sequence[str],
    folder: Path,
    label_field: str | None = None,
    classes: list[str] | None = None,
    task: ArrayTask | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> None:
    """Scans what an earlier, killed call left unscanned, and merges. An array's `task` only scans its share."""
    folder = folder.absolute()
    if folder.exists() and not (folder / MANIFEST).exists() and any(folder.iterdir()):
        raise UserError(f"{folder} holds something other than an index. Choose a new folder for it.")
    shards = (task or ArrayTask()).share(list_shards(addresses))
    parts = scan_to_parts(shards, folder, label_field, patience_minutes)
    if task is None:
        merge_parts(shards, parts, folder, classes or classes_beside(addresses[0]), label_field)
        remove(_parts_folder(folder))


def check_unchanged(dataset: Dataset, folder: Path) -> None:
    """A shard of the old size with a new time may just have been copied, so it is scanned again to tell."""
    local = [shard for shard in dataset.shards if not is_remote(shard.address)]
    with ThreadPoolExecutor(16) as pool:  # a stat is slow on a shared disk
        now = list(pool.map(lambda shard: _stamped(shard, shard.address), local))
    changed = [old for old, new in zip(local, now) if old.size != new.size]
    touched = [old for old, new in zip(local, now) if old.mtime_ns != new.mtime_ns]
    if touched and not changed:
        label_field = read_json(folder / MANIFEST)["label_field"]
        say(f"Checking {len(touched):,} shards of {dataset.name} whose times changed; `swinvit index` spares this.")
        digests = parallel_map(lambda shard: scan(shard, label_field)[1].digest, touched, "Checking shards")
        changed = [shard for shard, found in zip(touched, digests) if found != shard.digest]
    if changed:
        scan(changed[0], None)  # a cut tar has a better message of its own
        raise UserError(
            f"{changed[0].address} has changed since it was indexed ({len(changed)} shards have). "
            "Restore it, or run `swinvit index` on the data again."
        )
