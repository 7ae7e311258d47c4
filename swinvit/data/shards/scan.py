"""Finding the samples of one tar, by webdataset's rule: the key runs to the first dot of a member's base name."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from swinvit.data.dataset import IMAGE_EXTENSIONS, MAX_IMAGE_BYTES, SAMPLE, UNLABELLED, Shard, key_hash
from swinvit.data.fields import NONE, Fields, Label, labels_in, labels_in_text, like_captions, like_labels, option_for
from swinvit.data.remote.addresses import redact
from swinvit.data.shards.tar import DamagedShard, TarWalker
from swinvit.files import digest

MAX_TEXT_BYTES = 1 << 20
MAX_UNUSED_FIELDS = 40  # that are named; files with dots in their names each make up a field
Members = dict[str, tuple[int, int]]  # the offset and size of each of a sample's members
_REWRITE = "Write the shard again with each sample's files side by side, or unpack it and `swinvit pack` the folder."


@dataclass
class Scan:
    """What one shard holds. Where labels are names, `names` lists them and the numbers index it."""

    rows: list[tuple[int, int, int, int]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    extra_labels: list[tuple[int, int]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    unused_fields: set[str] = field(default_factory=set)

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
        captions = self.captions if any(self.captions) else []
        return digest(self.samples.tobytes(), self.extra_labels, self.names, captions)


def _samples(tar: TarWalker) -> Iterator[tuple[str, Members]]:
    key, members = "", Members()
    for name, offset, size in tar.members():
        base = name.rfind("/") + 1
        dot = name.find(".", base)
        if dot <= base:  # no field, or hidden like macOS's ._ files
            continue
        if name[:dot] != key:
            if members:
                yield key, members
            key, members = name[:dot], {}
        kind = name[dot + 1 :].lower()
        if kind in members:
            raise DamagedShard(tar.name, offset, f"{name} is there twice", _REWRITE)
        members[kind] = offset, size
    if members:
        yield key, members


class _Field(NamedTuple):
    name: str
    in_json: bool


class _Choice(NamedTuple):
    images: list[str]  # more than one where it is not clear
    label: _Field | None
    caption: _Field | None
    unused: frozenset[str]


def _images_among(members: tuple[str, ...], wanted: str | None, usual_names_only: bool) -> list[str]:
    if wanted:
        return [name for name in members if name == wanted.lower().removeprefix(".")]
    images = [name for name in members if name.rpartition(".")[2] in IMAGE_EXTENSIONS]
    plain = [name for name in IMAGE_EXTENSIONS if name in members]
    # With a label or caption this is one sample with, say, a mask. Without, two files may have collided.
    if not plain or len(images) == len(members):
        return images
    may_be_the_mask = plain[0] == "png" and any(name.endswith(("jpg", "jpeg")) for name in images)
    return images if may_be_the_mask and not usual_names_only else plain[:1]


def _named(wanted: str, members: tuple[str, ...], keys: tuple[str, ...]) -> _Field:
    member, key = wanted.lower().removeprefix("."), wanted.removeprefix("json.")
    if key in keys or key.partition(".")[0] in keys:
        return _Field(key, in_json=True)
    if member in members:
        return _Field(member, in_json=False)
    raise ValueError(f"it has no field {wanted}, only {', '.join([*members, *keys])}")


def _choose_text(
    wanted: str | None, usual: list[_Field], others: list[str], members: tuple[str, ...], keys: tuple[str, ...]
) -> _Field | None:
    """The field that is named, else one of the usual name, else the only other one that fits."""
    if wanted:
        return None if wanted == NONE else _named(wanted, members, keys)
    for each in usual:
        if each.name in (keys if each.in_json else members):
            return each
    return _Field(others[0], others[0] not in members) if len(others) == 1 else None


@lru_cache(maxsize=1024)  # most samples of a shard have the same fields
def _choose(members: tuple[str, ...], keys: tuple[str, ...], wanted: Fields) -> _Choice:
    images = _images_among(members, wanted.image, wanted.usual_names_only)
    if not images:
        return _Choice([], None, None, frozenset(members))
    names = [name for name in (*members, *keys) if name != "json" and name not in images]
    candidates = [] if wanted.usual_names_only else names
    usual_labels = [_Field("labels", False), _Field("cls", False), _Field("label", True)]
    label = _choose_text(wanted.label, usual_labels, like_labels(candidates), members, keys)
    caption = _choose_text(wanted.caption, [_Field("txt", False)], like_captions(candidates), members, keys)
    used = {each.name for each in (label, caption) if each}
    if "labels" in used:
        used.add("cls")  # `pack` repeats the first label there, for other readers
    return _Choice(images, label, caption, frozenset(names) - used)


def _text(tar: TarWalker, place: tuple[int, int]) -> str:
    if place[1] > MAX_TEXT_BYTES:
        raise ValueError(f"its label or caption is above the limit of {MAX_TEXT_BYTES >> 20} MB")
    return tar.read(*place).decode().removeprefix("\ufeff")


def _json_of(tar: TarWalker, members: Members) -> dict[str, Any]:
    if "json" not in members:
        return {}
    is_needed = "cls" not in members and "labels" not in members
    with suppress(*() if is_needed else (ValueError, RecursionError)):
        stored = json.loads(_text(tar, members["json"]))
        return stored if isinstance(stored, dict) else {}
    return {}


def _value_at(stored: Any, name: str) -> Any:
    """A dot in the name leads into a nested object."""
    if name in stored:
        return stored[name]
    outer, _, inner = name.partition(".")
    if not (inner and isinstance(stored.get(outer), dict)):
        raise ValueError(f"its .json has no field {name}")
    return _value_at(stored[outer], inner)


class _Scanner:
    def __init__(self, tar: TarWalker, wanted: Fields) -> None:
        self.tar, self.wanted, self.scan = tar, wanted, Scan()
        self.numbers: dict[str, int] = {}  # of the labels that are names
        self.has_numbers = False
        self.only_images = True

    def _numbered(self, labels: list[Label]) -> list[int]:
        numbers = []
        for label in labels:
            if isinstance(label, str):
                numbers.append(self.numbers.setdefault(label, len(self.numbers)))
            else:
                numbers.append(label)
                self.has_numbers = True
        if self.numbers and self.has_numbers:
            raise ValueError(f"labels are all names or all numbers, and it has {labels}")
        return numbers

    def _labels(self, field: _Field | None, members: Members, stored: dict[str, Any]) -> list[Label]:
        if field is None:
            return []
        if field.in_json:
            return labels_in(_value_at(stored, field.name))
        return labels_in_text(_text(self.tar, members[field.name]))

    def _caption(self, field: _Field | None, members: Members, stored: dict[str, Any]) -> str:
        if field is None:
            return ""
        value = _value_at(stored, field.name) if field.in_json else _text(self.tar, members[field.name])
        if isinstance(value, list):
            if len(value) > 1:
                self.scan.unused_fields.add(f"{field.name} after the first")
            value = value[0] if value else None
        if not isinstance(value, str | None):
            raise ValueError(f"its caption {field.name} is not text")
        return (value or "").strip()

    def _refuse_unless_one_image(self, key: str, members: Members, images: list[str]) -> None:
        remedy = f"Name the image with {option_for('image')}. If that is not the cause: {_REWRITE}"
        if images:
            fault = f"{key}.{images[0]} and {key}.{images[1]} share a key, which ends at the first dot"
            raise DamagedShard(self.tar.name, members[images[1]][0], fault, remedy)
        if "cls" in members or (self.scan.keys and key in self.scan.keys):
            fault = f"{key}.{next(iter(members))} has no image beside it, among {', '.join(members)}"
            raise DamagedShard(self.tar.name, next(iter(members.values()))[0], fault, remedy)

    def add(self, key: str, members: Members) -> None:
        stored = _json_of(self.tar, members) if len(members) > 1 else {}
        choice = _choose(tuple(members), tuple(stored), self.wanted)
        if choice.unused and len(self.scan.unused_fields) < MAX_UNUSED_FIELDS:
            self.scan.unused_fields |= choice.unused
        if len(choice.images) != 1:
            return self._refuse_unless_one_image(key, members, choice.images)  # else it is a README or the like
        offset, size = members[choice.images[0]]
        if size > MAX_IMAGE_BYTES:
            raise ValueError(f"its image is above the limit of {MAX_IMAGE_BYTES >> 20} MB")
        labels = self._numbered(self._labels(choice.label, members, stored))
        self.scan.add(key, offset, size, labels, self._caption(choice.caption, members, stored))
        self.only_images &= len(members) == 1


def _names_a_class(stem: str) -> bool:
    """Raw ImageNet has one tar a class and no label members. `train-0007.tar` with none is just unlabelled."""
    if re.fullmatch(r"n\d{8}", stem):
        return True
    return not re.search(r"\d$|^(train|val|validation|test|shards?|data|images?)$", stem, re.IGNORECASE)


def scan_shard(shard: Shard, path: str, wanted: Fields) -> Scan:
    """`path` is where the shard's bytes are now."""
    with open(path, "rb", buffering=0) as file:
        shown = redact(shard.address) + (f"/{shard.name}" if shard.span else "")
        start, end = shard.span or (0, os.fstat(file.fileno()).st_size)
        scanner = _Scanner(TarWalker(file.fileno(), shown, start, end), wanted)
        for key, members in _samples(scanner.tar):
            try:
                scanner.add(key, members)
            except (ValueError, TypeError, RecursionError) as error:
                fault = f"cannot read the sample {key} ({error})"
                remedy = f"Mend it, or name the right field, or `none`, with {option_for('label')} or --caption-field."
                raise DamagedShard(shown, next(iter(members.values()))[0], fault, remedy) from None
    scan, stem = scanner.scan, re.sub(r"\.(tar(\.\w+)?|tgz)$", "", shard.name, flags=re.IGNORECASE)
    scan.names = list(scanner.numbers)
    is_a_class = _names_a_class(stem) and (scan.keys or re.fullmatch(r"n\d{8}", stem))
    if scanner.only_images and is_a_class and wanted.label != NONE:
        scan.rows = [(*row[:3], 0) for row in scan.rows]
        scan.names = [stem]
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
