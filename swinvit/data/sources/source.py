"""Where one split's images are, before they are opened."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import describe, expand, is_remote, shard_name, shards_in
from swinvit.data.shards.index import is_index
from swinvit.data.sources import folders
from swinvit.data.sources.lists import LIST_SUFFIXES
from swinvit.errors import UserError
from swinvit.recipe.schema import Address

PACKING = ".packing"  # the work folder of an unfinished `pack`
PACKED_INDEX = "index"
AS_IT_IS = "all"  # `folder#all` takes every subfolder for a class, whatever it is called or holds


@dataclass(frozen=True)
class Source:
    """One of `index`, `shards`, `files` and `listing` is set, or the first two where an index lies among its shards."""

    name: str  # safe to show
    address: Address  # opens the same images again, and may hold credentials
    index: Path | None = None
    shards: list[str] | None = None
    files: Path | None = None  # class folders, or a list
    listing: Callable[[], Dataset] | None = None  # for a published layout, whose own files list the images
    relabel: Callable[[Dataset], Dataset] | None = None  # where the labels are kept apart from the images
    fields: Fields = field(default_factory=Fields)
    is_confirmed: bool = False  # whether the user or a published layout says that its subfolders are classes
    as_it_is: bool = False  # `#all`, which also makes each cell of a list one label
    keeps_missing: bool = False  # whether a loose file that is not there stays a row, which cannot be read


def is_packed(folder: Path) -> bool:
    return is_index(folder / PACKED_INDEX)


def _refuse_images_beside(folder: Path, shards: list[str]) -> None:
    """Reading only the tars would leave the images out. A folder that has a tar's name is that tar, unpacked."""
    unpacked = {shard_name(shard).partition(".")[0] for shard in shards}
    for inner in folders.subfolders(folder):
        if inner.name not in unpacked and (image := folders.first_file_under(inner, folders.IMAGE_SUFFIXES)):
            raise UserError(
                f"{folder} holds both tars, such as {shard_name(shards[0])}, and folders of images, such as {image}. "
                f"To read the folders, unpack or move the tars. To read only the tars, write '{folder}/*.tar'."
            )


def shards_source(shards: list[str], name: str, fields: Fields) -> Source:
    return Source(name, shards, shards=shards, fields=fields)


def source_at(path: Path, fields: Fields) -> Source:
    """Takes one file or folder as it is, with no looking for splits in it."""
    name = str(path)
    whole = f"{path}#{AS_IT_IS}"
    if path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
        return Source(name, name, files=path, fields=fields)
    if not path.is_dir():
        return Source(name, name, shards=expand(name), fields=fields)
    if is_packed(path) and fields == Fields():
        return Source(name, whole, index=path / PACKED_INDEX)
    if is_index(path) and fields == Fields():
        return Source(name, whole, index=path, shards=shards_in(path) or None)
    if (path / PACKING).exists():
        raise UserError(f"Packing {path} has not finished. Run the same `swinvit pack` again.")
    if shards := shards_in(path):
        _refuse_images_beside(path, shards)
        return Source(name, whole, shards=shards, fields=fields)
    return Source(name, whole, files=path, fields=fields)


def joined_shards(address: Address, places: list[str], fields: Fields, shards_of: Callable[[str], list[str]]) -> Source:
    """Joins several shards, or folders of them, into one data set. `shards_of` gives those of a folder."""
    shards = []
    for place in places:
        if not is_remote(place) and os.path.isdir(place):
            shards += shards_of(place)
        else:
            shards.append(place)
    return Source(describe(address), address, shards=shards, fields=fields)
