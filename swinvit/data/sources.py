"""Opening whatever a user calls a data set."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from swinvit.console import say
from swinvit.data import folders
from swinvit.data.addresses import describe, expand, is_remote, shard_name, shards_in
from swinvit.data.classes import classes_beside, read_classes
from swinvit.data.dataset import Dataset
from swinvit.data.download import PATIENCE_MINUTES
from swinvit.data.index import MANIFEST, is_index, read_index
from swinvit.data.indexing import build_index, default_place, places
from swinvit.data.outdated import OutdatedIndex, changed_class_list, check_unchanged
from swinvit.errors import UserError, nearest
from swinvit.files import read_json
from swinvit.partials import scratch_folder
from swinvit.processes import ArrayTask
from swinvit.recipe.schema import Address

PACKING = ".packing"  # the work folder of an unfinished `pack`
PACKED_INDEX = "index"
MAX_BYTES_INDEXED_IN_PASSING = 50 << 30


@dataclass(frozen=True)
class Source:
    """One of `index`, `shards` and `files` is set, or the first two where an index lies among its shards."""

    name: str
    index: Path | None = None
    shards: list[str] | None = None
    files: Path | None = None
    label_field: str | None = None


def is_packed(folder: Path) -> bool:
    return is_index(folder / PACKED_INDEX)


def _timm_split(folder: Path, wanted: str) -> tuple[list[str], str | None]:
    info = folder / "_info.json"
    try:
        splits = read_json(info)["splits"]
        if wanted not in splits:
            wanted = next((name for name in splits if name.startswith(wanted[:3]) or len(splits) == 1), wanted)
        if wanted not in splits:
            raise UserError(f"{info} has no split {wanted}; write {folder}#<split>. {nearest(wanted, splits)}")
        # Not through `expand`: a name from a data file is only ever a path, whatever it holds.
        shards = [str(folder / name) for name in splits[wanted]["filenames"]]
        if not shards or (missing := next((shard for shard in shards if not os.path.isfile(shard)), None)):
            raise UserError(f"{info} lists {missing if shards else 'no shard'}, which does not exist. Restore it.")
        return shards, splits[wanted].get("alt_label")
    except (KeyError, TypeError):
        raise UserError(f"{info} does not list `filenames` under `splits`. Name the shards by a pattern.") from None


def _refuse_images_beside(folder: Path, shards: list[str]) -> None:
    """Reading only the tars would leave the images out. A folder that has a tar's name is that tar, unpacked."""
    unpacked = {shard_name(shard).partition(".")[0] for shard in shards}
    for inner in sorted(entry.path for entry in os.scandir(folder) if entry.is_dir()):
        name = os.path.basename(inner)
        if name in unpacked or name.startswith((".", "__MACOSX")):
            continue
        if image := folders.first_file_under(Path(inner), folders.IMAGE_SUFFIXES):
            raise UserError(
                f"{folder} holds both tars, such as {shard_name(shards[0])}, and folders of images, such as {image}. "
                f"To read the folders, unpack or move the tars. To read only the tars, write '{folder}/*.tar'."
            )


def _one_split(folder: Path) -> list[str]:
    shards = shards_in(folder)
    kinds = {
        m[1] for name in map(shard_name, shards) if (m := re.search(r"(?<![a-z])(train|val|test)[a-z]*[-_.]?\d", name))
    }
    if len(kinds) > 1:
        raise UserError(f"{folder} holds {' and '.join(sorted(kinds))} shards. Name one split: '{folder}/*train*.tar'.")
    if shards:
        _refuse_images_beside(folder, shards)
    return shards


def find_source(address: Address, split: str = "train", label_field: str | None = None) -> Source:
    """`split` chooses among those of timm's _info.json, unless the address ends in `#<split>`."""
    name = describe(address)
    if isinstance(address, str) and (Path(address.rpartition("#")[0]) / "_info.json").exists() and "#" in address:
        address, _, split = address.rpartition("#")
    addresses = expand(address)
    path = Path(addresses[0])
    if len(addresses) > 1 or is_remote(addresses[0]):
        shards = [s for a in addresses for s in (_one_split(Path(a)) or [a] if os.path.isdir(a) else [a])]
        if folder := next(filter(os.path.isdir, shards), None):
            raise UserError(f"{folder} holds no shards, and only shards can be joined. Pack it first.")
        return Source(name, shards=shards, label_field=label_field)
    if path.name == "_info.json":
        path = path.parent
    if path.is_file():
        listed = path.suffix.lower() in folders.LIST_SUFFIXES
        return Source(name, files=path) if listed else Source(name, shards=addresses, label_field=label_field)
    if is_packed(path) and not label_field:
        return Source(name, index=path / PACKED_INDEX)
    if is_index(path) and not label_field:
        return Source(name, index=path, shards=shards_in(path) or None)
    if (path / PACKING).exists():
        raise UserError(f"Packing {path} has not finished. Run the same `swinvit pack` again.")
    if (path / "_info.json").exists():
        shards, alternative = _timm_split(path, split)
        return Source(name, shards=shards, label_field=label_field or alternative or None)
    if shards := _one_split(path):
        return Source(name, shards=shards, label_field=label_field)
    return Source(name, files=path)


