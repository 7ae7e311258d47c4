"""Comparing a data set with test sets and with itself, and the lists that say what was found."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from swinvit.data.dataset import Dataset, digest_of_images
from swinvit.data.sampling.exclusions import SUMMARY_VERSION, Evidence, Guarded, digest_of_rows, exclusion_text
from swinvit.data.sampling.selection import usable_rows
from swinvit.dedup import scan, verify
from swinvit.dedup.identical import identical_between, identical_within
from swinvit.dedup.overruling import JUDGED, OVERRULED, read_overruled, still_of_the_same_images
from swinvit.dedup.pair import Pair, named_pairs
from swinvit.dedup.stored import BLOCK_ROWS, Fingerprints
from swinvit.files import digest, write_csv, write_json, write_text
from swinvit.processes import ArrayTask, usable_cores

WITHIN = "(within)"
FALSE_MATCH_RATE = 3e-9  # a pair: the 95% upper bound from what benchmarks/copies.py found
SUMMARY = "summary.json"
EXCLUDE = "exclude.txt"
PAIRS = "pairs.csv"
UNREADABLE = "unreadable.txt"
FINGERPRINTS = "fingerprints"
MATCHES = "matches"
COLUMNS = ["train_key", "test_set", "test_key", "score"]
TestSets = dict[str, tuple[Dataset, np.ndarray]]  # by name, a data set and the rows of it that are guarded


class TestSetSummary(TypedDict):
    name: str
    data: str
    fingerprint: str
    contents: str
    images: int
    whole: bool
    unreadable: int
    exact_only: int  # images of which only a copy with the same pixels would be found
    pairs: int
    leaked: int
    false_matches_expected_at_most: float
    leaked_rows: list[int]


class Summary(TypedDict):
    """What summary.json holds, before its seal."""

    version: int
    data: str
    data_fingerprint: str
    data_contents: str
    images: int
    unreadable: int
    excluded: int
    exclusion_digest: str
    overruled: int
    threshold: float
    test_sets: list[TestSetSummary]


@dataclass(frozen=True)
class Findings:
    corpus: Dataset
    tests: TestSets
    pairs: list[Pair]  # the weakest first
    excluded: list[int]
    unreadable: list[str]
    evidence: Evidence
    summary: Summary


def _guarded(name: str, test: Fingerprints, facts: np.ndarray) -> Guarded:
    """A whole test set is known by its data set's contents, which an evaluation can check."""
    dataset = test.dataset
    hashes = facts["file_hash"]
    covers_all = len(test) >= len(usable_rows(dataset))
    contents = digest_of_images(hashes)
    if covers_all:
        contents = test.contents.read(hashes if len(test) == len(dataset) else None)
    is_whole = covers_all and bool(facts["readable"].all())
    return Guarded(name, dataset.fingerprint, len(test), is_whole, contents)


def _test_summary(guarded: Guarded, test: Fingerprints, pairs: list[Pair], corpus_size: int) -> TestSetSummary:
    own = [pair for pair in pairs if pair.test_set == guarded.name]
    leaked = sorted({pair.test_row for pair in own})
    readable = test.only(test.rows[test.facts()["readable"]])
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


def _file_hash(images: Fingerprints, row: int) -> int:
    facts = images.only(np.array([row])).facts()
    return int(facts["file_hash"][0])


class Comparison:
    """One run of dedup. Its work is kept in `out`, under the stamps of the images that it was done on."""

    def __init__(self, corpus: Dataset, tests: TestSets, within: bool, out: Path) -> None:
        self.out = out
        self.matches = out / MATCHES
        self.within = within
        self.corpus = Fingerprints.of(corpus, np.arange(len(corpus)), out / FINGERPRINTS)
        self.tests = {name: Fingerprints.of(*test, out / FINGERPRINTS) for name, test in tests.items()}

    def _distinct_files(self) -> Fingerprints:
        """Returns the first of each set of equal files, since a search among them takes the square of their number."""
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
        """Returns the pairs, the weakest first, and the corpus's facts."""
        corpus = self.corpus
        pixels = self.matches / "pixels"
        tests = list(self.tests.values())
        edited = scan.copies_between(corpus, tests, self.matches) if tests else []
        corpus.complete()
        facts = corpus.facts()
        pairs = []
        for (name, test), matches in zip(self.tests.items(), edited):
            identical = identical_between(corpus, facts, test, pixels)
            pairs += named_pairs(corpus.dataset, name, test.dataset, identical, matches)
        if self.within:
            matches = scan.copies_within(self._distinct_files(), self.matches)
            identical = identical_within(corpus, facts, pixels)
            pairs += named_pairs(corpus.dataset, WITHIN, corpus.dataset, identical, matches)
        pairs.sort(key=lambda pair: (pair.score, pair.train_row, pair.test_set, pair.test_row))
        return pairs, facts

    def _hashes_of(self, pair: Pair) -> str:
        test = self.tests.get(pair.test_set, self.corpus)
        return digest([_file_hash(self.corpus, pair.train_row), _file_hash(test, pair.test_row)])

    def _without_overruled(self, flagged: list[Pair]) -> list[Pair]:
        path = self.out / OVERRULED
        if not path.exists():
            write_text(path, "# Rows of pairs.csv that are not copies. Paste them below, and run dedup again.\n")
        listed = read_overruled(flagged, path)
        overruled = still_of_the_same_images(listed, self._hashes_of, self.matches / JUDGED)
        return [pair for pair in flagged if pair not in overruled]

    def finish(self) -> Findings:
        corpus = self.corpus.dataset
        flagged, facts = self._flagged()
        pairs = self._without_overruled(flagged)

        own_unreadable = np.flatnonzero(~facts["readable"]).tolist()
        unreadable = list(map(corpus.where, own_unreadable))
        for test in self.tests.values():
            unreadable += map(test.dataset.where, test.rows[~test.facts()["readable"]].tolist())
        # What could not be checked is left out too: its readable top may still be a test image.
        excluded = sorted({pair.train_row for pair in pairs}.union(own_unreadable))

        compared = dict(self.tests)
        if self.within:
            compared[WITHIN] = self.corpus
        guarded = {name: _guarded(name, test, test.facts()) for name, test in compared.items()}
        certain = [guarded[name] for name, test in self.tests.items() if test.facts()["readable"].all()]
        evidence = Evidence(self.corpus.contents.read(facts["file_hash"]), certain)
        summary: Summary = {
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
    write_csv(folder / PAIRS, [COLUMNS, *(pair.cells for pair in findings.pairs)])
    write_text(folder / EXCLUDE, exclusion_text(findings.corpus, findings.excluded, findings.evidence))
    write_json(folder / SUMMARY, {**findings.summary, "seal": digest(findings.summary)})
