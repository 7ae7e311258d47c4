"""The data sets that a run trains on, one or several, as one run of rows with one list of classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from swinvit.data.dataset import Dataset, Encoded, Shard
from swinvit.data.shards.reader import Reader
from swinvit.files import digest


@dataclass(frozen=True)
class Component:
    reader: Reader
    renumber: np.ndarray | None = None  # from its own labels to the mixture's, where those differ

    @property
    def dataset(self) -> Dataset:
        return self.reader.dataset

    def labels(self, rows: np.ndarray) -> np.ndarray:
        labels = self.dataset.labels(rows)
        return labels if self.renumber is None else np.where(labels < 0, labels, self.renumber[labels])


@dataclass(frozen=True)
class Mixture:
    components: Sequence[Component]

    @cached_property
    def datasets(self) -> list[Dataset]:
        return [component.dataset for component in self.components]

    @cached_property
    def first_rows(self) -> np.ndarray:
        """The first row of each component, and then the number of rows."""
        return np.cumsum([0, *map(len, self.datasets)])

    def __len__(self) -> int:
        return int(self.first_rows[-1])

    @property
    def name(self) -> str:
        return " + ".join(dataset.name for dataset in self.datasets)

    @property
    def fingerprint(self) -> str:
        """Sets of shards with the same classes have the one that an index of all their shards would have."""
        first, *others = self.datasets
        if not others:
            return first.fingerprint
        if all(dataset.shards and dataset.classes == first.classes for dataset in self.datasets):
            return digest([shard.digest for shard in self.shards], first.classes)
        return digest([dataset.fingerprint for dataset in self.datasets])

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for dataset in self.datasets for shard in dataset.shards]

    @property
    def starts(self) -> np.ndarray:
        """The first row of each shard or loose file, and then the number of rows."""
        starts = [dataset.starts[:-1] + first for dataset, first in zip(self.datasets, self.first_rows)]
        return np.concatenate([*starts, [len(self)]])

    @property
    def image_bytes(self) -> int:
        return sum(dataset.image_bytes for dataset in self.datasets)

    @property
    def has_several_labels(self) -> bool:
        return any(len(dataset.extra_labels) for dataset in self.datasets)

    def by_component(self, rows: np.ndarray) -> Iterator[tuple[Component, np.ndarray, np.ndarray]]:
        """Yields each component that holds any of the rows, where in `rows` those are, and their numbers in it."""
        numbers = self.first_rows.searchsorted(rows, side="right") - 1
        for number in np.unique(numbers):
            places = np.flatnonzero(numbers == number)
            yield self.components[number], places, rows[places] - self.first_rows[number]

    def _locate(self, row: int) -> tuple[Component, int]:
        number = int(self.first_rows.searchsorted(row, side="right")) - 1
        return self.components[number], row - int(self.first_rows[number])

    def read(self, rows: np.ndarray) -> list[Encoded]:
        """Returns the encoded images, in the order asked for."""
        if len(self.components) == 1:
            return self.components[0].reader.read_with_maps(rows)
        images = [Encoded(b"")] * len(rows)
        for component, places, own_rows in self.by_component(rows):
            for place, image in zip(places.tolist(), component.reader.read_with_maps(own_rows)):
                images[place] = image
        return images

    def labels(self, rows: np.ndarray) -> np.ndarray:
        """Returns [rows, most labels that any of them has], padded with -1."""
        found = [(places, component.labels(own_rows)) for component, places, own_rows in self.by_component(rows)]
        most_labels = max(own.shape[1] for _, own in found)
        labels = np.full((len(rows), most_labels), -1, np.int64)
        for places, own in found:
            labels[places, : own.shape[1]] = own
        return labels

    def caption(self, row: int) -> str:
        component, own_row = self._locate(row)
        captions = component.dataset.captions
        return captions[own_row] if captions else ""

    def where(self, row: int) -> str:
        """Returns a sample's place, as a message should name it."""
        component, own_row = self._locate(row)
        place = component.dataset.where(own_row)
        if len(self.components) > 1 and component.dataset.shards:
            return f"{place} of {component.dataset.name}"
        return place

    @property
    def uses_cache(self) -> bool:
        return any(component.reader.uses_cache for component in self.components)

    def prefetch(self, row: int) -> None:
        component, own_row = self._locate(row)
        if component.reader.uses_cache:
            component.reader.prefetch(own_row)
