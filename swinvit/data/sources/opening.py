"""Opening whatever a user calls a data set."""

import os
from dataclasses import replace
from pathlib import Path

from swinvit.console import say
from swinvit.data.classes import classes_beside, read_classes, without_labels
from swinvit.data.dataset import Dataset
from swinvit.data.fields import NONE, Fields
from swinvit.data.remote.addresses import is_remote, shard_name
from swinvit.data.remote.download import PATIENCE_MINUTES
from swinvit.data.shards.index import read_index
from swinvit.data.shards.indexing import build_index, default_place, places
from swinvit.data.shards.manifest import MANIFEST, class_origin_of, fields_of, stored_addresses
from swinvit.data.shards.outdated import OutdatedIndex, changed_class_list, check_unchanged
from swinvit.data.shards.seekable import copies_of, make_copies
from swinvit.data.sources.folders import from_folder
from swinvit.data.sources.layouts.finding import find_source
from swinvit.data.sources.lists import from_list
from swinvit.data.sources.source import Source
from swinvit.data.sources.understanding import summary_of
from swinvit.data.split_names import TRAIN
from swinvit.disks import cache_home
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.partials import scratch_folder
from swinvit.processes import ArrayTask
from swinvit.recipe.schema import Address

MAX_BYTES_INDEXED_IN_PASSING = 50 << 30
MAX_BYTES_CONVERTED_IN_PASSING = 20 << 30  # of parquet files, whose copies go to the home folder
ASSUMED_REMOTE_BYTES = 1 << 30  # of a remote shard, so that no server has to be asked


def require_shards(source: Source) -> None:
    """The shards that a data file lists may have been deleted since."""
    for shard in source.shards or []:
        if not (is_remote(shard) or os.path.isfile(shard)):
            raise UserError(f"{source.name} lists {shard}, which does not exist. Restore it.")
    if source.shards == []:
        raise UserError(f"{source.name} lists no shard. Restore its list.")


def as_tars(source: Source) -> Source:
    """Local parquet files are converted once, into the cache. Any other source is returned as it is."""
    shards = source.shards or []
    if not shards or not all(shard.lower().endswith(".parquet") and not is_remote(shard) for shard in shards):
        return source
    stamps = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(os.stat, shards)]
    if sum(size for size, _, _ in stamps) > MAX_BYTES_CONVERTED_IN_PASSING:
        raise UserError(f"{source.name} is too large to convert in passing. Run: swinvit pack '{source.name}' OUT")
    folder = cache_home() / "tasks" / digest(shards, stamps, source.fields.key())
    copies = copies_of(shards, folder, source.fields)
    if len(copies) < len(shards):
        raise UserError(f"{source.name} has a .parquet file that is something else. Download it again.")
    if not all(copy.path.exists() for copy in copies):
        make_copies(copies, PATIENCE_MINUTES)
    return replace(source, shards=[str(copy.path) for copy in copies], fields=Fields())


def existing_index(source: Source) -> Path | None:
    if source.index:
        return source.index
    candidates = places(source.shards, source.fields) if source.shards else []
    return next((place for place in candidates if (place / MANIFEST).exists()), None)


def _read_checked(source: Source, index: Path, check: bool, patience_minutes: float) -> Dataset:
    dataset = read_index(index, source.name, source.shards, check)
    plain = [shard for shard in dataset.shards if not shard.span]
    if source.shards and [shard_name(shard.address) for shard in plain] != [shard.name for shard in plain]:
        raise UserError(f"{index} indexes other shards than {source.name}, or in another order. Index those.")
    if check:
        check_unchanged(dataset, index, patience_minutes)
    return dataset


