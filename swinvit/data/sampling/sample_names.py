"""What a list calls a sample, and which samples a line of a list means.

A sample is called by its key, or by `shard:key` where several have that key. Where a line could not carry that name,
or it would still fit several samples, it is a JSON object with the key and the row.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from swinvit.data.dataset import IMAGE_EXTENSIONS, Dataset, blocks, key_hash

FILTER_BITS = 24


def _rows_with_hashes(dataset: Dataset, hashes: np.ndarray) -> np.ndarray:
    # A table of low bits rules out nearly all rows far quicker than a search would.
    mask = (1 << FILTER_BITS) - 1
    maybe = np.zeros(mask + 1, bool)
    maybe[hashes & mask] = True
    found = [np.empty(0, np.int64)]
    if not len(hashes):
        return found[0]
    for block in blocks(len(dataset)):
        column = dataset.samples["key_hash"][block]
        rows = np.flatnonzero(maybe[column & mask])
        found.append(rows[np.isin(column[rows], hashes)] + block.start)
    return np.concatenate(found)


class _ByKey:
    """Some rows of a data set, sorted for finding by key."""

    def __init__(self, dataset: Dataset, rows: np.ndarray) -> None:
        hashes = dataset.samples["key_hash"][rows]
        order = np.argsort(hashes, kind="stable")
        self.dataset = dataset
        self.rows = rows[order]
        self.hashes = hashes[order]

    @classmethod
    def of_keys(cls, dataset: Dataset, keys: Iterable[str]) -> "_ByKey":
        return cls(dataset, _rows_with_hashes(dataset, np.fromiter(map(key_hash, keys), np.uint64)))

    def _with_hash_of(self, key: str) -> np.ndarray:
        wanted = np.uint64(key_hash(key))
        return self.rows[self.hashes.searchsorted(wanted) : self.hashes.searchsorted(wanted, side="right")]

    def count(self, key: str) -> int:
        return len(self._with_hash_of(key))

    def find(self, key: str) -> list[int]:
        return [row for row in self._with_hash_of(key).tolist() if self.dataset.keys[row] == key]


class _ByShard:
    """Sorts a shard's keys when it is first asked for, so that a lookup does not grow with the number of shards."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.numbers: dict[str, list[int]] = defaultdict(list)
        self.sorted: dict[str, _ByKey] = {}
        for number, shard in enumerate(dataset.shards):
            self.numbers[shard.name].append(number)

    def find(self, shard: str, key: str) -> list[int]:
        if shard not in self.numbers:
            return []
        if shard not in self.sorted:
            starts = self.dataset.starts
            rows = np.concatenate([np.arange(starts[number], starts[number + 1]) for number in self.numbers[shard]])
            self.sorted[shard] = _ByKey(self.dataset, rows)
        return self.sorted[shard].find(key)


def _fits_a_line(name: str) -> bool:
    return name.isprintable() and name == name.strip() and bool(name.strip(",;")) and not name.startswith("{")


def sample_names(dataset: Dataset, rows: Sequence[int]) -> list[str]:
    """Returns for each row a name that means that row alone."""
    keys = {row: dataset.keys[row] for row in rows}
    by_key = _ByKey.of_keys(dataset, keys.values())
    by_shard = _ByShard(dataset)

    def name_of(row: int, key: str) -> str:
        name = key
        is_unique = by_key.count(key) == 1
        if not is_unique and dataset.shards:
            shard = dataset.shards[dataset.shard_of(row)].name
            name = f"{shard}:{key}"
            is_unique = ":" not in shard and by_shard.find(shard, key) == [row]
        return name if is_unique and _fits_a_line(name) else json.dumps({"key": key, "row": row})

    names = {row: name_of(row, key) for row, key in keys.items()}
    return [names[row] for row in rows]


def _keys_meant(line: str) -> list[str]:
    """Reads a line as it is written, as a spreadsheet saves it, and as a file's name."""
    keys = [line, line.rstrip(",;").strip('"')]
    stem, _, extension = line.rpartition(".")
    if extension.lower() in IMAGE_EXTENSIONS:
        keys.append(stem)
    return keys


def _row_given(dataset: Dataset, line: str) -> list[int]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        given = json.loads(line)
        if given["row"] >= 0 and dataset.keys[given["row"]] == given["key"]:
            return [given["row"]]
    return []


def rows_named(dataset: Dataset, lines: Sequence[str]) -> list[list[int]]:
    """Returns for each line the rows that it means, by its most literal reading that fits any."""
    by_key = _ByKey.of_keys(dataset, (key for line in lines for key in _keys_meant(line)))
    by_shard = _ByShard(dataset)

    def rows_of(line: str) -> list[int]:
        shard, _, key = line.partition(":")
        literal, *others = _keys_meant(line)
        found = by_key.find(literal) or by_shard.find(shard, key) or _row_given(dataset, line)
        for other in others:
            found = found or by_key.find(other)
        return found

    return list(map(rows_of, lines))
