"""Comparing a data set with test sets and with itself, and the lists that say what was found."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinvit.console import warn
from swinvit.data.dataset import Dataset, digest_of_images
from swinvit.data.sampling.exclusions import SUMMARY_VERSION, Evidence, Guarded, digest_of_rows, exclusion_text
from swinvit.data.sampling.sample_names import sample_names
from swinvit.data.sampling.selection import usable_rows
from swinvit.dedup import scan, verify
from swinvit.dedup.identical import identical_between, identical_within
from swinvit.dedup.stored import BLOCK_ROWS, Fingerprints
from swinvit.errors import UserError
from swinvit.files import digest, read_json, read_lines, write_csv, write_json, write_text
from swinvit.processes import ArrayTask, usable_cores

WITHIN = "(within)"
FALSE_MATCH_RATE = 3e-9  # a pair: the 95% upper bound from what benchmarks/copies.py found
SUMMARY, EXCLUDE, PAIRS, UNREADABLE = "summary.json", "exclude.txt", "pairs.csv", "unreadable.txt"
OVERRULED, JUDGED = "overruled.csv", "overruled.json"
FINGERPRINTS, MATCHES = "fingerprints", "matches"
COLUMNS = ["train_key", "test_set", "test_key", "score"]
TestSets = dict[str, tuple[Dataset, np.ndarray]]


class Pair(NamedTuple):
    train_key: str
    test_set: str
    test_key: str
    score: float
    train_row: int
    test_row: int
    identical: bool


@dataclass(frozen=True)
class Findings:
    corpus: Dataset
    tests: TestSets
    pairs: list[Pair]  # the weakest first
    excluded: list[int]
    unreadable: list[str]
    evidence: Evidence
    summary: dict[str, Any]


def _pairs(corpus: Dataset, name: str, test: Dataset, identical: np.ndarray, matches: np.ndarray) -> list[Pair]:
    by_score = np.sort(matches, order="score").tolist()
    exact = set(map(tuple, identical.tolist()))
    scores = {(row, test_row): score for row, test_row, score in by_score} | dict.fromkeys(exact, 1.0)
    train_keys = sample_names(corpus, [row for row, _ in scores])
    test_keys = sample_names(test, [test_row for _, test_row in scores])
    return [
        Pair(train_key, name, test_key, round(score, 3), row, test_row, (row, test_row) in exact)
        for ((row, test_row), score), train_key, test_key in zip(scores.items(), train_keys, test_keys)
    ]


def _overruled(pairs: list[Pair], path: Path) -> set[Pair]:
    """The user's list holds rows of pairs.csv, as a text editor or a spreadsheet saves them."""

    def plain(cell: str) -> str:
        cell = cell.strip().removeprefix("'")
        return cell.lstrip("0") if cell.isdecimal() else cell  # spreadsheets drop leading zeros

    known: dict[tuple[str, ...], list[Pair]] = {}
    for pair in pairs:
        known.setdefault(tuple(map(plain, pair[:3])), []).append(pair)
    overruled = set()
    for number, line in read_lines(path):
        readings = [tuple(map(plain, next(csv.reader([line], delimiter=d, skipinitialspace=True))[:3])) for d in ",;\t"]
        if named := next((known[cells] for cells in readings if cells in known), None):
            if len(named) > 1:
                raise UserError(
                    f"{path}, line {number} fits {len(named)} pairs. Copy the row from pairs.csv in a text editor."
                )
            if named[0].identical:
                warn(f"{path}, line {number} names two images with the same pixels, which cannot be overruled.")
            else:
                overruled.add(named[0])
        elif line.strip(',;\t"') and not line.lstrip('"').startswith("#") and "train_key" not in line.lower():
            warn(f"{path}, line {number} is not one of the pairs found, and changes nothing: {line[:80]}")
    return overruled


def _still_of_the_same_images(overruled: set[Pair], hashes_of: Callable[[Pair], str], path: Path) -> set[Pair]:
    """A verdict holds for the two images that it was first seen with. `path` remembers those."""
    before = read_json(path) if path.exists() else {}
    now = {pair: hashes_of(pair) for pair in overruled}
    judged = {pair: before.get(digest(pair[:3]), now[pair]) for pair in overruled}
    if before or judged:
        write_json(path, {digest(pair[:3]): hashes for pair, hashes in judged.items()})
    for pair in overruled:
        if judged[pair] != now[pair]:
            warn(
                f"{pair.train_key} or {pair.test_key} has changed since you overruled the pair, so it counts again. "
                f"To overrule it anew, run dedup once without its row in {OVERRULED}."
            )
    return {pair for pair in overruled if judged[pair] == now[pair]}


def _guarded(name: str, test: Fingerprints, facts: np.ndarray) -> Guarded:
    """A whole test set is known by its data set's contents, which an evaluation can check."""
    dataset, hashes = test.dataset, facts["file_hash"]
    covers_all = len(test) >= len(usable_rows(dataset))
    contents = digest_of_images(hashes)
    if covers_all:
        contents = test.contents.read(hashes if len(test) == len(dataset) else None)
    return Guarded(name, dataset.fingerprint, len(test), covers_all and bool(facts["readable"].all()), contents)


