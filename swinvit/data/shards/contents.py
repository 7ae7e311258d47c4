"""Telling whether a data set's images have changed, without reading them every time.

A data set's *fingerprint* covers its keys, labels and the images' sizes. Its *contents* are a digest of the images'
bytes, and are the same wherever the data is copied. A *stamp* is what the file system or server says of some files.
It is cheap, and changes whenever they may have, so contents are remembered under it.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
import xxhash

from swinvit.console import track
from swinvit.data.dataset import Dataset, Shard, blocks, digest_of_images
from swinvit.data.remote.addresses import is_remote
from swinvit.data.shards.reader import Reader
from swinvit.disks import cache_home
from swinvit.files import digest, write_text

CHEAP_BYTES = 10 << 30  # this much is read without being asked; more only where a claim depends on it
FILES_A_PIECE = 4096  # part of the digest's definition
THREADS = 16  # a shared disk is slow to answer, and hashing frees the GIL
IMAGES_A_READ = 256  # which bounds the memory that hashing takes


def hash_images(reader: Reader, rows: np.ndarray) -> np.ndarray:
    images = (image for part in blocks(len(rows), IMAGES_A_READ) for image in reader.read(rows[part]))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, images), np.uint64)


def _recall(stamp: str) -> str | None:
    with suppress(OSError):
        return (cache_home() / "contents" / stamp).read_text() or None
    return None


def _remember(stamp: str, contents: str) -> None:
    with suppress(OSError):  # without a cache, the images are only read again next time
        write_text(cache_home() / "contents" / stamp, contents)


class Contents:
    """Works piece by piece, where a piece is a shard or a run of loose files, so only changed ones are read again."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.dataset = reader.dataset
        if self.dataset.shards:
            self.starts = self.dataset.starts
        else:
            size = len(self.dataset)
            self.starts = np.append(np.arange(0, size, FILES_A_PIECE), size)
        self.indexed: dict[int, str] = {}  # the digests in the index that still hold

    def _rows(self, piece: int) -> np.ndarray:
        return np.arange(self.starts[piece], self.starts[piece + 1])

    def _stamp_shards(self, shards: Sequence[Shard]) -> list[str]:
        stat = cache(os.stat)  # thousands of tars may lie in one outer tar

        def stamp(piece: int) -> str:
            shard = shards[piece]
            if is_remote(shard.address):
                facts = [shard.address, shard.size, shard.version]
                as_indexed = True  # opening has asked the server
            else:
                status = stat(shard.address)
                facts = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
                as_indexed = (status.st_size, status.st_mtime_ns) == (shard.size, shard.mtime_ns)
            if shard.images and as_indexed:
                self.indexed[piece] = shard.images
                return shard.images
            return digest(shard.digest, shard.span, facts)

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(stamp, range(len(shards))))

    @cached_property
    def stamps(self) -> list[str]:
        if self.dataset.shards:
            return self._stamp_shards(self.dataset.shards)
        pieces = blocks(len(self.dataset), FILES_A_PIECE)
        return [digest(self.dataset.file_stamps[piece].tobytes()) for piece in pieces]

    def stamp_of(self, rows: np.ndarray) -> str:
        """Returns a stamp for these sorted rows, which changes when any of their images may have."""
        if not self.dataset.shards:
            return digest(self.dataset.file_stamps[rows].tobytes())
        pieces = self.dataset.shard_of(rows)
        rows_within_pieces = rows - self.starts[pieces]
        return digest(rows_within_pieces.tobytes(), [self.stamps[piece] for piece in np.unique(pieces)])

    def known(self) -> str | None:
        """Returns the digest of the contents, if no image has to be read for it."""
        if len(self.stamps) == len(self.indexed):
            return digest(self.stamps)
        return _recall(digest(self.stamps))

    def read(self, hashes: np.ndarray | None = None) -> str:
        """Returns the digest. `hashes` are those of all images, from a caller who has read them anyway."""

        def of_piece(piece: int) -> str:
            if hashes is not None:
                return digest_of_images(hashes[self._rows(piece)])
            if found := self.indexed.get(piece) or _recall(self.stamps[piece]):
                return found
            found = digest_of_images(hash_images(self.reader, self._rows(piece)))
            _remember(self.stamps[piece], found)
            return found

        if found := self.known():
            return found
        pieces = range(len(self.stamps))
        pool = ThreadPoolExecutor(THREADS)
        try:
            digests = track(pool.map(of_piece, pieces), f"Checksumming {self.dataset.name}", len(pieces))
            found = digest(list(digests))
        finally:
            pool.shutdown(cancel_futures=True)
        _remember(digest(self.stamps), found)
        return found

    def if_cheap(self) -> str | None:
        return self.read() if self.dataset.image_bytes <= CHEAP_BYTES else self.known()


def contents_of(dataset: Dataset) -> str:
    return Contents(Reader(dataset)).read()


def version_of(dataset: Dataset) -> str:
    """The key of saved work that depends on a data set: on its keys, its labels and its images."""
    contents = Contents(Reader(dataset))
    return digest(dataset.fingerprint, contents.read() if dataset.image_bytes <= CHEAP_BYTES else contents.stamps)
