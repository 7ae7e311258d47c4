"""Finding images whose decoded pixels are the same, whatever they show and whatever their format.

Every fingerprint has a hash of its image's size and top row, which costs little. Only images that agree in that are
decoded whole.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinvit.dedup import fingerprint
from swinvit.dedup.stored import Fingerprints, load_or_make
from swinvit.processes import parallel_map

DECODED_AT_ONCE = 256


class _Suspects(NamedTuple):
    """Images whose top hash is shared, each with the hash of all its pixels."""

    rows: np.ndarray
    pixel_hashes: np.ndarray


def _pixel_hashes(images: Fingerprints, file_hashes: np.ndarray, work: Path) -> np.ndarray:
    """Returns a hash for each image. Of files that are the same byte for byte, only the first is decoded."""
    _, firsts, copy_of = np.unique(file_hashes, return_index=True, return_inverse=True)
    decoded = np.sort(firsts)
    parts = images.only(images.rows[decoded]).in_parts(DECODED_AT_ONCE)

    def hash_part(number: int) -> np.ndarray:
        part = parts[number]

        def decode() -> np.ndarray:
            files = part.contents.reader.read(part.rows)
            return np.fromiter(map(fingerprint.pixel_hash, files), np.uint64)

        return np.array(load_or_make(work / f"{part.stamp}.npy", decode))

    by_part = parallel_map(hash_part, range(len(parts)), "Comparing pixels")
    of_decoded = np.concatenate([np.zeros(0, np.uint64), *by_part])
    of_firsts = of_decoded[decoded.searchsorted(firsts)]
    return of_firsts[copy_of]


def _suspects(images: Fingerprints, facts: np.ndarray, top_hashes: np.ndarray, work: Path) -> _Suspects:
    chosen = facts["readable"] & np.isin(facts["top_hash"], top_hashes)
    rows = images.rows[chosen]
    return _Suspects(rows, _pixel_hashes(images.only(rows), facts["file_hash"][chosen], work))


def _pair_with_first_twin(images: _Suspects, others: _Suspects) -> np.ndarray:
    """Returns pairs [n, 2] of each of `images` with the first of `others` that has its pixels."""
    hashes, firsts = np.unique(others.pixel_hashes, return_index=True)
    matched = np.isin(images.pixel_hashes, hashes)
    twins = firsts[hashes.searchsorted(images.pixel_hashes[matched])]
    return np.column_stack([images.rows[matched], others.rows[twins]])


def identical_between(corpus: Fingerprints, corpus_facts: np.ndarray, test: Fingerprints, work: Path) -> np.ndarray:
    """Returns pairs [n, 2] of a corpus row and a test row. Every image with a twin on the other side is in one.

    A thousand blank images on each side would make a million pairs, so each is paired only with its first twin.
    """
    test_facts = test.facts()
    in_corpus = _suspects(corpus, corpus_facts, test_facts["top_hash"], work)
    in_test = _suspects(test, test_facts, corpus_facts["top_hash"], work)
    from_corpus = _pair_with_first_twin(in_corpus, in_test)
    from_test = _pair_with_first_twin(in_test, in_corpus)[:, ::-1]
    return np.unique(np.concatenate([from_corpus, from_test]), axis=0)


def identical_within(corpus: Fingerprints, facts: np.ndarray, work: Path) -> np.ndarray:
    """Returns pairs [n, 2] of a row and the first row that has its pixels."""
    top_hashes, counts = np.unique(facts["top_hash"], return_counts=True)
    suspects = _suspects(corpus, facts, top_hashes[counts > 1], work)
    pairs = _pair_with_first_twin(suspects, suspects)
    return pairs[pairs[:, 0] != pairs[:, 1]]
