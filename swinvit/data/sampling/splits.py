"""The rows of a data set that are scored or fitted, with their labels."""

from dataclasses import dataclass

import numpy as np

from swinvit.data.classes import label_map
from swinvit.data.sampling.selection import usable_rows
from swinvit.data.shards.reader import Reader


@dataclass(frozen=True)
class Split:
    """Its labels are in the numbering of a given class list."""

    reader: Reader
    rows: np.ndarray
    labels: np.ndarray  # [rows, most labels], padded with -1

    @classmethod
    def of(cls, reader: Reader, classes: list[str], owner: str, rows: np.ndarray | None = None) -> "Split":
        rows = usable_rows(reader.dataset) if rows is None else rows.astype(np.int64)
        renumber = np.append(label_map(reader.dataset, classes, owner), -1)  # so that padding, which is -1, stays so
        return cls(reader, rows, renumber[reader.dataset.labels(rows)])

    def take(self, which: np.ndarray) -> "Split":
        return Split(self.reader, self.rows[which], self.labels[which])

    @property
    def has_several_labels(self) -> bool:
        return bool((self.labels[:, 1:] >= 0).any())

    def __len__(self) -> int:
        return len(self.rows)
