"""A part is one shard's share of an index: a line of JSON, which is its head, and then arrays."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from swinvit.data.dataset import SAMPLE, Shard, Strings
from swinvit.data.shards.scan import Scan
from swinvit.partials import atomic

STRING_COLUMNS = ("keys", "captions")


@dataclass(frozen=True)
class ShardFacts:
    """The fields of a `Shard` that scanning it fills in."""

    size: int
    mtime_ns: int
    samples: int
    digest: str
    images: str = ""
    version: str = ""
    checksum: str = ""

    def added_to(self, shard: Shard) -> Shard:
        return replace(shard, **vars(self))


@dataclass(frozen=True)
class PartHead:
    shard: ShardFacts
    names: list[str]  # of the labels, where the shard has names for them
    keys: int  # bytes of text
    captions: int  # bytes of text
    extra_labels: list[tuple[int, int]]  # (row in the shard, label)
    unused_fields: list[str] = field(default_factory=list)

    def text_bytes(self, column: str) -> int:
        return self.keys if column == "keys" else self.captions


class PartColumns(NamedTuple):
    samples: np.ndarray
    strings: dict[str, Strings]  # for each of STRING_COLUMNS


def write_part(path: Path, shard: Shard, scan: Scan) -> None:
    keys = Strings.of(scan.keys)
    captions = Strings.of(scan.captions)
    facts = ShardFacts(
        size=shard.size,
        mtime_ns=shard.mtime_ns,
        samples=len(scan.rows),
        digest=scan.digest,
        images=shard.images,
        version=shard.version,
        checksum=shard.checksum,
    )
    head = PartHead(
        shard=facts,
        names=scan.names,
        keys=len(keys.text),
        captions=len(captions.text),
        extra_labels=scan.extra_labels,
        unused_fields=sorted(scan.unused_fields),
    )
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(json.dumps(head, default=vars).encode() + b"\n")
        for array in (scan.samples, keys.ends, keys.text, captions.ends, captions.text):
            file.write(array.tobytes())


def _read_head(file: BinaryIO) -> PartHead:
    stored = json.loads(file.readline())
    stored["shard"] = ShardFacts(**stored["shard"])
    return PartHead(**stored)


def _read_array(file: BinaryIO, dtype: np.dtype, length: int) -> np.ndarray:
    return np.frombuffer(file.read(length * dtype.itemsize), dtype)


def part_head(path: Path) -> PartHead:
    with path.open("rb") as file:
        return _read_head(file)


def part_columns(path: Path) -> PartColumns:
    with path.open("rb") as file:
        head = _read_head(file)
        samples = _read_array(file, SAMPLE, head.shard.samples).copy()  # merging may renumber its labels
        strings = {}
        for column in STRING_COLUMNS:
            ends = _read_array(file, np.dtype(np.int64), head.shard.samples)
            text = _read_array(file, np.dtype(np.uint8), head.text_bytes(column))
            strings[column] = Strings(text, ends)
    return PartColumns(samples, strings)
