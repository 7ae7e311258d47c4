"""Which of a source's images `pack` writes, in what order, to which split and under which labels and key."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from swinvit.console import say, warn
from swinvit.data.classes import label_map, read_classes, require_labels
from swinvit.data.dataset import Dataset, blocks
from swinvit.data.fields import Fields
from swinvit.data.images.decode import BadImage
from swinvit.data.randomness import hashes, key
from swinvit.data.sampling.exclusions import other_data, read_exclusions
from swinvit.data.sampling.selection import lowest_in_class, usable_rows
from swinvit.data.shards.contents import contents_of, hash_images
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.writer import Sample, shrunk
from swinvit.data.sources.folders import longer_keys, short_key
from swinvit.errors import UserError
from swinvit.partials import atomic
from swinvit.processes import ArrayTask, parallel_map

MIN_SHARDS = 8  # so that a small set is written on several cores too
MIN_SHARD_SAMPLES = 32


@dataclass(frozen=True)
class PackOptions:
    short_side: int | None = None
    holdout: int = 0
    seed: int = 0
    shard_mb: float = 256.0
    label_field: str | None = None
    classes: str | None = None
    keep_classes: str | None = None
    min_class_size: int = 0
    merge_duplicates: bool = False
    image_field: str | None = None
    caption_field: str | None = None
    exclude: list[str] | None = None

    @property
    def fields(self) -> Fields:
        return Fields(self.image_field, self.label_field, self.caption_field)


def hash_source(dataset: Dataset, work: Path, task: ArrayTask | None) -> np.ndarray | None:
    """A hash of each image's bytes. An array's `task` stores its share of them and returns nothing."""
    reader, chunks = Reader(dataset), list(blocks(len(dataset), 8192))

    def hash_chunk(chunk: slice) -> np.ndarray:
        if not (path := work / f"hashes-{chunk.start}").exists():
            with atomic(path) as partial:
                partial.write_bytes(hash_images(reader, np.arange(chunk.start, chunk.stop)).tobytes())
        return np.fromfile(path, np.uint64)

    found = list(parallel_map(hash_chunk, (task or ArrayTask()).share(chunks), "Looking for identical images"))
    return None if task else np.concatenate(found)


def _source_name(dataset: Dataset, row: int) -> str:
    shard = f"{dataset.shards[dataset.shard_of(row)].name.partition('.')[0]}/" if dataset.shards else ""
    return shard + dataset.keys[row].removeprefix("./").lstrip("/")


@dataclass(frozen=True)
class Plan:
    train: np.ndarray  # source rows, shuffled
    val: np.ndarray
    per_shard: int
    classes: list[str] | None
    renumber: np.ndarray  # source label -> packed label, or -1 for a class left out
    twins: dict[int, list[int]]  # the rows that were merged into a row
    longer_keys: dict[int, str]

    def samples(self, reader: Reader, rows: np.ndarray, short_side: int | None) -> Iterator[Sample]:
        dataset = reader.dataset
        for block in blocks(len(rows), 32):  # few enough that their bytes stay in the cache
            all_labels = self.renumber[dataset.labels(rows[block]).clip(-1)].tolist()
            for row, data, labels in zip(rows[block].tolist(), reader.read(rows[block]), all_labels):
                if row in self.twins:
                    labels += self.renumber[dataset.labels(np.array(self.twins[row])).clip(-1)].ravel().tolist()
                try:
                    data = shrunk(data, short_side) if short_side else data
                except BadImage as error:
                    warn(f"Cannot resize {dataset.where(row)}: {error}. It is packed as it is.")
                name = self.longer_keys.get(row) or short_key(dataset.keys[row])
                kept = [label for label in dict.fromkeys(labels) if label >= 0]
                yield Sample(name, data, kept, dataset.captions[row] if dataset.captions else "")


def _kept_classes(dataset: Dataset, names: list[str], options: PackOptions) -> np.ndarray:
    keep = np.pad(dataset.class_counts, (0, len(names) - len(dataset.class_counts))) >= options.min_class_size
    if options.keep_classes:
        wanted = read_classes(Path(options.keep_classes), unique=False)
        if unknown := sorted(set(wanted) - set(names)):
            raise UserError(
                f"{options.keep_classes} names {len(unknown)} classes that {dataset.name} lacks, such as "
                f"{unknown[0]!r}. Remove them."
            )
        keep &= np.isin(names, wanted)
    return keep


def _rarest_labels(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """An image with several labels is held out for the class that has the fewest images, if that has two."""
    labels = np.maximum(dataset.samples["label"][rows], 0)
    several = np.flatnonzero(np.isin(rows, dataset.extra_labels[:, 0]))
    counts = dataset.class_counts + np.bincount(dataset.extra_labels[:, 1], minlength=len(dataset.class_counts))
    for block in blocks(len(several)):
        own = dataset.labels(rows[several[block]])
        sizes = np.where((own >= 0) & (counts[own] > 1), counts[own], len(dataset) + 1)
        labels[several[block]] = np.take_along_axis(own, sizes.argmin(1)[:, None], 1)[:, 0]
    return labels


def _held_out(labels: np.ndarray, groups: np.ndarray, options: PackOptions) -> np.ndarray:
    """Up to `holdout` images a class and at most half of it, from among those that have no identical twin."""
    alone = np.bincount(groups)[groups] == 1
    quotas = np.minimum(options.holdout, np.bincount(labels) // 2)
    held = np.zeros(len(labels), bool)
    if alone.any():
        held[alone] = lowest_in_class(
            labels[alone], hashes(key(options.seed, "holdout"), np.flatnonzero(alone)), quotas
        )
    return held


def _without_excluded(dataset: Dataset, rows: np.ndarray, lists: list[str]) -> np.ndarray:
    for name in lists:
        exclusions = read_exclusions(dataset, Path(name))
        if exclusions.evidence and exclusions.evidence.contents != contents_of(dataset):
            raise other_data(exclusions.path, dataset)
        kept = rows[~np.isin(rows, exclusions.rows)]
        say(f"  Left out: {len(rows) - len(kept):,} images that {name} lists.")
        rows = kept
    return rows


def _renumbering(
    dataset: Dataset, classes: list[str] | None, options: PackOptions, numbered_as: list[str] | None
) -> tuple[np.ndarray, list[str] | None]:
    """For each label of the source the packed one, or -1 for a class that is left out; and the packed classes."""
    names = classes or dataset.class_names
    is_filtered = bool(options.keep_classes or options.min_class_size)
    if is_filtered or 0 < dataset.unlabelled < len(dataset):
        require_labels(dataset)
    if numbered_as and is_filtered:
        number = {name: label for label, name in enumerate(numbered_as)}
        return np.array([number.get(name, -1) for name in names]), numbered_as
    if numbered_as and not dataset.unlabelled:
        return label_map(dataset, numbered_as, "the training split"), numbered_as
    if is_filtered:
        keep = _kept_classes(dataset, names, options)
        return np.where(keep, np.cumsum(keep) - 1, -1), [name for name, kept in zip(names, keep) if kept]
    return np.arange(len(names)), classes


def make_plan(
    dataset: Dataset,
    classes: list[str] | None,
    contents: np.ndarray | None,
    options: PackOptions,
    numbered_as: list[str] | None = None,
) -> Plan:
    """`numbered_as` is the class list of the training split, where this is another."""
    rows = _without_excluded(dataset, usable_rows(dataset), options.exclude or [])
    renumber, classes = _renumbering(dataset, classes, options, numbered_as)
    renumber = np.append(renumber, -1).astype(np.int64)  # which is where a padding label leads
    if options.keep_classes or options.min_class_size:
        is_kept = [(renumber[dataset.labels(rows[block])] >= 0).any(1) for block in blocks(len(rows))]
        kept = rows[np.concatenate([np.empty(0, bool), *is_kept])]
        say(f"  Left out: {len(rows) - len(kept):,} images of classes that are not kept.")
        rows = kept
    if not len(rows):
        raise UserError(
            f"No image of {dataset.name} is left to pack. Check its labels, --exclude, --keep-classes and "
            "--min-class-size."
        )

    twins: dict[int, list[int]] = {}
    held = np.zeros(len(rows), bool)
    if contents is not None:
        _, firsts, groups = np.unique(contents[rows], return_index=True, return_inverse=True)
        repeats = firsts[groups] != np.arange(len(rows))
        if options.holdout:
            held = _held_out(_rarest_labels(dataset, rows), groups, options)
            if not held.any():
                raise UserError(f"No image of {dataset.name} can be held out, since no class has two. Omit --holdout.")
        if options.merge_duplicates:
            for first, twin in zip(rows[firsts[groups[repeats]]].tolist(), rows[repeats].tolist()):
                twins.setdefault(first, []).append(twin)
            say(f"Merged {repeats.sum():,} images into identical ones.")
            rows, held = rows[~repeats], held[~repeats]

    order = np.argsort(hashes(key(options.seed, "pack"), rows))
    rows, held = rows[order], held[order]
    fitting = options.shard_mb * 2**20 / (dataset.image_bytes / len(dataset) + 2048)
    per_shard = max(1, int(min(fitting, max(MIN_SHARD_SAMPLES, -(-len(rows) // MIN_SHARDS)))))
    longer = longer_keys(dataset.keys, lambda row: _source_name(dataset, row))
    return Plan(rows[~held], rows[held], per_shard, classes, renumber, twins, longer)
