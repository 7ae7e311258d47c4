"""A data set as the rest of swinvit sees it: numbered rows, each with a place, a key and labels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from swinvit.files import digest

SAMPLE = np.dtype([("offset", "<u8"), ("key_hash", "<u8"), ("size", "<u4"), ("label", "<i4")])
FILE_STAMP = np.dtype([("size", "<i8"), ("mtime_ns", "<i8"), ("ctime_ns", "<i8"), ("inode", "<u8")])
SKIPPED = -1  # the data says to leave this sample out
UNLABELLED = -2
IMAGE_EXTENSIONS = ("jpg", "jpeg", "webp", "png", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "avif")
MAX_IMAGE_BYTES = 1 << 28
MAX_CLASSES = 10_000_000
MIN_MAPPED_BYTES = 8192  # a smaller image is decoded whole in no more time than it takes to cut it
IMAGE_BYTES_A_MAP_BYTE = 14


class Encoded(NamedTuple):
    """An image's file, and the block map that `pack` may have stored with it."""

    data: bytes
    block_map: bytes = b""


def max_map_bytes(image_bytes: int) -> int:
    return image_bytes // IMAGE_BYTES_A_MAP_BYTE if image_bytes >= MIN_MAPPED_BYTES else 0


def key_hash(key: str) -> int:
    return xxhash.xxh3_64_intdigest(key.encode(errors="surrogateescape"))


def digest_of_images(hashes: ArrayLike) -> str:
    """`hashes` has the hash of each image's bytes."""
    return digest(np.asarray(hashes, "<u8").tobytes())


def blocks(size: int, block: int = 1 << 21) -> Iterator[slice]:
    """Yields slices for passing over a memory-mapped column in bounded memory."""
    return (slice(start, min(start + block, size)) for start in range(0, size, block))


@dataclass(frozen=True)
class Strings:
    """Many strings in two arrays, which can be memory-mapped."""

    text: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, strings: Sequence[str]) -> "Strings":
        encoded = [string.encode(errors="surrogateescape") for string in strings]
        text = np.frombuffer(b"".join(encoded), np.uint8)
        ends = np.cumsum([len(each) for each in encoded], dtype=np.int64)
        return cls(text, ends)

    def __getitem__(self, row: int) -> str:
        start = self.ends[row - 1] if row else 0
        return self.text[start : self.ends[row]].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        start = 0
        for block in blocks(len(self.ends), 1 << 16):
            ends = (self.ends[block] - start).tolist()
            text = self.text[start : start + ends[-1]].tobytes()
            for begin, end in zip([0, *ends], ends):
                yield text[begin:end].decode(errors="surrogateescape")
            start += ends[-1]


@dataclass(frozen=True)
class Shard:
    address: str  # an absolute path, or a remote address with any credentials it needs
    name: str
    size: int = 0  # of the file
    mtime_ns: int = 0
    samples: int = 0
    digest: str = ""  # of what the scan found in it
    span: tuple[int, int] | None = None  # where a tar lies inside an outer one
    images: str = ""  # the digest of its images' bytes, where indexing read them
    version: str = ""  # of a remote file: its ETag, or else its time
    checksum: str = ""  # of a remote file's bytes


@dataclass(frozen=True)
class Dataset:
    name: str  # safe to show
    fingerprint: str  # the same wherever the data is moved
    samples: np.ndarray
    keys: Strings
    class_counts: np.ndarray  # by first label
    classes: list[str] | None = None  # None where labels are bare numbers
    shards: list[Shard] = field(default_factory=list)
    files: Strings | None = None  # in place of shards, where each image is a file of its own
    extra_labels: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))  # (row, label), sorted
    captions: Strings | None = None
    skipped: int = 0
    unlabelled: int = 0
    image_bytes: int = 0
    file_stamps: np.ndarray = field(default_factory=lambda: np.empty(0, FILE_STAMP))  # of each loose file
    unused_fields: list[str] = field(default_factory=list)  # of its samples, which are not read
    other_files: dict[str, int] = field(default_factory=dict)  # how many of each suffix lie among its loose images
    doubt: str | None = None  # why its subfolders may not be its classes

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each shard or loose file, and then the number of rows."""
        if self.files is not None:
            return np.arange(len(self) + 1)
        return np.cumsum([0, *(shard.samples for shard in self.shards)])

    @cached_property
    def _rows_with_extra_labels(self) -> np.ndarray:
        return np.ascontiguousarray(self.extra_labels[:, 0])

    @property
    def class_names(self) -> list[str]:
        return self.classes or [str(label) for label in range(len(self.class_counts))]

    def shard_of(self, rows: np.ndarray | int) -> np.ndarray:
        return np.searchsorted(self.starts, rows, side="right") - 1

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, most labels that any of them has], padded with -1."""
        first = np.searchsorted(self._rows_with_extra_labels, rows)
        counts = np.searchsorted(self._rows_with_extra_labels, rows, side="right") - first
        labels = np.full((len(rows), 1 + counts.max(initial=0)), -1, np.int64)
        labels[:, 0] = self.samples["label"][rows]
        for extra in range(labels.shape[1] - 1):
            has_it = counts > extra
            labels[has_it, 1 + extra] = self.extra_labels[first[has_it] + extra, 1]
        return labels

    def where(self, row: int) -> str:
        """Returns a sample's place, as a message should name it."""
        if self.files is not None:
            return self.files[row]
        shard = self.shards[self.shard_of(row)]
        return f"{self.keys[row]} in {shard.name} at offset {self.samples['offset'][row]}"
