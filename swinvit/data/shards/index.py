"""The index folder: a manifest and memory-mapped columns, merged from one part for each shard."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import DTypeLike

from swinvit.console import track
from swinvit.data.classes import check_range, classes_beside, lists_digest, sort_classes
from swinvit.data.dataset import SAMPLE, SKIPPED, UNLABELLED, Dataset, Shard, Strings
from swinvit.data.fields import Fields, option_for
from swinvit.data.remote.addresses import REDACTED, SCHEMES, is_remote, redact
from swinvit.data.shards.scan import MAX_UNUSED_FIELDS, Scan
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
    head |= {"extra_labels": scan.extra_labels, "unused_fields": sorted(scan.unused_fields)}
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


@dataclass(frozen=True)
class _Numbering:
    classes: list[str] | None
    of_shards: list[list[str] | None]  # the names of a shard's own numbers, where those are not the index's


def _numbering(shards: Sequence[Shard], heads: list[dict[str, Any]], classes: list[str] | None) -> _Numbering:
    """Shards that name their labels, or that have different class lists beside them, are joined by name."""
    beside = [classes] * len(shards) if classes else classes_beside([shard.address for shard in shards])
    distinct = {id(names): names for names in beside}.values()
    agree = all(names == beside[0] for names in distinct)
    of_shards = [head["names"] or (None if agree else names) for head, names in zip(heads, beside)]
    named = {name for names in {id(names): names for names in of_shards}.values() for name in names or []}
    classes = beside[0] if agree else None
    if named and not (classes and named <= set(classes)):
        classes = sort_classes(named)
    return _Numbering(classes, of_shards)


def _renumber(shard: Shard, labels: np.ndarray, own: list[str], number: dict[str, int]) -> np.ndarray:
    if labels.max(initial=0) >= len(own):
        raise UserError(f"{shard.name} has the label {labels.max()}, but the list beside it only {len(own)} classes.")
    renumber = np.array([number[name] for name in own])
    return np.where(labels < 0, labels, renumber[labels.clip(0)])


def _require_images(shards: Sequence[Shard], total: int, unused_fields: list[str]) -> None:
    if not total and unused_fields:
        raise UserError(
            f"{shards[0].name} and the other shards hold 0 images. Their samples have the fields "
            f"{', '.join(unused_fields)}. Name the image with {option_for('image')}, and a label or caption with "
            "--label-field or --caption-field."
        )
    if not 0 < total <= MAX_SAMPLES:
        raise UserError(f"{shards[0].name} and the other shards hold {total:,} images; 1 to {MAX_SAMPLES:,} will do.")


def fields_of(folder: Path) -> Fields:
    """Those that an index was made with."""
    manifest = read_json(folder / MANIFEST, VERSION)
    named = manifest.get("image_field"), manifest["label_field"], manifest.get("caption_field")
    return Fields(*named, usual_names_only="unused_fields" not in manifest)


def merge_parts(
    shards: Sequence[Shard],
    parts: Sequence[Path],
    folder: Path,
    classes: list[str] | None,
    fields: Fields,
    classes_given: bool = False,
) -> None:
    """`classes` names the labels where the shards hold numbers. Without it, the lists beside the shards do."""
    heads = [part_head(part) for part in parts]
    shards = [replace(shard, **head["shard"]) for shard, head in zip(shards, heads)]
    total = sum(shard.samples for shard in shards)
    unused_fields = sorted({name for head in heads for name in head.get("unused_fields", [])})[:MAX_UNUSED_FIELDS]
    _require_images(shards, total, unused_fields)
    numbering = _numbering(shards, heads, classes)
    classes, is_joined = numbering.classes, any(numbering.of_shards)
    # A scan's digest covers the names in its shard, but not those beside it.
    lists = [own for own, head in zip(numbering.of_shards, heads) if own and not head["names"]]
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
        each = zip(shards, heads, parts, numbering.of_shards)
        for shard, head, part, own in track(each, "Merging the index", len(parts)):
            samples, strings = _read_part(part)
            extra = np.array(head["extra_labels"], np.int64).reshape(-1, 2)
            if own:
                samples["label"] = _renumber(shard, samples["label"], own, number)
                extra[:, 1] = _renumber(shard, extra[:, 1], own, number)
            elif is_joined and (samples["label"] >= 0).any():
                raise UserError(
                    f"{shard.name} has numbers for labels, while other shards have names, so their classes cannot be "
                    "joined. Put a classes.txt beside it, or index them apart."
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
            "fingerprint": digest([shard.digest for shard in shards], classes, *lists),
            "samples": total,
            "skipped": int(counts[SKIPPED + 2]),
            "unlabelled": int(counts[UNLABELLED + 2]),
            "image_bytes": image_bytes,
            "image_field": fields.image,
            "label_field": fields.label,
            "caption_field": fields.caption,
            "unused_fields": unused_fields,
            "columns": list(columns),
            "classes": classes,
            "classes_given": classes_given,
            "class_list": None if classes_given else lists_digest([shard.address for shard in shards]),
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
            unused_fields=manifest.get("unused_fields", []),
        )
    except UserError:
        raise
    except Exception as error:  # NumPy's header parser raises half a dozen kinds
        raise UserError(f"The index {folder} is damaged ({error!r}). Delete it and run `swinvit index`.") from None
