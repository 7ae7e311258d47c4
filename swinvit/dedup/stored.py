"""The fingerprints of some of a data set's images, made a block at a time and kept on disk."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.lib.recfunctions import repack_fields

from swinvit.data.dataset import Dataset, blocks
from swinvit.data.images.decode import BadImage
from swinvit.data.shards.contents import Contents
from swinvit.data.shards.reader import Reader
from swinvit.dedup import fingerprint
from swinvit.partials import atomic
from swinvit.processes import parallel_map

BLOCK_ROWS = 4096
READ_AT_ONCE = 256  # images, which bounds the memory that their files take
FACTS = np.dtype([("readable", bool), ("file_hash", "<u8"), ("top_hash", "<u8")])
STORED = np.dtype([("picture", np.uint8, (fingerprint.SIDE, fingerprint.SIDE)), *FACTS.descr])


def load_or_make(path: Path, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Returns the array at `path`, which is made and saved if it is not there."""
    if path.exists():
        return np.load(path, mmap_mode="r", allow_pickle=False)
    array = make()
    content = io.BytesIO()
    np.save(content, array)  # straight to a file on a full disk, it can write a part and report nothing
    with atomic(path) as partial:
        partial.write_bytes(content.getbuffer())
    return array


@dataclass(frozen=True)
class Fingerprints:
    """A block's file is named by the stamp of its images, so a change to some images costs only their blocks."""

    contents: Contents
    folder: Path
    stored_rows: np.ndarray  # sorted; those that the blocks cover
    rows: np.ndarray  # sorted; those of them that this object stands for

    @classmethod
    def of(cls, dataset: Dataset, rows: np.ndarray, root: Path) -> "Fingerprints":
        return cls(Contents(Reader(dataset)), root / f"v{fingerprint.VERSION}", rows, rows)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dataset(self) -> Dataset:
        return self.contents.dataset

    @property
    def stamp(self) -> str:
        return self.contents.stamp_of(self.rows)

    def only(self, rows: np.ndarray) -> "Fingerprints":
        return replace(self, rows=rows)

    def in_parts(self, size: int) -> list["Fingerprints"]:
        return [self.only(self.rows[part]) for part in blocks(len(self), size)]

    def _compute(self, rows: np.ndarray) -> np.ndarray:
        result = np.zeros(len(rows), STORED)
        for part in blocks(len(rows), READ_AT_ONCE):
            for at, data in enumerate(self.contents.reader.read(rows[part]), part.start):
                result["file_hash"][at] = xxhash.xxh3_64_intdigest(data)
                try:
                    result["picture"][at], result["top_hash"][at] = fingerprint.fingerprint(data)
                except BadImage:
                    continue  # listed at the end, from its flag
                result["readable"][at] = True
        return result

    def _rows_of(self, block: int) -> np.ndarray:
        return self.stored_rows[block * BLOCK_ROWS : (block + 1) * BLOCK_ROWS]

    def _path(self, block: int) -> Path:
        return self.folder / f"{self.contents.stamp_of(self._rows_of(block))}.npy"

    def _block(self, block: int) -> np.ndarray:
        return load_or_make(self._path(block), lambda: self._compute(self._rows_of(block)))

    def _places(self) -> list[tuple[int, np.ndarray]]:
        """Returns each block that holds any of the rows, and where in it they are."""
        numbers, places = np.divmod(self.stored_rows.searchsorted(self.rows), BLOCK_ROWS)
        used, starts = np.unique(numbers, return_index=True)
        return list(zip(used.tolist(), np.split(places, starts[1:])))

    def complete(self) -> None:
        """Makes the blocks that are missing on all cores. Otherwise they are made when they are asked for."""
        missing = [block for block, _ in self._places() if not self._path(block).exists()]
        list(parallel_map(lambda block: len(self._block(block)), missing, f"Fingerprinting {self.dataset.name}"))

    def pictures(self) -> np.ndarray:
        """Returns uint8 [rows, SIDE, SIDE]."""
        parts = [np.zeros(0, STORED)["picture"]]
        for block, places in self._places():
            parts.append(self._block(block)["picture"][places])
        return np.concatenate(parts)

    def facts(self) -> np.ndarray:
        """Returns a record of FACTS for each row."""
        names = list(FACTS.names or ())
        parts = [np.zeros(0, FACTS)]
        for block, places in self._places():
            parts.append(repack_fields(self._block(block)[names])[places])
        return np.concatenate(parts)
