"""A training image and a test image that show the same picture."""

from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.sampling.sample_names import sample_names

SCORE_DIGITS = 3


class Pair(NamedTuple):
    train_key: str
    test_set: str
    test_key: str
    score: float
    train_row: int
    test_row: int
    identical: bool

    @property
    def names(self) -> tuple[str, str, str]:
        return self.train_key, self.test_set, self.test_key

    @property
    def cells(self) -> tuple[str, str, str, float]:
        """Returns its row in pairs.csv."""
        return *self.names, self.score


def named_pairs(corpus: Dataset, name: str, test: Dataset, identical: np.ndarray, matches: np.ndarray) -> list[Pair]:
    """Returns each pair of rows once, with its best score. Identical images score 1."""
    scores = {}
    for train_row, test_row, score in np.sort(matches, order="score").tolist():
        scores[train_row, test_row] = score
    exact = set(map(tuple, identical.tolist()))
    for rows in exact:
        scores[rows] = 1.0

    train_keys = sample_names(corpus, [train_row for train_row, _ in scores])
    test_keys = sample_names(test, [test_row for _, test_row in scores])
    pairs = []
    for rows, train_key, test_key in zip(scores, train_keys, test_keys):
        train_row, test_row = rows
        score = round(scores[rows], SCORE_DIGITS)
        pairs.append(Pair(train_key, name, test_key, score, train_row, test_row, identical=rows in exact))
    return pairs
