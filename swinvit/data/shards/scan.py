"""Finding the samples of one tar, by webdataset's rule: the key runs to the first dot of a member's base name."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from swinvit.data.classes import are_synsets
from swinvit.data.dataset import IMAGE_EXTENSIONS, MAX_IMAGE_BYTES, SAMPLE, UNLABELLED, Shard, key_hash
from swinvit.data.fields import NONE, Fields, Label, labels_in, labels_in_text, option_for
from swinvit.data.remote.addresses import redact
from swinvit.data.shards.field_choice import Field, choose_fields
from swinvit.data.shards.tar import DamagedShard, TarWalker
from swinvit.files import digest

MAX_TEXT_BYTES = 1 << 20
MAX_UNUSED_FIELDS = 40  # that are named; files with dots in their names each make up a field
Members = dict[str, tuple[int, int]]  # the offset and size of each of a sample's members
_REWRITE = "Write the shard again with each sample's files side by side, or unpack it and `swinvit pack` the folder."


@dataclass
class Scan:
    """What one shard holds. Where labels are names, `names` lists them and the numbers index it."""

    # Each row has the fields of SAMPLE. They are plain tuples, since those are quickest to make.
    rows: list[tuple[int, int, int, int]] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    extra_labels: list[tuple[int, int]] = field(default_factory=list)  # (row, label)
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
    key = ""
    members: Members = {}
    for name, offset, size in tar.members():
        base = name.rfind("/") + 1
        dot = name.find(".", base)
        if dot <= base:  # no field, or hidden like macOS's ._ files
            continue
        if name[:dot] != key:
            if members:
                yield key, members
            key = name[:dot]
            members = {}
        kind = name[dot + 1 :].lower()
        if kind in members:
            raise DamagedShard(tar.name, offset, f"{name} is there twice", _REWRITE)
        members[kind] = offset, size
    if members:
        yield key, members


def _first_offset(members: Members) -> int:
    offset, _ = next(iter(members.values()))
    return offset


def _text(tar: TarWalker, place: tuple[int, int]) -> str:
    offset, size = place
    if size > MAX_TEXT_BYTES:
        raise ValueError(f"its label or caption is above the limit of {MAX_TEXT_BYTES >> 20} MB")
    return tar.read(offset, size).decode().removeprefix("\ufeff")


def _json_of(tar: TarWalker, members: Members) -> dict[str, object]:
    if "json" not in members:
        return {}
    try:
        stored = json.loads(_text(tar, members["json"]))
    except (ValueError, RecursionError):
        if "cls" in members or "labels" in members:  # the label is elsewhere, so a broken .json does no harm
            return {}
        raise
    return stored if isinstance(stored, dict) else {}


def _value_at(stored: dict[str, object], name: str) -> object:
    """A dot in the name leads into a nested object."""
    if name in stored:
        return stored[name]
    outer, _, inner = name.partition(".")
    nested = stored.get(outer)
    if not (inner and isinstance(nested, dict)):
        raise ValueError(f"its .json has no field {name}")
    return _value_at(nested, inner)


class _Scanner:
    def __init__(self, tar: TarWalker, wanted: Fields) -> None:
        self.tar = tar
        self.wanted = wanted
        self.scan = Scan()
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

    def _labels(self, field: Field | None, members: Members, stored: dict[str, object]) -> list[Label]:
        if field is None:
            return []
        if field.in_json:
            return labels_in(_value_at(stored, field.name))
        return labels_in_text(_text(self.tar, members[field.name]))

    def _caption(self, field: Field | None, members: Members, stored: dict[str, object]) -> str:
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
            offset, _ = members[images[1]]
            raise DamagedShard(self.tar.name, offset, fault, remedy)
        if "cls" in members or key in self.scan.keys:
            fault = f"{key}.{next(iter(members))} has no image beside it, among {', '.join(members)}"
            raise DamagedShard(self.tar.name, _first_offset(members), fault, remedy)

    def add(self, key: str, members: Members) -> None:
        stored = _json_of(self.tar, members) if len(members) > 1 else {}
        choice = choose_fields(tuple(members), tuple(stored), self.wanted)
        if choice.unused and len(self.scan.unused_fields) < MAX_UNUSED_FIELDS:
            self.scan.unused_fields |= choice.unused
        if len(choice.images) != 1:
            self._refuse_unless_one_image(key, members, choice.images)
            return  # it is a README or the like
        offset, size = members[choice.images[0]]
        if size > MAX_IMAGE_BYTES:
            raise ValueError(f"its image is above the limit of {MAX_IMAGE_BYTES >> 20} MB")
        labels = self._numbered(self._labels(choice.label, members, stored))
        caption = self._caption(choice.caption, members, stored)
        self.scan.add(key, offset, size, labels, caption)
        if len(members) > 1:
            self.only_images = False


def _names_a_class(stem: str, has_samples: bool) -> bool:
    """Raw ImageNet has one tar a class and no label members. `train-0007.tar` with none is just unlabelled."""
    if are_synsets([stem]):
        return True
    is_generic = re.search(r"\d$|^(train|val|validation|test|shards?|data|images?)$", stem, re.IGNORECASE)
    return has_samples and not is_generic


def scan_shard(shard: Shard, path: str, wanted: Fields) -> Scan:
    """`path` is where the shard's bytes are now."""
    with open(path, "rb", buffering=0) as file:
        shown = redact(shard.address)
        if shard.span:
            shown += f"/{shard.name}"
        start, end = shard.span or (0, os.fstat(file.fileno()).st_size)
        scanner = _Scanner(TarWalker(file.fileno(), shown, start, end), wanted)
        for key, members in _samples(scanner.tar):
            try:
                scanner.add(key, members)
            except (ValueError, TypeError, RecursionError) as error:
                fault = f"cannot read the sample {key} ({error})"
                remedy = f"Mend it, or name the right field, or `none`, with {option_for('label')} or --caption-field."
                raise DamagedShard(shown, _first_offset(members), fault, remedy) from None
    scan = scanner.scan
    scan.names = list(scanner.numbers)
    stem = re.sub(r"\.(tar(\.\w+)?|tgz)$", "", shard.name, flags=re.IGNORECASE)
    if scanner.only_images and _names_a_class(stem, has_samples=bool(scan.keys)) and wanted.label != NONE:
        scan.rows = [(offset, hashed_key, size, 0) for offset, hashed_key, size, _ in scan.rows]
        scan.names = [stem]
    return scan


def inner_tars(shard: Shard) -> list[Shard]:
    """Returns the tars inside an outer one, as raw ImageNet-21K is downloaded. A tar of images has none."""
    found = []
    with open(shard.address, "rb", buffering=0) as file:
        tar = TarWalker(file.fileno(), shard.address, 0, os.fstat(file.fileno()).st_size)
        try:
            for name, offset, size in tar.members():
                base = os.path.basename(name)
                if base.startswith("."):
                    continue
                if base.endswith(".tar"):
                    found.append(Shard(shard.address, base, span=(offset, offset + size)))
                elif base.rpartition(".")[2].lower() in IMAGE_EXTENSIONS:
                    return []
        except DamagedShard:
            if found:  # otherwise it may be an ordinary shard, whose scan will report it
                raise
    return sorted(found, key=lambda inner: inner.name)
