"""Finding the samples of one tar, by webdataset's rule: the key runs to the first dot of a member's base name."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swinvit.data.addresses import redact
from swinvit.data.dataset import IMAGE_EXTENSIONS, MAX_CLASSES, MAX_IMAGE_BYTES, SAMPLE, UNLABELLED, Shard, key_hash
from swinvit.data.tar import DamagedShard, TarWalker
from swinvit.files import digest

MAX_TEXT_BYTES = 1 << 20
Fields = dict[str, tuple[int, int]]  # offset and size
_REWRITE = "Write the shard again with each sample's files side by side, or unpack it and `swinvit pack` the folder."


@dataclass
class Scan:
    """What one shard holds. Where labels are names, `names` lists them and the numbers index it."""

    rows: list[tuple[int, int, int, int]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    extra_labels: list[tuple[int, int]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add(self, key: str, offset: int, size: int, labels: list[int], caption: str = "") -> None:
        if len(labels) > 1:
            self.extra_labels += [(len(self.rows), label) for label in labels[1:]]
        self.rows.append((offset, key_hash(key), size, labels[0] if labels else UNLABELLED))
        self.keys.append(key)
        self.captions.append(caption)

    @property
    def samples(self) -> np.ndarray:
        return np.array(self.rows, SAMPLE)

    @property
    def digest(self) -> str:
        return digest(
            self.samples.tobytes(), self.extra_labels, self.names, self.captions if any(self.captions) else []
        )


def _samples(tar: TarWalker) -> Iterator[tuple[str, Fields]]:
    key, fields = "", Fields()
    for name, offset, size in tar.members():
        base = name.rfind("/") + 1
        dot = name.find(".", base)
        if dot <= base:  # no field, or hidden like macOS's ._ files
            continue
        if name[:dot] != key:
            if fields:
                yield key, fields
            key, fields = name[:dot], {}
        if (kind := name[dot + 1 :].lower()) in fields:
            raise DamagedShard(tar.name, offset, f"{name} is there twice", _REWRITE)
        fields[kind] = offset, size
    if fields:
        yield key, fields


def _image_of(tar: TarWalker, key: str, fields: Fields) -> tuple[int, int] | None:
    if "jpg" in fields and "cls" in fields:
        return fields["jpg"]
    images = [kind for kind in fields if kind.rpartition(".")[2] in IMAGE_EXTENSIONS]
    if len(images) > 1:
        # With a label or caption this is one sample with, say, a mask. Without, two files may have collided.
        plain = [kind for kind in IMAGE_EXTENSIONS if kind in fields]
        if not plain or len(images) == len(fields):
            fault = f"{key}.{images[0]} and {key}.{images[1]} share a key, which ends at the first dot"
            raise DamagedShard(tar.name, fields[images[1]][0], fault, _REWRITE)
        images = plain
    return fields[images[0]] if images else None


def _text(tar: TarWalker, place: tuple[int, int]) -> str:
    if place[1] > MAX_TEXT_BYTES:
        raise ValueError(f"its label or caption is above the limit of {MAX_TEXT_BYTES >> 20} MB")
    return tar.read(*place).decode().removeprefix("\ufeff")


def _labels_of(tar: TarWalker, fields: Fields, label_field: str | None) -> list[Any]:
    if not label_field and (place := fields.get("labels") or fields.get("cls")):
        words = _text(tar, place).split()
        return [int(word) for word in words or [""]]
    stored = json.loads(_text(tar, fields["json"])) if "json" in fields else {}
    if label_field and (not isinstance(stored, dict) or label_field not in stored):
        raise ValueError(f"its .json has no field {label_field}")
    value = stored.get(label_field or "label") if isinstance(stored, dict) else None
    return [] if value is None else list(dict.fromkeys(value)) if isinstance(value, list) else [value]


def _names_a_class(stem: str, keys: list[str]) -> bool:
    """Raw ImageNet has one tar a class and no label members. `train-0007.tar` with none is just unlabelled."""
    if re.fullmatch(r"n\d{8}", stem):
        return True
    return not re.search(r"\d$|^(train|val|validation|test|shards?|data|images?)$", stem, re.IGNORECASE) and bool(keys)


def scan_shard(shard: Shard, path: str, label_field: str | None = None) -> Scan:
    """`path` is where the shard's bytes are now."""
    scan, names, only_images, numbered = Scan(), dict[str, int](), True, False
    with open(path, "rb", buffering=0) as file:
        shown = redact(shard.address) + (f"/{shard.name}" if shard.span else "")
        tar = TarWalker(file.fileno(), shown, *(shard.span or (0, os.fstat(file.fileno()).st_size)))
        for key, fields in _samples(tar):
            offset = next(iter(fields.values()))[0]
            if not (image := _image_of(tar, key, fields)):
                if "cls" in fields or key in scan.keys:
                    raise DamagedShard(shown, offset, f"{key}.{next(iter(fields))} has no image beside it", _REWRITE)
                continue  # a README or the like
            try:
                if image[1] > MAX_IMAGE_BYTES:
                    raise ValueError(f"its image is above the limit of {MAX_IMAGE_BYTES >> 20} MB")
                labels = _labels_of(tar, fields, label_field)
                for i, label in enumerate(labels):
                    if isinstance(label, str) and not numbered:
                        labels[i] = names.setdefault(label, len(names))
                    elif type(label) is int and -1 <= label < MAX_CLASSES and not names:
                        numbered = True
                    else:
                        raise ValueError(f"labels are all names, or all whole numbers from -1 up, not {label!r}")
                caption = _text(tar, fields["txt"]).strip() if "txt" in fields else ""
            except (ValueError, TypeError, RecursionError) as error:
                remedy = "Mend the sample, or name the right field with data.label_field or --label-field."
                raise DamagedShard(shown, offset, f"cannot read the sample {key} ({error})", remedy) from None
            only_images &= len(fields) == 1
            scan.add(key, *image, labels, caption)
    stem = re.sub(r"\.(tar|tar\.gz|tgz)$", "", shard.name, flags=re.IGNORECASE)
    if only_images and _names_a_class(stem, scan.keys):
        scan.rows, names = [(*row[:3], 0) for row in scan.rows], {stem: 0}
    scan.names = list(names)
    return scan


def inner_tars(shard: Shard) -> list[Shard]:
    """The tars inside an outer one, as raw ImageNet-21K is downloaded. None, where it holds images."""
    found = []
    with open(shard.address, "rb", buffering=0) as file:
        try:
            for name, offset, size in TarWalker(
                file.fileno(), shard.address, 0, os.fstat(file.fileno()).st_size
            ).members():
                base = os.path.basename(name)
                if base.endswith(".tar") and base[0] != ".":
                    found.append(Shard(shard.address, base, span=(offset, offset + size)))
                elif base.rpartition(".")[2].lower() in IMAGE_EXTENSIONS and base[0] != ".":
                    return []
        except DamagedShard:
            if found:  # otherwise it may be an ordinary shard, whose scan will report it
                raise
    return sorted(found, key=lambda inner: inner.name)
