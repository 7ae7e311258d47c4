"""Which rows a run trains on: all but the skipped, the excluded, the held-out and those outside its fraction."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from swinvit.data.dataset import IMAGE_EXTENSIONS, SKIPPED, Dataset, blocks, key_hash
from swinvit.data.randomness import hashes, key
from swinvit.errors import UserError
from swinvit.files import digest, read_lines
from swinvit.recipe.schema import Data

CLEAN_AGAINST = "# clean against: "
SCANNED = "# scanned: "


@dataclass(frozen=True)
class Selection:
    kept: np.ndarray | None  # sorted rows; None for all of them
    held_out: np.ndarray | None = None
    excluded: int = 0
    exclusion_digest: str | None = None
    clean_against: list[dict[str, Any]] = field(default_factory=list)


def rows_with_keys(dataset: Dataset, keys: list[str]) -> dict[str, list[int]]:
    wanted = np.unique(np.fromiter(map(key_hash, keys), np.uint64))
    # A table of low bits rules out nearly all rows far quicker than a search would.
    maybe = np.zeros(1 << 24, bool)
    maybe[wanted & 0xFFFFFF] = True
    found: dict[str, list[int]] = {}
    for block in blocks(len(dataset) if keys else 0):
        column = dataset.samples["key_hash"][block]
        rows = np.flatnonzero(maybe[column & 0xFFFFFF])
        for row in (rows[np.isin(column[rows], wanted)] + block.start).tolist():
            found.setdefault(dataset.keys[row], []).append(row)
    return found


def sample_names(dataset: Dataset, rows: list[int]) -> list[str]:
    """What an exclusion list calls these rows: the key, or `shard:key` where several samples have that key."""
    keys = [dataset.keys[row] for row in rows]
    holders = rows_with_keys(dataset, keys)
    return [
        f"{dataset.shards[dataset.shard_of(row)].name}:{key}" if len(holders[key]) > 1 else key
        for row, key in zip(rows, keys)
    ]


def exclusion_text(dataset: Dataset, rows: list[int]) -> str:
    """One sample a line. A backslash protects a key that would be read as a comment."""
    names = sample_names(dataset, rows)
    return "".join(("\\" if name.startswith(("#", "\\")) else "") + f"{name}\n" for name in names)


def _spellings(line: str) -> list[tuple[str | None, str]]:
    """(shard, key) as a line may mean them, the most literal first."""
    line = line.removeprefix("\\")
    shard, colon, rest = line.partition(":")
    stem, _, extension = line.rpartition(".")
    meanings: list[tuple[str | None, str]] = [(None, line), (None, line.rstrip(",;").strip('"'))]
    return meanings + [(shard, rest)] * bool(colon) + [(None, stem)] * (extension.lower() in IMAGE_EXTENSIONS)


def read_exclusions(dataset: Dataset, path: Path) -> tuple[list[int], list[dict[str, Any]]]:
    """The rows that a list names, and the test sets that it makes the data clean against."""
    lines, clean_against = [], []
    if not (written := read_lines(path)):
        raise UserError(f"{path} is empty, which `swinvit dedup` never leaves. Restore it, or pass data.exclude=none.")
    for number, line in written:
        if line.startswith(SCANNED) and line.split()[2] != dataset.fingerprint:
            raise UserError(
                f"{path} was made for other data than {dataset.name}, so it would not make this data clean. "
                "Run `swinvit dedup` on it."
            )
        if line.startswith(CLEAN_AGAINST):
            try:
                clean_against.append(json.loads(line.removeprefix(CLEAN_AGAINST)))
            except ValueError:
                raise UserError(f"{path}, line {number} was garbled by an editor. Run `swinvit dedup` again.") from None
        elif not line.startswith("#") and line.strip(",;"):
            lines.append((number, line))
    holders = rows_with_keys(dataset, [key for _, line in lines for _, key in _spellings(line)])
    rows = []
    for number, line in lines:
        for shard, name in _spellings(line):
            named = holders.get(name, [])
            if shard is not None:
                named = [row for row in named if dataset.shards and dataset.shards[dataset.shard_of(row)].name == shard]
            if named:
                rows += named
                break
        else:
            raise UserError(
                f"{path}, line {number}: {dataset.name} has no sample {line[:80]!r}. Keys look like "
                f"{dataset.keys[0]!r}. Is the list for other data? Start a comment with #."
            )
    return rows, clean_against


def lowest_in_class(labels: np.ndarray, draws: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Marks, in each class, the `quotas[class]` entries with the lowest draws."""
    ranked = labels.astype(np.uint64) << np.uint64(40) | draws >> np.uint64(24)
    counts = np.bincount(labels, minlength=len(quotas))
    last = np.sort(ranked)[np.maximum(np.cumsum(counts) - counts + np.minimum(quotas, counts) - 1, 0)]
    return (ranked <= last[labels]) & (quotas[labels] > 0)


def split_off(dataset: Dataset, rows: np.ndarray, share: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """(the rest, a seeded share of each class). No class is emptied."""
    labels = np.maximum(dataset.samples["label"][rows], 0)
    counts = np.bincount(labels)
    quotas = np.minimum(np.maximum(1, np.round(counts * share).astype(int)), counts - 1)
    held = lowest_in_class(labels, hashes(key(seed, "holdout"), rows), quotas)
    if not held.any():
        raise UserError(f"{dataset.name} has one image a class, so none can be held out. Give a validation set.")
    return rows[~held], rows[held]


def exclusion_lists(data: Data) -> list[Path]:
    names = [data.exclude] if isinstance(data.exclude, str) else data.exclude or []
    if names == ["required"]:
        raise UserError(
            "This recipe expects a list of test-set copies to leave out. Run `swinvit dedup` and pass "
            "data.exclude=<out>/exclude.txt, or pass data.exclude=none to train on unfiltered data."
        )
    return [Path(name).expanduser() for name in names if name.lower() != "none"]


def usable_rows(dataset: Dataset) -> np.ndarray:
    return np.flatnonzero(dataset.samples["label"] != SKIPPED) if dataset.skipped else np.arange(len(dataset))


def select(dataset: Dataset, data: Data) -> Selection:
    lists = [read_exclusions(dataset, path) for path in exclusion_lists(data)]
    excluded = np.unique(np.array([row for rows, _ in lists for row in rows], np.int64))
    clean_against = [test for _, tests in lists for test in tests]
    kept = held_out = None
    if len(excluded) or dataset.skipped or data.holdout or data.fraction < 1:
        wanted = dataset.samples["label"] != SKIPPED if dataset.skipped else np.ones(len(dataset), bool)
        wanted[excluded] = False
        kept = np.concatenate([np.flatnonzero(wanted[b]).astype(np.uint32) + b.start for b in blocks(len(dataset))])
        if data.holdout and len(kept):
            kept, held_out = split_off(dataset, kept, data.holdout, data.subset_seed)
        if data.fraction < 1 and len(kept):
            labels = np.maximum(dataset.samples["label"][kept], 0)
            quotas = np.maximum(1, np.round(np.bincount(labels) * data.fraction).astype(int))
            kept = kept[lowest_in_class(labels, hashes(key(data.subset_seed, "fraction"), kept), quotas)]
    return Selection(kept, held_out, len(excluded), digest(excluded.tobytes()) if lists else None, clean_against)
