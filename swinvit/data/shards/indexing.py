"""Making and finding the index of a set of shards."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import xxhash

from swinvit.data.dataset import Shard, digest_of_images
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import is_remote, shard_name, without_secrets
from swinvit.data.remote.download import PATIENCE_MINUTES, download, probe
from swinvit.data.shards.contents import THREADS
from swinvit.data.shards.index import INDEX, PARTS
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import part_head, write_part
from swinvit.data.shards.scan import Scan, inner_tars, scan_shard
from swinvit.disks import cache_home
from swinvit.errors import UserError
from swinvit.files import checksum, digest
from swinvit.outputs import Output
from swinvit.partials import remove, scratch_folder
from swinvit.processes import ArrayTask, parallel_map

MAX_OUTER_TARS = 16  # more files than this are taken for plain shards, without a look inside
_WRITE_BITS = 0o222


def places(addresses: Sequence[str], fields: Fields) -> list[Path]:
    """Returns where these shards' index may be: beside them if they share a folder, and last in the user's cache."""
    found = [cache_home() / "index" / digest(list(map(without_secrets, addresses)), *fields.key())]
    parents = {os.path.dirname(address) for address in addresses}
    if len(parents) == 1 and not is_remote(addresses[0]):
        name = digest([os.path.basename(address) for address in addresses], *fields.key())
        found.insert(0, Path(parents.pop()) / ".swinvit-index" / name)
    return found


def _is_writable(folder: Path) -> bool:
    """The mode counts too, since root may write to a folder that is meant to be read-only."""
    return os.access(folder, os.W_OK) and bool(folder.stat().st_mode & _WRITE_BITS)


def default_place(addresses: Sequence[str], fields: Fields) -> Path:
    *beside, cached = places(addresses, fields)
    if beside and _is_writable(beside[0].parents[1]):  # the shards' folder
        return beside[0]
    return cached


def list_shards(addresses: Sequence[str], only: Sequence[str] | None = None) -> list[Shard]:
    """The shards of a data set, where an outer tar stands for the tars in it. `only` picks some of its addresses."""
    may_be_outer = len(addresses) <= MAX_OUTER_TARS
    chosen = addresses if only is None else only
    shards = []
    for address in chosen:
        shard = Shard(address, shard_name(address))
        inner = inner_tars(shard) if may_be_outer and not is_remote(address) else []
        shards += inner or [shard]
    return shards


def stamped(shard: Shard, patience_minutes: float = PATIENCE_MINUTES) -> Shard:
    """The shard with the size and the time or version that it has now, as far as those can be had."""
    if is_remote(shard.address):
        now = probe(shard.address, patience_minutes, indexed=shard.size > 0)
        size = shard.size if now.size is None else now.size
        return replace(shard, size=size, version=now.version or "")
    try:
        status = os.stat(shard.address)
    except OSError as error:
        message = f"Cannot open the shard {shard.address}: {error.strerror}. Restore it, or index the rest."
        raise UserError(message) from None
    return replace(shard, size=status.st_size, mtime_ns=status.st_mtime_ns)


def all_stamped(shards: Sequence[Shard], patience_minutes: float) -> list[Shard]:
    pool = ThreadPoolExecutor(THREADS)
    try:
        return list(pool.map(lambda shard: stamped(shard, patience_minutes), shards))
    finally:
        pool.shutdown(cancel_futures=True)


def stamps_of(addresses: Sequence[str], patience_minutes: float = PATIENCE_MINUTES) -> list[tuple[int, int, str]]:
    shards = all_stamped([Shard(address, shard_name(address)) for address in addresses], patience_minutes)
    return [(shard.size, shard.mtime_ns, shard.version) for shard in shards]


def scan(shard: Shard, fields: Fields, patience_minutes: float = PATIENCE_MINUTES) -> tuple[Shard, Scan]:
    """A remote shard has to be fetched whole, so its bytes are checksummed too."""
    shard = stamped(Shard(shard.address, shard.name, span=shard.span), patience_minutes)
    if not is_remote(shard.address):
        return shard, scan_shard(shard, shard.address, fields)
    with scratch_folder(Path(tempfile.gettempdir())) as scratch:
        copy = scratch / "shard"
        download(shard.address, copy, patience_minutes=patience_minutes)
        found = scan_shard(shard, str(copy), fields)
        with copy.open("rb") as file:
            images = (os.pread(file.fileno(), size, offset) for offset, _, size, _ in found.rows)
            contents = digest_of_images(list(map(xxhash.xxh3_64_intdigest, images)))
        return replace(shard, size=copy.stat().st_size, images=contents, checksum=checksum(copy)), found


def scan_to_parts(
    shards: Sequence[Shard], work: Path, fields: Fields, patience_minutes: float = PATIENCE_MINUTES
) -> list[Path]:
    """Each shard's part of an index. A part that an earlier call left in `work` is kept if its shard is unchanged."""
    parts = [work / digest(shard.address, shard.span, *fields.key()) for shard in shards]

    def scan_unless_done(number: int) -> None:
        shard = shards[number]
        part = parts[number]
        if part.exists():
            as_scanned = part_head(part).shard.added_to(shard)
            if stamped(as_scanned, patience_minutes) == as_scanned:
                return
        shard, found = scan(shard, fields, patience_minutes)
        write_part(part, shard, found)

    list(parallel_map(scan_unless_done, range(len(shards)), "Indexing shards"))
    return parts


def build_index(
    addresses: Sequence[str],
    folder: Path,
    fields: Fields = Fields(),
    classes: list[str] | None = None,
    task: ArrayTask | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
    work: Path | None = None,
) -> None:
    """Scans what an earlier, killed call left unscanned, and merges. An array's `task` only scans its share.

    Without `classes`, the list beside the shards names the labels.
    """
    folder = folder.absolute()
    Output(folder, INDEX).reserve()
    work = work or folder / PARTS
    shards = (task or ArrayTask()).share(list_shards(addresses))
    parts = scan_to_parts(shards, work, fields, patience_minutes)
    if task is None:
        merge_parts(shards, parts, folder, classes, fields, classes_given=classes is not None)
        remove(work)
