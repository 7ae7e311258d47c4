"""Recognising and opening an index, which is a folder with a manifest and memory-mapped columns."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from swinvit.data.dataset import SAMPLE, Dataset, Shard, Strings
from swinvit.data.remote.addresses import REDACTED, SCHEMES, is_remote
from swinvit.data.shards.manifest import MANIFEST, VERSION, Manifest, is_sound
from swinvit.errors import UserError
from swinvit.files import checksum, read_json
from swinvit.outputs import Format

PARTS = ".parts"  # what an unfinished `swinvit index` has scanned
COLUMNS = ("samples", "extra_labels", "keys", "keys_ends", "captions", "captions_ends")


def _recognise(folder: Path) -> list[str]:
    stored = read_json(folder / MANIFEST, VERSION)
    return [MANIFEST, PARTS, *stored["files"]] if is_sound(stored) else []


INDEX = Format("index", (MANIFEST, *(f"{column}.npy" for column in COLUMNS)), (PARTS,), _recognise)


def is_index(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / "samples.npy").exists()


def _usable_address(stored: str, folder: Path) -> str:
    """An address from a file is never run as a command."""
    if not is_remote(stored):
        return os.path.normpath(folder / stored)
    if REDACTED in stored or stored.partition("://")[0] not in SCHEMES:
        raise UserError(
            f"{folder} indexes shards behind a command or credentials, which an index cannot supply. "
            f"Give their address itself, with data.index={folder}."
        )
    return stored


def _shards_now(stored: list[Shard], folder: Path, name: str, addresses: Sequence[str] | None) -> list[Shard]:
    """Returns the manifest's shards, each with the address that it has now."""
    files = list(dict.fromkeys(shard.address for shard in stored))
    if addresses is None:
        real_folder = folder.resolve()
        addresses = [_usable_address(shard.address, real_folder) for shard in stored]
    elif len(addresses) == len(files) < len(stored):  # each names an outer tar, which holds many shards
        addresses = [addresses[files.index(shard.address)] for shard in stored]
    if len(addresses) != len(stored):
        raise UserError(f"{folder} indexes {len(stored)} shards, but {name} names {len(addresses)}. Index those.")
    return [replace(shard, address=address) for shard, address in zip(stored, addresses)]


def _column(folder: Path, name: str, dtype: DTypeLike, rows: int | None = None) -> np.ndarray:
    array = np.load(folder / f"{name}.npy", mmap_mode="r", allow_pickle=False).view(np.ndarray)
    if array.dtype != dtype or rows not in (None, len(array)):
        raise ValueError(f"{name}.npy does not match {MANIFEST}")
    return array


def _strings(folder: Path, name: str, rows: int) -> Strings:
    ends = _column(folder, f"{name}_ends", np.int64, rows)
    text = _column(folder, name, np.uint8, int(ends[-1]))
    return Strings(text, ends)


def _check_files(folder: Path, manifest: Manifest) -> None:
    for file, expected in manifest.files.items():
        if checksum(folder / file) != expected:
            raise ValueError(f"{file} fails its checksum")


def read_index(folder: Path, name: str, addresses: Sequence[str] | None = None, check: bool = False) -> Dataset:
    """`addresses` says where the shards are now, if the user has named them. `check` reads the whole index once."""
    try:
        manifest = Manifest.read(folder)
        if check:
            _check_files(folder, manifest)
        shards = _shards_now(manifest.shards, folder, name, addresses)
        strings = {column: _strings(folder, column, manifest.samples) for column in manifest.columns}
        return Dataset(
            name=name,
            fingerprint=manifest.fingerprint,
            samples=_column(folder, "samples", SAMPLE, manifest.samples),
            keys=strings["keys"],
            class_counts=np.array(manifest.class_counts, np.int64),
            classes=manifest.classes,
            shards=shards,
            extra_labels=_column(folder, "extra_labels", np.int64),
            captions=strings.get("captions"),
            skipped=manifest.skipped,
            unlabelled=manifest.unlabelled,
            image_bytes=manifest.image_bytes,
            unused_fields=manifest.unused_fields,
        )
    except UserError:
        raise
    except Exception as error:  # NumPy's header parser raises half a dozen kinds
        raise UserError(f"The index {folder} is damaged ({error!r}). Delete it and run `swinvit index`.") from None
