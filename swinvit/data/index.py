"""The index folder: a manifest and memory-mapped columns, merged from one part for each shard."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import DTypeLike

from swinvit.console import track
from swinvit.data.addresses import REDACTED, SCHEMES, is_remote, redact
from swinvit.data.classes import check_range, class_list_beside, list_digest, sort_classes
from swinvit.data.dataset import SAMPLE, SKIPPED, UNLABELLED, Dataset, Shard, Strings
from swinvit.data.scan import Scan
from swinvit.errors import UserError
from swinvit.files import checksum, digest, read_json, write_json
from swinvit.outputs import Format, Output
from swinvit.partials import atomic

VERSION = 2
MANIFEST = "manifest.json"
PARTS = ".parts"  # what an unfinished `swinvit index` has scanned
MAX_SAMPLES = 2**32 - 1
COLUMNS = ("samples", "extra_labels", "keys", "keys_ends", "captions", "captions_ends")


def _is_sound(manifest: dict[str, Any]) -> bool:
    return manifest["checksum"] == digest({name: value for name, value in manifest.items() if name != "checksum"})


def _recognise(folder: Path) -> list[str]:
    manifest = read_json(folder / MANIFEST, VERSION)
    return [MANIFEST, PARTS, *manifest["files"]] if _is_sound(manifest) else []


INDEX = Format("index", (MANIFEST, *(f"{column}.npy" for column in COLUMNS)), (PARTS,), _recognise)


def is_index(folder: Path) -> bool:
    return (folder / MANIFEST).exists() and (folder / "samples.npy").exists()


def write_part(path: Path, shard: Shard, scan: Scan) -> None:
    """One shard's share of an index: a line of JSON, then arrays."""
    keys, captions = Strings.of(scan.keys), Strings.of(scan.captions)
    facts = {"size": shard.size, "mtime_ns": shard.mtime_ns, "samples": len(scan.rows), "digest": scan.digest}
    facts |= {"images": shard.images, "version": shard.version, "checksum": shard.checksum}
    head = {"shard": facts, "names": scan.names, "keys": len(keys.text), "captions": len(captions.text)}
    head["extra_labels"] = scan.extra_labels
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(json.dumps(head).encode() + b"\n")
        for array in (scan.samples, keys.ends, keys.text, captions.ends, captions.text):
            file.write(array.tobytes())