def existing_index(source: Source) -> Path | None:
    candidates = places(source.shards, source.label_field) if source.shards else []
    return source.index or next((place for place in candidates if (place / MANIFEST).exists()), None)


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
    size = sum(1 << 30 if is_remote(shard) else os.path.getsize(shard) for shard in source.shards)
    if size > MAX_BYTES_INDEXED_IN_PASSING:
        raise UserError(f"{source.name} has no index yet, or an outdated one. Run: swinvit index '{source.name}'")
    index = places(source.shards, source.label_field)[-1]
    say(f"Indexing {source.name} into {index}")
    with scratch_folder(index) as work:  # its own, since the tasks of an array may all get here at once
        build_index(source.shards, index, source.label_field, classes, None, patience_minutes, work)
    return index


def _given_classes(index: Path) -> list[str] | None:
    """Those that `swinvit index --classes` gave it. Version 1 does not say, so the list beside it tells."""
    manifest = read_json(index / MANIFEST)
    if "classes_given" in manifest:
        return manifest["classes"] if manifest["classes_given"] else None
    addresses = [os.path.normpath(index / shard["address"]) for shard in manifest["shards"]]
    dataset = read_index(index, str(index), addresses)
    follows_list = changed_class_list(dataset, index) or classes_beside(addresses[0]) == dataset.classes
    return None if follows_list else dataset.classes


def open_source(
    source: Source, index: Path | None = None, check: bool = True, patience_minutes: float = PATIENCE_MINUTES
) -> Dataset:
    """An outdated index in the cache is made anew. One that the user has put somewhere is refused."""
    if source.files:
        return folders.from_list(source.files) if source.files.is_file() else folders.from_folder(source.files)
    index = index or existing_index(source) or _index_in_passing(source, None, patience_minutes)
    try:
        return _read_checked(source, index, check, patience_minutes)
    except OutdatedIndex:
        if not source.shards or index != places(source.shards, source.label_field)[-1]:
            raise
    _index_in_passing(source, _given_classes(index), patience_minutes)
    return _read_checked(source, index, False, patience_minutes)


def open_dataset(
    address: Address,
    split: str = "train",
    label_field: str | None = None,
    index: str | None = None,
    check: bool = True,
    patience_minutes: float = PATIENCE_MINUTES,
) -> Dataset:
    """`patience_minutes` is for remote shards that have to be indexed first."""
    source = find_source(address, split, label_field)
    return open_source(source, Path(index).expanduser() if index else None, check, patience_minutes)


def index_source(
    address: str,
    out: Path | None,
    label_field: str | None,
    class_list: Path | None,
    task: ArrayTask | None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> dict[str, object] | None:
    """Indexes afresh, and says what was found. An array's `task` only scans its share."""
    source, classes = find_source(address, label_field=label_field), read_classes(class_list) if class_list else None
    if source.files:
        raise UserError(f"{source.name} holds no shards. Images are read as they lie, or `swinvit pack` makes shards.")
    shards = source.shards
    if source.index:
        shards = shards or list(dict.fromkeys(shard.address for shard in read_index(source.index, source.name).shards))
        classes = classes or _given_classes(source.index)
    assert shards
    folder = out or source.index or default_place(shards, source.label_field)
    label_field = read_json(source.index / MANIFEST)["label_field"] if source.index else source.label_field
    build_index(shards, folder, label_field, classes, task, patience_minutes)
    if task:
        return None
    dataset = read_index(folder, source.name, shards)
    counts = {"samples": len(dataset), "shards": len(dataset.shards), "classes": len(dataset.class_names)}
    return {"index": str(folder), **counts, "unlabelled": dataset.unlabelled, "skipped": dataset.skipped}
