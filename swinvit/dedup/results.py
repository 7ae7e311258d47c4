"""`swinvit dedup` from end to end, and the lists that it writes."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinvit.console import warn
from swinvit.data.dataset import Dataset
from swinvit.data.selection import CLEAN_AGAINST, SCANNED, exclusion_text, sample_names, usable_rows
from swinvit.dedup import verify
from swinvit.dedup.scan import MATCH, Fingerprints, search
from swinvit.errors import UserError
from swinvit.files import read_lines, write_csv, write_json, write_text
from swinvit.processes import ArrayTask

VERSION = 1
WITHIN = "(within)"
FALSE_MATCH_RATE = 3e-9  # a pair: the 95% upper bound from what benchmarks/copies.py found
OUTPUTS = ("summary.json", "exclude.txt", "pairs.csv", "report.html")
OVERRULED = "overruled.csv"
COLUMNS = ["train_key", "test_set", "test_key", "score"]
TestSets = dict[str, tuple[Dataset, np.ndarray]]


class Pair(NamedTuple):
    train_key: str
    test_set: str
    test_key: str
    score: float
    train_row: int
    test_row: int


@dataclass(frozen=True)
class Findings:
    corpus: Dataset
    tests: TestSets
    pairs: list[Pair]  # the weakest first
    summary: dict[str, Any]


def _pairs(corpus: Dataset, tests: TestSets, matches: np.ndarray) -> list[Pair]:
    pairs, start = [], 0
    for name, (dataset, rows) in tests.items():
        own = matches[(start <= matches["test"]) & (matches["test"] < start + len(rows))]
        train_rows, test_rows, start = own["row"], rows[own["test"] - start], start + len(rows)
        if name == WITHIN:  # the later of two copies goes
            train_rows, test_rows = np.maximum(train_rows, test_rows), np.minimum(train_rows, test_rows)
        best = {
            (a, b): score for score, a, b in sorted(zip(own["score"].tolist(), train_rows.tolist(), test_rows.tolist()))
        }
        found = [(a, b) for a, b in best if name != WITHIN or a != b]
        names = zip(sample_names(corpus, [a for a, _ in found]), sample_names(dataset, [b for _, b in found]))
        pairs += [Pair(train, name, test, round(best[a, b], 3), a, b) for (a, b), (train, test) in zip(found, names)]
    return sorted(pairs, key=lambda pair: (pair.score, pair.train_row))


def _without_overruled(pairs: list[Pair], path: Path) -> list[Pair]:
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
            overruled.add(named[0])
        elif line.strip(',;\t"') and not line.lstrip('"').startswith("#") and "train_key" not in line.lower():
            warn(f"{path}, line {number} is not one of the pairs found, and changes nothing: {line[:80]}")
    return [pair for pair in pairs if pair not in overruled]


def _test_summary(
    name: str, dataset: Dataset, rows: np.ndarray, pairs: list[Pair], corpus_size: int, unread: list[int]
) -> dict[str, Any]:
    own = [pair for pair in pairs if pair.test_set == name]
    leaked = sorted({pair.test_row for pair in own})
    return {
        "name": name,
        "data": dataset.name,
        "fingerprint": dataset.fingerprint,
        "images": len(rows),
        "whole": len(rows) >= len(usable_rows(dataset)) and not unread,
        "unreadable": len(unread),
        "pairs": len(own),
        "leaked": len(leaked),
        "false_matches_expected_at_most": FALSE_MATCH_RATE * corpus_size * len(rows),
        "leaked_rows": leaked,
    }


def deduplicate(
    corpus: Dataset, tests: TestSets, out: Path, within: bool = False, task: ArrayTask | None = None
) -> Findings | None:
    """An array's `task` only does its share of the search."""
    tests = tests | ({WITHIN: (corpus, np.arange(len(corpus)))} if within else {})
    if not tests:
        raise UserError("There is nothing to compare with. Pass --against <test set>, or --within.")
    for name in OUTPUTS:  # so that an unfinished scan cannot be taken for an earlier, finished one
        (out / name).unlink(missing_ok=True)
    own = Fingerprints(corpus, out / "fingerprints")
    others = {name: Fingerprints(dataset, own.root) for name, (dataset, _) in tests.items()}
    for name, prints in others.items():
        if len(tests[name][1]) == len(prints.dataset):
            prints.complete()
    found = list(search(own, [(others[name], rows) for name, (_, rows) in tests.items()], out / "matches", task))
    if task:
        return None

    if not (out / OVERRULED).exists():
        write_text(out / OVERRULED, "# Rows of pairs.csv that are not copies. Paste them below, and run dedup again.\n")
    flagged = _pairs(corpus, tests, np.concatenate([np.zeros(0, MATCH), *found]))
    pairs = _without_overruled(flagged, out / OVERRULED)
    unread = {
        name: rows[~others[name].take(rows)["readable"]].tolist() for name, (_, rows) in tests.items() if name != WITHIN
    }
    own_unread = own.unreadable()
    places = [corpus.where(row) for row in own_unread] + [
        tests[name][0].where(row) for name in unread for row in unread[name]
    ]
    write_text(out / "unreadable.txt", "".join(f"{place}\n" for place in places))
    if places:
        warn(f"{len(places)} images could not be decoded and were not compared. See {out / 'unreadable.txt'}.")
    summaries = [_test_summary(name, *test, pairs, len(corpus), unread.get(name, [])) for name, test in tests.items()]
    # What could not be checked is left out too: its readable top may still be a test image.
    excluded = sorted({pair.train_row for pair in pairs}.union(own_unread))
    header = [f"{SCANNED}{corpus.fingerprint}"]
    header += [
        CLEAN_AGAINST + json.dumps({key: s[key] for key in ("name", "fingerprint", "images", "whole")})
        for s in summaries
        if s["name"] != WITHIN
    ]
    write_csv(out / "pairs.csv", [COLUMNS, *(pair[:4] for pair in pairs)])
    write_text(out / "exclude.txt", "".join(f"{line}\n" for line in header) + exclusion_text(corpus, excluded))
    summary = {"version": VERSION, "data": corpus.name, "data_fingerprint": corpus.fingerprint, "images": len(corpus)}
    summary |= {"unreadable": len(own_unread), "excluded": len(excluded), "overruled": len(flagged) - len(pairs)}
    summary |= {"threshold": verify.THRESHOLD, "test_sets": summaries}
    write_json(out / "summary.json", summary)
    return Findings(corpus, tests, pairs, summary)
