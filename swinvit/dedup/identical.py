"""Finding images whose decoded pixels are the same, whatever they show and whatever their format.

Every fingerprint has a hash of its image's size and top row, which costs little. Only images that agree in that are
decoded whole.
"""

from pathlib import Path

import numpy as np

from swinvit.dedup import fingerprint
from swinvit.dedup.stored import Fingerprints, kept
from swinvit.processes import parallel_map

DECODED_AT_ONCE = 256


def _pixel_hashes(images: Fingerprints, file_hashes: np.ndarray, work: Path) -> np.ndarray:
    """Of files that are the same byte for byte, only the first is decoded."""
    _, firsts, copy_of = np.unique(file_hashes, return_index=True, return_inverse=True)
    parts = images.only(images.rows[np.sort(firsts)]).in_parts(DECODED_AT_ONCE)

    def of_part(number: int) -> np.ndarray:
        part = parts[number]

        def decode() -> np.ndarray:
            return np.fromiter(map(fingerprint.pixel_hash, part.contents.reader.read(part.rows)), np.uint64)

        return np.array(kept(work / f"{part.stamp}.npy", decode))

    found = np.concatenate([np.zeros(0, np.uint64), *parallel_map(of_part, range(len(parts)), "Comparing pixels")])
    return found[np.sort(firsts).searchsorted(firsts)][copy_of]


def _suspects(images: Fingerprints, facts: np.ndarray, tops: np.ndarray, work: Path) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have one of those top hashes, and the hashes of all their pixels."""
    chosen = facts["readable"] & np.isin(facts["top_hash"], tops)
    return images.rows[chosen], _pixel_hashes(images.only(images.rows[chosen]), facts["file_hash"][chosen], work)


def _to_the_first(rows: np.ndarray, hashes: np.ndarray, others: np.ndarray, other_hashes: np.ndarray) -> np.ndarray:
    """Pairs [n, 2] of each of `rows` with the first of `others` that has its hash."""
    values, firsts = np.unique(other_hashes, return_index=True)
    matched = np.isin(hashes, values)
    return np.column_stack([rows[matched], others[firsts[values.searchsorted(hashes[matched])]]])


def identical_between(corpus: Fingerprints, corpus_facts: np.ndarray, test: Fingerprints, work: Path) -> np.ndarray:
    """Pairs [n, 2] of a corpus row and a test row. Every image that has a twin on the other side is in one at least.

    A thousand blank images on each side would make a million pairs, so each is paired only with its first twin.
    """
    test_facts = test.facts()
    own = _suspects(corpus, corpus_facts, test_facts["top_hash"], work)
    theirs = _suspects(test, test_facts, corpus_facts["top_hash"], work)
    return np.unique(np.concatenate([_to_the_first(*own, *theirs), _to_the_first(*theirs, *own)[:, ::-1]]), axis=0)


def identical_within(corpus: Fingerprints, facts: np.ndarray, work: Path) -> np.ndarray:
    """Pairs [n, 2] of a row and the first row that has its pixels."""
    tops, counts = np.unique(facts["top_hash"], return_counts=True)
    suspects = _suspects(corpus, facts, tops[counts > 1], work)
    pairs = _to_the_first(*suspects, *suspects)
    return pairs[pairs[:, 0] != pairs[:, 1]]
