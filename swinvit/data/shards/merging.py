"""Merging the parts of all shards into one index."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import DTypeLike

from swinvit.console import track
from swinvit.data.classes import check_range, classes_beside, lists_digest, sort_classes
from swinvit.data.dataset import SAMPLE, SKIPPED, UNLABELLED, Shard, Strings
from swinvit.data.fields import Fields, option_for
from swinvit.data.remote.addresses import is_remote, redact
from swinvit.data.shards.index import INDEX, read_index
from swinvit.data.shards.manifest import VERSION, Manifest
from swinvit.data.shards.parts import STRING_COLUMNS, PartColumns, PartHead, part_columns, part_head
from swinvit.data.shards.scan import MAX_UNUSED_FIELDS
from swinvit.errors import UserError
from swinvit.files import checksum, digest
from swinvit.outputs import Output

MAX_SAMPLES = 2**32 - 1  # lists of rows are held as uint32
_LABEL_SHIFT = -UNLABELLED  # makes the lowest label 0, since `bincount` takes no negative numbers


def _stored_address(shard: Shard, folder: Path) -> str:
    """The address is relative where the index lies among its shards, so that they can move together."""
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


class _Columns:
    """The columns of a new index, to which the parts are appended in order."""

    def __init__(self, folder: Path, heads: Sequence[PartHead], total: int) -> None:
        self.folder = folder
        self.samples = _new_column(folder / "samples.npy", SAMPLE, total)
        self.strings: dict[str, Strings] = {}
        for column in STRING_COLUMNS:
            text_bytes = sum(head.text_bytes(column) for head in heads)
            if text_bytes:
                text = _new_column(folder / f"{column}.npy", np.uint8, text_bytes)
                ends = _new_column(folder / f"{column}_ends.npy", np.int64, total)
                self.strings[column] = Strings(text, ends)
        self.extra_labels: list[np.ndarray] = []
        self.label_counts = np.zeros(_LABEL_SHIFT, np.int64)  # by first label, shifted
        self.image_bytes = 0
        self.rows = 0

    def append(self, part: PartColumns, extra_labels: np.ndarray) -> None:
        first = self.rows
        self.rows += len(part.samples)
        self.samples[first : self.rows] = part.samples
        for column, merged in self.strings.items():
            own = part.strings[column]
            at = int(merged.ends[first - 1]) if first else 0
            merged.text[at : at + len(own.text)] = own.text
            merged.ends[first : self.rows] = own.ends + at
        self._count_labels(part.samples["label"], extra_labels[:, 1])
        self.extra_labels.append(extra_labels + np.array([first, 0]))
        self.image_bytes += int(part.samples["size"].sum(dtype=np.int64))

    def _count_labels(self, first_labels: np.ndarray, extra_labels: np.ndarray) -> None:
        """A class that is only ever an extra label gets a count too, of 0."""
        length = max(len(self.label_counts), extra_labels.max(initial=-1) + 1 + _LABEL_SHIFT)
        found = np.bincount(first_labels + _LABEL_SHIFT, minlength=length)
        self.label_counts = np.pad(self.label_counts, (0, len(found) - len(self.label_counts))) + found

    def finish(self) -> None:
        self.samples.flush()
        np.save(self.folder / "extra_labels.npy", np.concatenate(self.extra_labels))


@dataclass(frozen=True)
class _Numbering:
    classes: list[str] | None
    of_shards: list[list[str] | None]  # the names of a shard's own numbers, where those are not the index's


def _distinct(lists: Sequence[list[str] | None]) -> list[list[str] | None]:
    """Goes by identity, since thousands of shards may share one long list."""
    return list({id(names): names for names in lists}.values())


def _numbering(shards: Sequence[Shard], heads: Sequence[PartHead], given: list[str] | None) -> _Numbering:
    """Shards that name their labels, or that have different class lists beside them, are joined by name."""
    beside = [given] * len(shards) if given else classes_beside([shard.address for shard in shards])
    lists_agree = all(names == beside[0] for names in _distinct(beside))
    if lists_agree:
        classes = beside[0]
        of_shards = [head.names or None for head in heads]
    else:
        classes = None
        of_shards = [head.names or names for head, names in zip(heads, beside)]
    named: set[str] = set()
    for names in _distinct(of_shards):
        named.update(names or [])
    if not named <= set(classes or []):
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


def _append_parts(
    columns: _Columns, shards: Sequence[Shard], heads: Sequence[PartHead], parts: Sequence[Path], numbering: _Numbering
) -> None:
    number = {name: label for label, name in enumerate(numbering.classes or [])}
    is_joined_by_name = any(numbering.of_shards)
    each = zip(shards, heads, parts, numbering.of_shards)
    for shard, head, path, own_names in track(each, "Merging the index", len(parts)):
        part = part_columns(path)
        extra_labels = np.array(head.extra_labels, np.int64).reshape(-1, 2)  # [labels, (row, label)]
        if own_names:
            part.samples["label"] = _renumber(shard, part.samples["label"], own_names, number)
            extra_labels[:, 1] = _renumber(shard, extra_labels[:, 1], own_names, number)
        elif is_joined_by_name and (part.samples["label"] >= 0).any():
            raise UserError(
                f"{shard.name} has numbers for labels, while other shards have names, so their classes cannot be "
                "joined. Put a classes.txt beside it, or index them apart."
            )
        columns.append(part, extra_labels)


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
    shards = [head.shard.added_to(shard) for shard, head in zip(shards, heads)]
    addresses = [shard.address for shard in shards]
    total = sum(shard.samples for shard in shards)
    unused_fields = sorted({name for head in heads for name in head.unused_fields})[:MAX_UNUSED_FIELDS]
    _require_images(shards, total, unused_fields)
    numbering = _numbering(shards, heads, classes)
    # A scan's digest covers the names in its shard, but not those beside it.
    lists_beside = [own for own, head in zip(numbering.of_shards, heads) if own and not head.names]

    with Output(folder, INDEX).replacing() as partial:
        columns = _Columns(partial, heads, total)
        _append_parts(columns, shards, heads, parts, numbering)
        columns.finish()
        manifest = Manifest(
            version=VERSION,
            fingerprint=digest([shard.digest for shard in shards], numbering.classes, *lists_beside),
            samples=total,
            skipped=int(columns.label_counts[SKIPPED + _LABEL_SHIFT]),
            unlabelled=int(columns.label_counts[UNLABELLED + _LABEL_SHIFT]),
            image_bytes=columns.image_bytes,
            image_field=fields.image,
            label_field=fields.label,
            caption_field=fields.caption,
            unused_fields=unused_fields,
            columns=list(columns.strings),
            classes=numbering.classes,
            classes_given=classes_given,
            class_list=None if classes_given else lists_digest(addresses),
            class_counts=columns.label_counts[_LABEL_SHIFT:].tolist(),
            shards=[replace(shard, address=_stored_address(shard, folder)) for shard in shards],
            files={path.name: checksum(path) for path in sorted(partial.iterdir())},
        )
        manifest.write(partial)
        if numbering.classes:
            dataset = read_index(partial, "the data", addresses)
            check_range(dataset, len(numbering.classes), "its class list")
