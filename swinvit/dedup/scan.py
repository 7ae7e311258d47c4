"""Searching one set of images for edited copies of others, a block at a time. Each finished block is a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinvit.console import say
from swinvit.dedup import stored, verify
from swinvit.dedup.lookups import EDITS, Edit
from swinvit.dedup.search import Searcher
from swinvit.dedup.stored import Fingerprints, load_or_make
from swinvit.files import digest
from swinvit.processes import ArrayTask, parallel_map

MAX_SEARCHED_AT_ONCE = 200_000  # test images; each takes 25 kB while its index is built
# An image with this many copies may have more than its candidates had room for. A symmetric copy takes two places.
CROWDED = min(edit.candidates for edit in EDITS) // 2
MATCH = np.dtype([("row", np.int64), ("test", np.int64), ("score", np.float32)])


class _TestPart(NamedTuple):
    test_set: int  # its number
    images: Fingerprints


def _copies_by(edit: Edit, searcher: Searcher, pictures: np.ndarray) -> np.ndarray:
    candidates = searcher.candidates(pictures, edit)
    scores = verify.verify(pictures, searcher.pictures, candidates, edit.patience, edit.covers)
    accepted = scores >= verify.THRESHOLD
    pairs = np.zeros(accepted.sum(), MATCH)
    pairs["row"] = candidates.images[accepted]
    pairs["test"] = candidates.tests[accepted]
    pairs["score"] = scores[accepted]
    return pairs


def find_copies(searcher: Searcher, pictures: np.ndarray) -> np.ndarray:
    """Returns each pair once, with its best score. A picture gets no more pairs than it has candidates."""
    pictures = np.ascontiguousarray(pictures)
    pairs = np.concatenate([_copies_by(edit, searcher, pictures) for edit in EDITS])
    pairs.sort(order=["row", "test", "score"])
    is_last = np.ones(len(pairs), bool)
    is_last[:-1] = (np.diff(pairs["row"]) != 0) | (np.diff(pairs["test"]) != 0)
    return pairs[is_last]


def _search_group(blocks: Sequence[Fingerprints], group: Sequence[Fingerprints], work: Path) -> list[np.ndarray]:
    """Returns each block's matches, where `row` counts through the block and `test` through the group."""
    folder = work / digest(verify.VERSION, [tests.stamp for tests in group])
    paths = [folder / f"{block.stamp}.npy" for block in blocks]
    pending = [number for number, path in enumerate(paths) if not path.exists()]
    if pending:
        say(f"Preparing the search among {sum(map(len, group)):,} images. A first run also compiles it.")
        for tests in group:
            tests.complete()
        searcher = Searcher(np.concatenate([tests.pictures() for tests in group]))
        find_copies(searcher, searcher.pictures[:1])  # compiles once, before the workers are forked

        def search_block(number: int) -> None:
            load_or_make(paths[number], lambda: find_copies(searcher, blocks[number].pictures()))

        list(parallel_map(search_block, pending, f"Searching, in blocks of {stored.BLOCK_ROWS}"))
    return [np.load(path, allow_pickle=False) for path in paths]


def _groups(tests: Sequence[Fingerprints]) -> list[list[_TestPart]]:
    """Cuts and joins the test sets into groups of as many images as can be searched at once."""
    groups: list[list[_TestPart]] = []
    room = 0
    for number, test in enumerate(tests):
        for part in test.in_parts(MAX_SEARCHED_AT_ONCE):
            if len(part) > room:
                groups.append([])
                room = MAX_SEARCHED_AT_ONCE
            groups[-1].append(_TestPart(number, part))
            room -= len(part)
    return groups


def search(
    corpus: Fingerprints, tests: Sequence[Fingerprints], work: Path, task: ArrayTask | None = None
) -> list[np.ndarray]:
    """Returns each test set's matches, by the rows of the two data sets. An array's `task` only does its share."""
    blocks = (task or ArrayTask()).share(corpus.in_parts(stored.BLOCK_ROWS))
    found = [[np.zeros(0, MATCH)] for _ in tests]
    for group in _groups(tests):
        by_block = _search_group(blocks, [part.images for part in group], work)
        for block, matches in zip(blocks, by_block):
            start = 0
            for test_set, images in group:
                stop = start + len(images)
                own = matches[(start <= matches["test"]) & (matches["test"] < stop)]
                own["row"] = block.rows[own["row"]]
                own["test"] = images.rows[own["test"] - start]
                found[test_set].append(own)
                start = stop
    return list(map(np.concatenate, found))


def _crowded(matches: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the rows that have so many matches that some may have been missed."""
    rows, counts = np.unique(np.concatenate([each["row"] for each in matches]), return_counts=True)
    return rows[counts >= CROWDED]


def _swapped(matches: np.ndarray, which: np.ndarray) -> np.ndarray:
    """Returns a copy in which those matches have `row` and `test` exchanged."""
    swapped = matches.copy()
    swapped["row"][which] = matches["test"][which]
    swapped["test"][which] = matches["row"][which]
    return swapped


def copies_between(corpus: Fingerprints, tests: Sequence[Fingerprints], work: Path) -> list[np.ndarray]:
    """Returns each test set's matches. Every image that has a copy on the other side is in one at least.

    A corpus image may have any number of copies among the test images. So the test images that have no match yet look
    for theirs among the crowded corpus images.
    """
    found = search(corpus, tests, work)
    crowded = corpus.only(_crowded(found))
    for number, test in enumerate(tests):
        unmatched = test.only(np.setdiff1d(test.rows, found[number]["test"]))
        (from_test,) = search(unmatched, [crowded], work)
        more = _swapped(from_test, np.ones(len(from_test), bool))
        found[number] = np.concatenate([found[number], more])
    return found


def copies_within(corpus: Fingerprints, work: Path) -> np.ndarray:
    """Returns matches of a later `row` with an earlier `test`. Without those rows, no two images are copies.

    A large cluster of copies falls apart into small ones, so those that survive of it are searched again.
    """
    found = [np.zeros(0, MATCH)]
    searched = corpus
    while len(searched) > 1:
        (matches,) = search(searched, [searched], work)
        crowded = _crowded([matches])
        with_others = matches[matches["row"] != matches["test"]]
        later_first = _swapped(with_others, with_others["row"] < with_others["test"])
        found.append(later_first)
        searched = corpus.only(np.setdiff1d(crowded, later_first["row"]))
    return np.concatenate(found)