def _test_summary(guarded: Guarded, test: Fingerprints, pairs: list[Pair], corpus_size: int) -> dict[str, Any]:
    own = [pair for pair in pairs if pair.test_set == guarded.name]
    leaked, readable = sorted({pair.test_row for pair in own}), test.only(test.rows[test.facts()["readable"]])
    return {
        "name": guarded.name,
        "data": test.dataset.name,
        "fingerprint": guarded.fingerprint,
        "contents": guarded.contents,
        "images": guarded.images,
        "whole": guarded.whole,
        "unreadable": len(test) - len(readable),
        "exact_only": sum(verify.count_unverifiable(part.pictures()) for part in readable.in_parts(BLOCK_ROWS)),
        "pairs": len(own),
        "leaked": len(leaked),
        "false_matches_expected_at_most": FALSE_MATCH_RATE * corpus_size * len(test),
        "leaked_rows": leaked,
    }


class Comparison:
    """Its work is kept in `out`, under the stamps of the images that it was done on."""

    def __init__(self, corpus: Dataset, tests: TestSets, within: bool, out: Path) -> None:
        self.out, self.matches, self.within = out, out / MATCHES, within
        self.corpus = Fingerprints.of(corpus, np.arange(len(corpus)), out / FINGERPRINTS)
        self.tests = {name: Fingerprints.of(*test, out / FINGERPRINTS) for name, test in tests.items()}

    def _distinct_files(self) -> Fingerprints:
        """The first of each set of equal files, since a search among many of them takes the square of their number."""
        self.corpus.complete()
        _, firsts = np.unique(self.corpus.facts()["file_hash"], return_index=True)
        return self.corpus.only(np.sort(firsts))

    def do_share(self, task: ArrayTask) -> None:
        scan.search(self.corpus, list(self.tests.values()), self.matches, task)
        if self.within:
            for block in task.share(self.corpus.in_parts(BLOCK_ROWS * usable_cores())):
                block.complete()  # its own share first, so that the tasks seldom make the same ones
            distinct = self._distinct_files()
            scan.search(distinct, [distinct], self.matches, task)

    def _flagged(self) -> tuple[list[Pair], np.ndarray]:
        """The pairs, and the corpus's facts."""
        corpus, work, tests = self.corpus, self.matches / "pixels", list(self.tests.values())
        edited = scan.copies_between(corpus, tests, self.matches) if tests else []
        corpus.complete()
        facts, pairs = corpus.facts(), []
        for (name, test), matches in zip(self.tests.items(), edited):
            pairs += _pairs(corpus.dataset, name, test.dataset, identical_between(corpus, facts, test, work), matches)
        if self.within:
            matches = scan.copies_within(self._distinct_files(), self.matches)
            pairs += _pairs(corpus.dataset, WITHIN, corpus.dataset, identical_within(corpus, facts, work), matches)
        return sorted(pairs, key=lambda pair: (pair.score, pair.train_row, pair.test_set, pair.test_row)), facts

    def _hashes_of(self, pair: Pair) -> str:
        sides = (self.corpus, pair.train_row), (self.tests.get(pair.test_set, self.corpus), pair.test_row)
        return digest([int(images.only(np.array([row])).facts()["file_hash"][0]) for images, row in sides])

    def finish(self) -> Findings:
        corpus, overruled = self.corpus.dataset, self.out / OVERRULED
        flagged, facts = self._flagged()
        if not overruled.exists():
            write_text(overruled, "# Rows of pairs.csv that are not copies. Paste them below, and run dedup again.\n")
        named = _still_of_the_same_images(_overruled(flagged, overruled), self._hashes_of, self.matches / JUDGED)
        pairs = [pair for pair in flagged if pair not in named]

        own_unreadable = np.flatnonzero(~facts["readable"]).tolist()
        unreadable = list(map(corpus.where, own_unreadable))
        for test in self.tests.values():
            unreadable += map(test.dataset.where, test.rows[~test.facts()["readable"]].tolist())
        # What could not be checked is left out too: its readable top may still be a test image.
        excluded = sorted({pair.train_row for pair in pairs}.union(own_unreadable))

        compared = self.tests | ({WITHIN: self.corpus} if self.within else {})
        guarded = {name: _guarded(name, test, test.facts()) for name, test in compared.items()}
        certain = [guarded[name] for name, test in self.tests.items() if test.facts()["readable"].all()]
        evidence = Evidence(self.corpus.contents.read(facts["file_hash"]), certain)
        summary = {
            "version": SUMMARY_VERSION,
            "data": corpus.name,
            "data_fingerprint": corpus.fingerprint,
            "data_contents": evidence.contents,
            "images": len(corpus),
            "unreadable": len(own_unreadable),
            "excluded": len(excluded),
            "exclusion_digest": digest_of_rows(excluded),
            "overruled": len(flagged) - len(pairs),
            "threshold": verify.THRESHOLD,
            "test_sets": [_test_summary(guarded[name], test, pairs, len(corpus)) for name, test in compared.items()],
        }
        tests = {name: (test.dataset, test.rows) for name, test in compared.items()}
        return Findings(corpus, tests, pairs, excluded, unreadable, evidence, summary)


def write_lists(findings: Findings, folder: Path) -> None:
    write_text(folder / UNREADABLE, "".join(f"{place}\n" for place in findings.unreadable))
    write_csv(folder / PAIRS, [COLUMNS, *(pair[:4] for pair in findings.pairs)])
    write_text(folder / EXCLUDE, exclusion_text(findings.corpus, findings.excluded, findings.evidence))
    write_json(folder / SUMMARY, findings.summary | {"seal": digest(findings.summary)})
