"""Running a model over a whole data set in chunks, which outlast a kill and are the same on any number of ranks."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from torch import Tensor

from swinvit.console import say
from swinvit.data.loading.cropping import BadSample
from swinvit.data.shards.reader import Reader
from swinvit.errors import Outage, UserError
from swinvit.parallel.inference import Runner
from swinvit.partials import atomic, remove, remove_partials

BATCHES_A_CHUNK = 8


@dataclass(frozen=True)
class Chunks:
    """`folder` is named by all that the results depend on. Its siblings are of other weights or data."""

    folder: Path
    reader: Reader
    runner: Runner

    @property
    def _length(self) -> int:
        return BATCHES_A_CHUNK * self.runner.batch_size

    @property
    def _numbers(self) -> range:
        return range(math.ceil(len(self.reader.dataset) / self._length))

    def _rows(self, number: int) -> np.ndarray:
        return np.arange(number * self._length, min((number + 1) * self._length, len(self.reader.dataset)))

    def _path(self, number: int) -> Path:
        return self.folder / f"{self._length}-{number}.npz"

    def _missing(self) -> list[int]:
        self.folder.mkdir(parents=True, exist_ok=True)
        for other in self.folder.parent.iterdir():
            if other != self.folder:
                remove(other)
        remove_partials(self.folder)
        missing = [number for number in self._numbers if not self._path(number).exists()]
        if len(missing) < len(self._numbers):
            say(f"Continuing: {1 - len(missing) / len(self._numbers):.0%} was done before.")
        return missing

    def _compute(self, function: Callable[[Tensor], Tensor], numbers: list[int]) -> None:
        bad: list[BadSample] = []
        rows = np.concatenate([self._rows(number) for number in numbers])
        batches = replace(self.runner, on_bad=bad.append).batch_by_batch(function, self.reader, rows)
        for number in numbers:
            values, own_rows = np.concatenate(list(islice(batches, BATCHES_A_CHUNK))), self._rows(number)
            own_bad = [sample for sample in bad if sample.row <= own_rows[-1]]  # the workers may be further on
            bad[:] = bad[len(own_bad) :]
            values = values[~np.isin(own_rows, [sample.row for sample in own_bad])]
            if not np.isfinite(values).all():
                raise UserError("The model's output is not finite. Use an earlier checkpoint.")
            with atomic(self._path(number)) as partial, partial.open("wb") as file:
                np.savez(file, values=values, bad=json.dumps(own_bad))
        next(batches, None)  # which lets the workers go

    def compute(self, function: Callable[[Tensor], Tensor]) -> None:
        """Every rank calls it, and takes its turn at the chunks that are missing."""
        ranks, failure = self.runner.ranks, None
        try:
            if own := ranks.on_leader(self._missing)[ranks.rank :: ranks.world]:
                self._compute(function, own)
        except (UserError, Outage) as error:
            failure = error
        if failures := [each for each in ranks.gather(failure) if each]:
            raise failures[0]

    def unreadable(self) -> list[BadSample]:
        found = []
        for number in self._numbers:
            with np.load(self._path(number), allow_pickle=False) as stored:
                found += [BadSample(*each) for each in json.loads(stored["bad"].item())]
        return found

    def values(self) -> Iterator[np.ndarray]:
        """Yields the results of the readable images, in order and a chunk at a time."""
        for number in self._numbers:
            with np.load(self._path(number), allow_pickle=False) as stored:
                yield stored["values"]