def part_head(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return json.loads(file.readline())


def _read_part(path: Path) -> tuple[np.ndarray, dict[str, Strings]]:
    with path.open("rb") as file:
        head = json.loads(file.readline())
        count = head["shard"]["samples"]
        samples, strings = np.frombuffer(file.read(count * SAMPLE.itemsize), SAMPLE).copy(), {}
        for column in ("keys", "captions"):
            ends = np.frombuffer(file.read(8 * count), np.int64)
            strings[column] = Strings(np.frombuffer(file.read(head[column]), np.uint8), ends)
    return samples, strings


def _stored_address(shard: Shard, folder: Path) -> str:
    """Relative where the index lies among its shards, so that they can move together."""
    if is_remote(shard.address):
        return redact(shard.address)
    together = Path(shard.address).parent in (folder, *folder.parents[:2])
    return os.path.relpath(shard.address, folder) if together else shard.address


def _new_column(path: Path, dtype: DTypeLike, length: int) -> np.memmap:
    """Its room is taken at once, since a write through a memory map to a full disk is no error but a fatal SIGBUS."""
    column = open_memmap(path, "w+", dtype, (length,))
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return column


def merge_parts(
    shards: Sequence[Shard],
    parts: Sequence[Path],
    folder: Path,
    classes: list[str] | None,
    label_field: str | None,
    classes_given: bool = False,
) -> None:
    """`classes` names the labels where the shards hold numbers. Unless given, they follow the list beside those."""
    heads = [part_head(part) for part in parts]
    shards = [replace(shard, **head["shard"]) for shard, head in zip(shards, heads)]
    total = sum(shard.samples for shard in shards)
    if not 0 < total <= MAX_SAMPLES:
        raise UserError(f"{shards[0].name} and the other shards hold {total:,} images; 1 to {MAX_SAMPLES:,} will do.")
    if named := {name for head in heads for name in head["names"]}:
        classes = classes if classes and named <= set(classes) else sort_classes(named)
    number = {name: label for label, name in enumerate(classes or [])}
    counts, extra_labels, image_bytes = np.zeros(2, np.int64), [], 0

    with Output(folder, INDEX).replacing() as partial:
        table = _new_column(partial / "samples.npy", SAMPLE, total)
        columns = {
            column: Strings(
                _new_column(partial / f"{column}.npy", np.uint8, size),
                _new_column(partial / f"{column}_ends.npy", np.int64, total),
            )
            for column in ("keys", "captions")
            if (size := sum(head[column] for head in heads))
        }
        row = 0
        for shard, head, part in track(zip(shards, heads, parts), "Merging the index", len(parts)):
            samples, strings = _read_part(part)
            extra, labelled = np.array(head["extra_labels"], np.int64).reshape(-1, 2), samples["label"] >= 0
            if head["names"]:
                renumber = np.array([number[name] for name in head["names"]])
                samples["label"][labelled], extra[:, 1] = renumber[samples["label"][labelled]], renumber[extra[:, 1]]
            elif named and labelled.any():
                raise UserError(
                    f"{shard.name} has numbers for labels, while other shards have names. Index them apart."
                )
            table[row : row + len(samples)] = samples
            for column, merged in columns.items():
                at = int(merged.ends[row - 1]) if row else 0
                merged.text[at : at + head[column]] = strings[column].text
                merged.ends[row : row + len(samples)] = strings[column].ends + at
            found = np.bincount(samples["label"] + 2, minlength=max(len(counts), extra[:, 1].max(initial=-1) + 3))
            counts = np.pad(counts, (0, len(found) - len(counts))) + found
            extra_labels.append(extra + np.array([row, 0]))
            row, image_bytes = row + len(samples), image_bytes + int(samples["size"].sum(dtype=np.int64))
        table.flush()
        np.save(partial / "extra_labels.npy", np.concatenate(extra_labels))
        manifest = {
            "version": VERSION,
            "fingerprint": digest([shard.digest for shard in shards], classes),
            "samples": total,
            "skipped": int(counts[SKIPPED + 2]),
            "unlabelled": int(counts[UNLABELLED + 2]),
            "image_bytes": image_bytes,
            "label_field": label_field,
            "columns": list(columns),
            "classes": classes,
            "classes_given": classes_given,
            "class_list": None if classes_given else list_digest(class_list_beside(shards[0].address)),
            "class_counts": counts[2:].tolist(),
            "shards": [asdict(shard) | {"address": _stored_address(shard, folder)} for shard in shards],
        }
        manifest["files"] = {path.name: checksum(path) for path in sorted(partial.iterdir())}
        write_json(partial / MANIFEST, manifest | {"checksum": digest(manifest)})
        if classes:
            check_range(
                read_index(partial, "the data", [shard.address for shard in shards]), len(classes), "its class list"
            )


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


def read_index(folder: Path, name: str, addresses: Sequence[str] | None = None, check: bool = False) -> Dataset:
    """`addresses` says where the shards are now, if the user has named them. `check` reads the whole index once."""
    manifest = read_json(folder / MANIFEST, VERSION)

    def column(name: str, dtype: Any, rows: int | None = None) -> np.ndarray:
        array = np.load(folder / f"{name}.npy", mmap_mode="r", allow_pickle=False).view(np.ndarray)
        if array.dtype != dtype or rows not in (None, len(array)):
            raise ValueError(f"{name}.npy does not match {MANIFEST}")
        return array

    try:
        if not _is_sound(manifest):
            raise ValueError(f"{MANIFEST} fails its checksum")
        for file, expected in manifest["files"].items() if check else ():
            if checksum(folder / file) != expected:
                raise ValueError(f"{file} fails its checksum")
        total, stored = manifest["samples"], manifest["shards"]
        files = list(dict.fromkeys(shard["address"] for shard in stored))
        if addresses is None:
            addresses = [_usable_address(shard["address"], folder.resolve()) for shard in stored]
        elif len(addresses) == len(files) < len(stored):
            addresses = [addresses[files.index(shard["address"])] for shard in stored]
        if len(addresses) != len(stored):
            raise UserError(f"{folder} indexes {len(stored)} shards, but {name} names {len(addresses)}. Index those.")
        shards = [Shard(**shard | {"address": address}) for shard, address in zip(stored, addresses)]
        strings = {}
        for text in manifest["columns"]:
            ends = column(f"{text}_ends", np.int64, total)
            strings[text] = Strings(column(text, np.uint8, int(ends[-1])), ends)
        return Dataset(
            name,
            manifest["fingerprint"],
            column("samples", SAMPLE, total),
            strings["keys"],
            np.array(manifest["class_counts"], np.int64),
            manifest["classes"],
            shards,
            extra_labels=column("extra_labels", np.int64),
            captions=strings.get("captions"),
            skipped=manifest["skipped"],
            unlabelled=manifest["unlabelled"],
            image_bytes=manifest["image_bytes"],
        )
    except UserError:
        raise
    except Exception as error:  # NumPy's header parser raises half a dozen kinds
        raise UserError(f"The index {folder} is damaged ({error!r}). Delete it and run `swinvit index`.") from None
