"""Fingerprinting a data set and searching it, a block of rows at a time. Each finished block is a file."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.data.dataset import Dataset, blocks
from swinvit.data.decode import BadImage
from swinvit.data.reader import Reader
from swinvit.dedup import fingerprint, verify
from swinvit.dedup.search import CANDIDATES, Searcher
from swinvit.files import atomic, digest
from swinvit.processes import ArrayTask, parallel_map

BLOCK_ROWS = 4096  # part of the stored format
MAX_SEARCHED_AT_ONCE = 200_000  # test images; each takes 15 kB while its index is built
MAX_COPIES = 768  # of one corpus image among the test images
STORED = np.dtype([("picture", np.uint8, (fingerprint.SIDE, fingerprint.SIDE)), ("readable", bool)])
MATCH = np.dtype([("row", np.int64), ("test", np.int64), ("score", np.float32)])


def _save(path: Path, array: np.ndarray) -> np.ndarray:
    content = io.BytesIO()
    np.save(content, array)  # straight to a file on a full disk, it can write a part and report nothing
    with atomic(path) as partial_path:
        partial_path.write_bytes(content.getbuffer())
    return array


@dataclass(frozen=True)
class Fingerprints:
    dataset: Dataset
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / f"v{fingerprint.VERSION}" / self.dataset.stamp

    def blocks(self) -> list[slice]:
        return list(blocks(len(self.dataset), BLOCK_ROWS))

    def path(self, block: slice) -> Path:
        return self.folder / f"{block.start // BLOCK_ROWS:07d}.npy"

    def of(self, block: slice) -> np.ndarray:
        """From disk, or else from the images."""
        if self.path(block).exists():
            return np.load(self.path(block), mmap_mode="r", allow_pickle=False)
        reader, result = Reader(self.dataset), np.zeros(block.stop - block.start, STORED)
        for part in blocks(len(result), 256):
            for at, data in enumerate(reader.read(np.arange(part.start, part.stop) + block.start), part.start):
                try:
                    result[at] = fingerprint.fingerprint(data), True
                except BadImage:
                    continue  # listed at the end, from its flag
        return _save(self.path(block), result)

    def complete(self) -> None:
        missing = [block for block in self.blocks() if not self.path(block).exists()]
        list(parallel_map(lambda block: len(self.of(block)), missing, f"Fingerprinting {self.dataset.name}"))

    def take(self, rows: np.ndarray) -> np.ndarray:
        """For sorted rows."""
        parts = [
            self.of(b)[rows[rows.searchsorted(b.start) : rows.searchsorted(b.stop)] - b.start]
            for b in self.blocks()
            if rows.searchsorted(b.start) < rows.searchsorted(b.stop)
        ]
        return np.concatenate([np.zeros(0, STORED), *parts])

    def unreadable(self) -> list[int]:
        return [b.start + at for b in self.blocks() for at in np.flatnonzero(~self.of(b)["readable"]).tolist()]


def find_copies(searcher: Searcher, pictures: np.ndarray) -> np.ndarray:
    """Each pair once, with its best score."""
    found, pending, slots = [], np.arange(len(pictures)), CANDIDATES
    while len(pending) and slots <= MAX_COPIES:
        part = np.ascontiguousarray(pictures[pending])
        candidates = searcher.candidates(part, slots)
        scores = verify.verify(part, searcher.fingerprints, candidates)
        accepted = candidates[scores >= verify.THRESHOLD]
        found.append(
            np.rec.fromarrays([pending[accepted[:, 0]], accepted[:, 1], scores[scores >= verify.THRESHOLD]], MATCH)
        )
        # An image whose candidates were nearly all copies may have more.
        pending, slots = pending[np.bincount(accepted[:, 0], minlength=len(part)) > slots - verify.PATIENCE], slots * 8
    pairs = np.sort(np.concatenate(found).view(MATCH), order=["row", "test", "score"])
    return pairs[np.append((np.diff(pairs["row"]) != 0) | (np.diff(pairs["test"]) != 0), True)[: len(pairs)]]


def _search_block(corpus: Fingerprints, searcher: Searcher, folder: Path, block: slice) -> None:
    pairs = find_copies(searcher, corpus.of(block)["picture"])
    pairs["row"] += block.start
    _save(folder / corpus.path(block).name, pairs)


def search(
    corpus: Fingerprints, tests: Sequence[tuple[Fingerprints, np.ndarray]], work: Path, task: ArrayTask | None
) -> Iterator[np.ndarray]:
    """The matches, where `test` counts through the given rows of all `tests`. An array's `task` yields none."""
    starts = np.cumsum([0, *(len(rows) for _, rows in tests)])
    name = digest(
        fingerprint.VERSION,
        verify.VERSION,
        corpus.dataset.stamp,
        *(x for f, rows in tests for x in (f.dataset.stamp, rows.tobytes())),
    )
    for group in blocks(int(starts[-1]), MAX_SEARCHED_AT_ONCE):
        folder = work / name / str(group.start)
        if pending := [
            b for b in (task or ArrayTask()).share(corpus.blocks()) if not (folder / corpus.path(b).name).exists()
        ]:
            say(f"Preparing the search among {group.stop - group.start:,} images. A first run also compiles it.")
            parts = [
                f.take(rows[max(0, group.start - at) : max(0, group.stop - at)]) for (f, rows), at in zip(tests, starts)
            ]
            searcher = Searcher(np.concatenate([part["picture"] for part in parts]))
            find_copies(searcher, searcher.fingerprints[:1])  # compiles once, before the workers are forked
            list(
                parallel_map(
                    partial(_search_block, corpus, searcher, folder), pending, f"Searching, in blocks of {BLOCK_ROWS}"
                )
            )
        for block in [] if task else corpus.blocks():
            pairs = np.load(folder / corpus.path(block).name, allow_pickle=False)
            pairs["test"] += group.start
            yield pairs
