"""Noticing that shards, or the class list beside them, have changed since they were indexed."""

from pathlib import Path

from swinvit.console import say
from swinvit.data.classes import class_lists_beside, list_digest, lists_digest, read_classes
from swinvit.data.dataset import Dataset, Shard
from swinvit.data.remote.addresses import is_remote, redact
from swinvit.data.shards.indexing import all_stamped, scan
from swinvit.data.shards.manifest import MANIFEST, class_origin_of, fields_of
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.processes import parallel_map

MAX_FETCHED_TO_CHECK = 2 << 30  # of remote shards that have no version to go by
REMEDY = "Restore it, or run `swinvit index` on the data again."


class OutdatedIndex(UserError):
    pass


def changed_class_list(dataset: Dataset, folder: Path) -> Path | None:
    """Returns the list beside the shards, if it no longer says what the index took from it."""
    origin = class_origin_of(folder)
    addresses = [shard.address for shard in dataset.shards]
    paths = [path for path in dict.fromkeys(class_lists_beside(addresses)) if path]
    if not paths or (origin and origin.given is not None):
        return None
    newest = max(paths, key=lambda path: path.stat().st_mtime_ns)
    if origin:
        return newest if lists_digest(addresses) != origin.lists_digest else None
    if len(set(map(list_digest, paths))) > 1:
        return paths[1]  # version 1 took the first list for all shards
    # Version 1 does not say where its names came from, so only a list that was written after it can outdate it.
    is_later = newest.stat().st_mtime_ns > (folder / MANIFEST).stat().st_mtime_ns
    if not (dataset.classes and is_later):
        return None
    if list_digest(newest) == digest(dataset.classes) or read_classes(newest, unique=False) == dataset.classes:
        return None
    return newest


def _in_doubt(dataset: Dataset, now: list[Shard]) -> list[Shard]:
    """Returns the shards that have their old size, but of which only reading can tell whether they are the same."""
    touched = []
    unversioned = []
    for old, new in zip(dataset.shards, now):
        if is_remote(old.address) and not (old.version and new.version):
            unversioned.append(old)
        elif old != new:
            touched.append(old)
    if touched:
        say(f"Checking {len(touched):,} shards of {dataset.name} whose times changed; `swinvit index` spares this.")
    if sum(shard.size for shard in unversioned) <= MAX_FETCHED_TO_CHECK:
        return touched + unversioned
    say(f"{dataset.name} has no ETags to check. If you replace any of its shards, run `swinvit index` on it again.")
    return touched


def check_unchanged(dataset: Dataset, folder: Path, patience_minutes: float) -> None:
    """A shard of the old size with a new time may just have been copied, so it is scanned again to tell."""
    fields = fields_of(folder)

    def differs(old: Shard) -> bool:
        new, found = scan(old, fields, patience_minutes)
        images_differ = bool(old.images and new.images) and old.images != new.images
        return found.digest != old.digest or images_differ

    if path := changed_class_list(dataset, folder):
        raise OutdatedIndex(f"{path} has changed since {dataset.name} was indexed. {REMEDY}")
    now = all_stamped(dataset.shards, patience_minutes)
    changed = [old for old, new in zip(dataset.shards, now) if old.size != new.size]
    if changed:
        scan(changed[0], fields, patience_minutes)  # a cut tar has a better message of its own
    elif doubtful := _in_doubt(dataset, now):
        verdicts = parallel_map(differs, doubtful, "Checking shards")
        changed = [shard for shard, has_changed in zip(doubtful, verdicts) if has_changed]
    if changed:
        name = redact(changed[0].address)
        raise OutdatedIndex(f"{name} has changed since it was indexed ({len(changed)} shards have). {REMEDY}")
