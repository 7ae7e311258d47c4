"""The list of samples to leave out, and the evidence that leaving them out makes the data clean.

`swinvit dedup` begins a list with the data that it scanned and the test sets that it searched for. A seal covers those
lines and the samples that follow. So a list that was cut or edited still excludes what it names, but proves nothing.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from swinvit.console import warn
from swinvit.data.dataset import Dataset
from swinvit.data.sampling.sample_names import rows_named, sample_names
from swinvit.errors import UserError
from swinvit.files import digest, read_text

SUMMARY_VERSION = 2  # of dedup's summary, which evaluations read
CLEAN_AGAINST = "# clean against: "
SCANNED = "# scanned: "


@dataclass(frozen=True)
class Guarded:
    """A test set that a finished scan has searched the data for."""

    name: str
    fingerprint: str
    images: int
    whole: bool  # whether all of its images were compared
    contents: str


@dataclass(frozen=True)
class Evidence:
    contents: str  # of the data that was scanned
    guarded: list[Guarded] = field(default_factory=list)

    def seal(self, dataset: Dataset, rows: Sequence[int]) -> str:
        excluded = np.unique(np.array(rows, np.int64)).tobytes()
        return digest(dataset.fingerprint, self.contents, list(map(asdict, self.guarded)), excluded)


@dataclass(frozen=True)
class Exclusions:
    path: Path
    rows: list[int]
    evidence: Evidence | None  # it holds only if the data has those contents


def digest_of_rows(rows: Sequence[int]) -> str:
    return digest(np.unique(np.array(rows, np.int64)).tobytes())


def exclusion_text(dataset: Dataset, rows: Sequence[int], evidence: Evidence | None = None) -> str:
    """Returns a list with one sample a line. A backslash protects a key that would be read as a comment."""
    lines = []
    if evidence:
        lines.append(f"{SCANNED}{dataset.fingerprint} {evidence.contents} {evidence.seal(dataset, rows)}")
        lines += [CLEAN_AGAINST + json.dumps(asdict(test)) for test in evidence.guarded]
    lines += [f"\\{name}" if name.startswith(("#", "\\")) else name for name in sample_names(dataset, rows)]
    return "".join(f"{line}\n" for line in lines)


def other_data(path: Path, dataset: Dataset) -> UserError:
    return UserError(
        f"{path} was made for other data than {dataset.name} holds now, so it would not make this data clean. "
        "Its images, their labels or their names differ. Run `swinvit dedup` on it."
    )


def _scanned(lines: list[str]) -> list[list[str]]:
    """Returns the words of each line that says what was scanned: a fingerprint, the contents and the seal."""
    return [line.removeprefix(SCANNED).rstrip(",;").split() for line in lines if line.startswith(SCANNED)]


def _evidence(dataset: Dataset, lines: list[str], rows: list[int]) -> Evidence | None:
    claims = [line.removeprefix(CLEAN_AGAINST) for line in lines if line.startswith(CLEAN_AGAINST)]
    try:
        ((_, contents, seal),) = _scanned(lines)
        evidence = Evidence(contents, [Guarded(**json.loads(claim)) for claim in claims])
    except (ValueError, TypeError, RecursionError):
        return None
    return evidence if evidence.seal(dataset, rows) == seal else None


def _unknown_sample(path: Path, number: int, line: str, dataset: Dataset) -> UserError:
    if not line.isprintable():
        return UserError(f"{path} is not UTF-8 text, or line {number} is garbled. Save it as UTF-8.")
    return UserError(
        f"{path}, line {number}: {dataset.name} has no sample {line[:80]!r}. Keys look like "
        f"{dataset.keys[0]!r}. Is the list for other data? Start a comment with #."
    )


def read_exclusions(dataset: Dataset, path: Path) -> Exclusions:
    # A file's name need not be UTF-8, and so neither need a key.
    lines = [line.strip() for line in read_text(path, errors="surrogateescape").split("\n")]
    if not any(lines):
        raise UserError(f"{path} is empty, which `swinvit dedup` never leaves. Restore it, or pass data.exclude=none.")
    scanned = _scanned(lines)
    if any(words and words[0] != dataset.fingerprint for words in scanned):
        raise other_data(path, dataset)

    named = {number: line for number, line in enumerate(lines, 1) if line.strip(",;") and not line.startswith("#")}
    names = [line.removeprefix("\\") for line in named.values()]
    rows = []
    for number, found in zip(named, rows_named(dataset, names)):
        is_cut = bool(scanned) and number == len(lines)  # dedup ends every line
        if not (found or is_cut):
            raise _unknown_sample(path, number, named[number], dataset)
        rows += found
    evidence = _evidence(dataset, lines, rows)
    if evidence is None and any(line.startswith(CLEAN_AGAINST) for line in lines):
        warn(
            f"{path} has been cut or edited, or is from an earlier version of swinvit. What it names is left out, "
            "but the run is not clean against any test set. Run `swinvit dedup` again, and put samples of your own "
            "choice into a second list."
        )
    return Exclusions(path, rows, evidence)


def _in_one_of(datasets: Sequence[Dataset], path: Path) -> tuple[int, Exclusions]:
    """A list of dedup's says which source it is for. One of the user's has to fit only one."""
    fitting = {}
    for number, dataset in enumerate(datasets):
        with suppress(UserError):
            fitting[number] = read_exclusions(dataset, path)
    if not fitting:
        read_text(path, errors="surrogateescape")  # a file that cannot be read has a better message of its own
        names = ", ".join(dataset.name for dataset in datasets)
        raise UserError(f"{path} fits none of {names}. Give each its own list: run `swinvit dedup` on each by itself.")
    if len(fitting) > 1 and any(found.rows for found in fitting.values()):
        choices = " or ".join(f"`{SCANNED}{datasets[n].fingerprint}` for {datasets[n].name}" for n in fitting)
        raise UserError(f"The keys in {path} fit several sources. Begin it with the line {choices}.")
    return next(iter(fitting.items()))


def exclusions_by_source(datasets: Sequence[Dataset], paths: Sequence[Path]) -> list[list[Exclusions]]:
    if len(datasets) == 1:
        return [[read_exclusions(datasets[0], path) for path in paths]]
    by_source: list[list[Exclusions]] = [[] for _ in datasets]
    for path in paths:
        owner, exclusions = _in_one_of(datasets, path)
        by_source[owner].append(exclusions)
    return by_source
