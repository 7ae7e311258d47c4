"""The state of whatever a stage names: it changes when that does, and not when it is only read."""

import os
from contextlib import suppress
from pathlib import Path

from swinvit.data.classes import class_list_beside, list_digest
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import SHARD_SUFFIXES, expand, is_remote
from swinvit.data.shards.contents import version_of
from swinvit.data.shards.index import is_index
from swinvit.data.shards.indexing import stamps_of
from swinvit.data.sources.layouts.asking import explicit_parts
from swinvit.data.sources.lists import LIST_SUFFIXES, from_list
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.source import PACKED_INDEX, is_packed, source_at
from swinvit.errors import UserError
from swinvit.files import checksum, digest
from swinvit.runs import checkpoints
from swinvit.runs.due import RESULTS
from swinvit.runs.folder import RECIPE
from swinvit.user_code import is_user_code, load_code

MAX_HASHED_BYTES = 1 << 26  # a larger file is judged by its size and time, to spare reading it


def _of_file(path: Path) -> list[object]:
    status = path.stat()
    state: list[object] = []
    if status.st_size < MAX_HASHED_BYTES:
        state.append(checksum(path))
    else:
        state.append((status.st_size, status.st_mtime_ns))
    if path.suffix.lower() in LIST_SUFFIXES:
        with suppress(UserError):  # it lists something else than images
            state.append(digest(from_list(path).file_stamps[["size", "mtime_ns"]].tolist()))
    if path.name.lower().endswith(SHARD_SUFFIXES):
        state.append(list_digest(class_list_beside(str(path))))
    return state


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _of_folder(path: Path) -> list[object]:
    state = ""
    for folder, subfolders, files in os.walk(path, followlinks=True):
        subfolders[:] = _visible(subfolders)  # in place, which steers the walk
        stamps = []
        for name in _visible(files):
            status = os.stat(os.path.join(folder, name))
            stamps.append((name, status.st_size, status.st_mtime_ns))
        state = digest(state, os.path.relpath(folder, path), stamps)
    # A task's lists may name images that lie elsewhere.
    lists = [entry for entry in sorted(path.iterdir()) if entry.suffix.lower() in LIST_SUFFIXES and entry.is_file()]
    return [state, *map(_of_file, lists)]


def _of_indexed(path: Path) -> list[str]:
    """Returns versions that stay the same when a pack is made again from the same images."""
    inner = [entry for entry in sorted(path.iterdir()) if entry.name != PACKED_INDEX and is_packed(entry)]
    return [version_of(open_source(source_at(folder, Fields()))) for folder in (path, *inner)]


def _of_path(path: Path, with_results: bool, weights_only: bool) -> object:
    if saved := checkpoints.list_checkpoints(path):
        files = [saved[-1] / checkpoints.MANIFEST]
        if with_results:
            files += [path / RECIPE, *sorted(path.glob(f"transfer/**/{RESULTS}"))]
        return [checksum(file) for file in files if file.exists()]
    if weights_only and not any(path.glob("model*.safetensors")):
        return None
    if path.is_file():
        return _of_file(path)
    if is_packed(path) or is_index(path):
        return _of_indexed(path)
    return _of_folder(path)


def _without_fragment(address: str) -> str:
    """Returns the folder of `folder#name`, unless the # is part of a real path."""
    folder = address.rpartition("#")[0]
    if folder and os.path.exists(folder) and not os.path.exists(address):
        return folder
    return address


def state_of(address: str, with_results: bool = False, weights_only: bool = False) -> object:
    """Returns a JSON value, or None for a word that is no address. What cannot be opened has its error for a state."""
    if address.startswith("hf:") and not is_remote(address):
        from swinvit.models.formats.weights import cached_revision

        return cached_revision(address.removeprefix("hf:"))
    if is_user_code(address) and os.path.isfile(address.rpartition(":")[0]):
        return load_code(address).checksum
    try:
        if splits := explicit_parts(address):
            return [state_of(part, with_results, weights_only) for part in splits.values()]
        addresses = expand(_without_fragment(address))
    except (UserError, OSError, ValueError):
        return None
    try:
        local = [_of_path(Path(each), with_results, weights_only) for each in addresses if not is_remote(each)]
        remote = [] if weights_only else [each for each in addresses if is_remote(each)]
        return [local, stamps_of(remote)]
    except (UserError, OSError) as error:
        return str(error)
