"""Searching one set of images for edited copies of others, a block at a time. Each finished block is a file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.dedup import stored, verify
from swinvit.dedup.search import CANDIDATES, Searcher
from swinvit.dedup.stored import Fingerprints, kept
from swinvit.files import digest
from swinvit.processes import ArrayTask, parallel_map

MAX_SEARCHED_AT_ONCE = 200_000  # test images; each takes 15 kB while its index is built
# An image with this many copies may have more than its candidates had room for. A symmetric copy takes two places.
CROWDED = (CANDIDATES - verify.PATIENCE) // 2
MATCH = np.dtype([("row", np.int64), ("test", np.int64), ("score", np.float32)])


def find_copies(searcher: Searcher, pictures: np.ndarray) -> np.ndarray:
    """Each pair once, with its best score. A picture gets CANDIDATES pairs at most."""
    pictures = np.ascontiguousarray(pictures)
    candidates = searcher.candidates(pictures)
    scores = verify.verify(pictures, searcher.fingerprints, candidates)
    accepted = scores >= verify.THRESHOLD
    pairs = np.zeros(accepted.sum(), MATCH)
    pairs["row"], pairs["test"], pairs["score"] = candidates[accepted, 0], candidates[accepted, 1], scores[accepted]
    pairs.sort(order=["row", "test", "score"])
    is_last = np.ones(len(pairs), bool)
    is_last[:-1] = (np.diff(pairs["row"]) != 0) | (np.diff(pairs["test"]) != 0)
    return pairs[is_last]


def _search_group(blocks: Sequence[Fingerprints], group: Sequence[Fingerprints], work: Path) -> list[np.ndarray]:
    """For each block its matches, where `row` counts through the block and `test` through the group."""
    folder = work / digest(verify.VERSION, [tests.stamp for tests in group])
    paths = [folder / f"{block.stamp}.npy" for block in blocks]
    if pending := [number for number, path in enumerate(paths) if not path.exists()]:
        say(f"Preparing the search among {sum(map(len, group)):,} images. A first run also compiles it.")
        for tests in group:
            tests.complete()
        searcher = Searcher(np.concatenate([tests.pictures() for tests in group]))
        find_copies(searcher, searcher.fingerprints[:1])  # compiles once, before the workers are forked

        def search_block(number: int) -> None:
            kept(paths[number], lambda: find_copies(searcher, blocks[number].pictures()))

        list(parallel_map(search_block, pending, f"Searching, in blocks of {stored.BLOCK_ROWS}"))
    return [np.load(path, allow_pickle=False) for path in paths]


def _groups(tests: Sequence[Fingerprints]) -> list[list[tuple[int, Fingerprints]]]:
    """As many images at a time as can be searched at once, each part with the number of its test set."""
    groups: list[list[tuple[int, Fingerprints]]] = []
    room = 0
    for number, test in enumerate(tests):
        for part in test.in_parts(MAX_SEARCHED_AT_ONCE):
            if len(part) > room:
                groups.append([])
                room = MAX_SEARCHED_AT_ONCE
            groups[-1].append((number, part))
            room -= len(part)
    return groups


def search(
    corpus: Fingerprints, tests: Sequence[Fingerprints], work: Path, task: ArrayTask | None = None
) -> list[np.ndarray]:
    """For each test set its matches, by the rows of the two data sets. An array's `task` only does its share."""
    blocks = (task or ArrayTask()).share(corpus.in_parts(stored.BLOCK_ROWS))
    found = [[np.zeros(0, MATCH)] for _ in tests]
    for group in _groups(tests):
        for block, matches in zip(blocks, _search_group(blocks, [part for _, part in group], work)):
            start = 0
            for number, part in group:
                own = matches[(start <= matches["test"]) & (matches["test"] < start + len(part))]
                own["row"], own["test"] = block.rows[own["row"]], part.rows[own["test"] - start]
                found[number].append(own)
                start += len(part)
    return list(map(np.concatenate, found))


def _crowded(matches: Sequence[np.ndarray]) -> np.ndarray:
    rows, counts = np.unique(np.concatenate([each["row"] for each in matches]), return_counts=True)
    return rows[counts >= CROWDED]


def _turned(matches: np.ndarray, which: np.ndarray) -> np.ndarray:
    turned = matches.copy()
    turned["row"][which], turned["test"][which] = matches["test"][which], matches["row"][which]
    return turned


def copies_between(corpus: Fingerprints, tests: Sequence[Fingerprints], work: Path) -> list[np.ndarray]:
    """For each test set its matches. Every image that has a copy on the other side is in one at least.

    A corpus image may have any number of copies among the test images. So the test images that have no match yet look
    for theirs among the crowded corpus images.
    """
    found = search(corpus, tests, work)
    crowded = corpus.only(_crowded(found))
    for number, test in enumerate(tests):
        (more,) = search(test.only(np.setdiff1d(test.rows, found[number]["test"])), [crowded], work)
        found[number] = np.concatenate([found[number], _turned(more, np.ones(len(more), bool))])
    return found


def copies_within(corpus: Fingerprints, work: Path) -> np.ndarray:
    """Matches of a later `row` with an earlier `test`. No two of the images that are never the later are copies.

    A large cluster of copies falls apart into small ones, so those that survive of it are searched again.
    """
    found, searched = [np.zeros(0, MATCH)], corpus
    while len(searched) > 1:
        (matches,) = search(searched, [searched], work)
        crowded, matches = _crowded([matches]), matches[matches["row"] != matches["test"]]
        found.append(_turned(matches, matches["row"] < matches["test"]))
        searched = corpus.only(np.setdiff1d(crowded, found[-1]["row"]))
    return np.concatenate(found)