def _index_in_passing(source: Source, classes: list[str] | None, patience_minutes: float) -> Path:
    assert source.shards
    size = sum(ASSUMED_REMOTE_BYTES if is_remote(shard) else os.path.getsize(shard) for shard in source.shards)
    if size > MAX_BYTES_INDEXED_IN_PASSING:
        raise UserError(f"{source.name} has no index yet, or an outdated one. Run: swinvit index '{source.name}'")
    index = places(source.shards, source.fields)[-1]
    say(f"Indexing {source.name} into {index}")
    with scratch_folder(index) as work:  # its own, since the tasks of an array may all get here at once
        build_index(source.shards, index, source.fields, classes, patience_minutes=patience_minutes, work=work)
    return index


def _given_classes(index: Path) -> list[str] | None:
    """Returns those that `swinvit index --classes` gave it. Version 1 does not say, so the list beside it tells."""
    if origin := class_origin_of(index):
        return origin.given
    addresses = [os.path.normpath(index / address) for address in stored_addresses(index)]
    dataset = read_index(index, str(index), addresses)
    follows_list = changed_class_list(dataset, index) or classes_beside(addresses[:1])[0] == dataset.classes
    return None if follows_list else dataset.classes


def _open_files(source: Source) -> Dataset:
    if source.listing:
        dataset = source.listing()
    elif source.files and source.files.is_file():
        dataset = from_list(source.files, source.fields, source.as_it_is, source.keeps_missing)
    else:
        assert source.files
        dataset = from_folder(source.files, source.keeps_missing)
    return without_labels(dataset) if source.fields.label == NONE else dataset


def _open_shards(source: Source, index: Path | None, check: bool, patience_minutes: float) -> Dataset:
    """An outdated index in the cache is made anew. One that the user has put somewhere is refused."""
    index = index or existing_index(source) or _index_in_passing(source, None, patience_minutes)
    try:
        return _read_checked(source, index, check, patience_minutes)
    except OutdatedIndex:
        if not source.shards or index != places(source.shards, source.fields)[-1]:
            raise
    _index_in_passing(source, _given_classes(index), patience_minutes)
    return _read_checked(source, index, check=False, patience_minutes=patience_minutes)


def open_source(
    source: Source, index: Path | None = None, check: bool = True, patience_minutes: float = PATIENCE_MINUTES
) -> Dataset:
    """`patience_minutes` is for remote shards that have to be indexed first."""
    if source.files or source.listing:
        dataset = _open_files(source)
    else:
        if check:
            require_shards(source)
        dataset = _open_shards(as_tars(source), index, check, patience_minutes)
    if source.relabel:
        dataset = source.relabel(dataset)
    return replace(dataset, doubt=None) if source.is_confirmed or source.as_it_is else dataset


def open_dataset(address: Address, role: str = TRAIN, fields: Fields = Fields()) -> Dataset:
    return open_source(find_source(address, role, fields))


def index_source(
    address: str,
    out: Path | None,
    fields: Fields,
    class_list: Path | None,
    task: ArrayTask | None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> dict[str, object] | None:
    """Indexes afresh, and says what was found. An array's `task` only scans its share."""
    source = find_source(address, TRAIN, fields)
    classes = read_classes(class_list) if class_list else None
    if source.files or source.listing:
        raise UserError(f"{source.name} holds no shards. Images are read as they lie, or `swinvit pack` makes shards.")
    require_shards(source)
    shards = source.shards
    fields = source.fields
    if source.index:
        if not shards:
            indexed = read_index(source.index, source.name).shards
            shards = list(dict.fromkeys(shard.address for shard in indexed))
        classes = classes or _given_classes(source.index)
        fields = replace(fields_of(source.index), usual_names_only=False)
    assert shards
    folder = out or source.index or default_place(shards, fields)
    build_index(shards, folder, fields, classes, task, patience_minutes)
    if task:
        return None
    dataset = read_index(folder, source.name, shards)
    say(f"{source.name}: {summary_of(dataset)}.")
    return {
        "index": str(folder),
        "samples": len(dataset),
        "shards": len(dataset.shards),
        "classes": len(dataset.class_names),
        "unlabelled": dataset.unlabelled,
        "skipped": dataset.skipped,
        "unused_fields": dataset.unused_fields,
    }
