"""Which of a source's images `pack` writes, in what order, to which split and under which labels and key."""

import math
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
TAR_OVERHEAD = 2048  # bytes a sample, for its members' headers and padding and for its label
HASHED_AT_ONCE = 8192
READ_AT_ONCE = 32  # few enough that their bytes stay in the cache
LEFT_OUT = -1  # in place of a packed label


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
    block_maps: bool = True

    @property
    def fields(self) -> Fields:
        return Fields(self.image_field, self.label_field, self.caption_field)

    @property
    def filters_classes(self) -> bool:
        return bool(self.keep_classes or self.min_class_size)


def hash_source(dataset: Dataset, work: Path, task: ArrayTask | None) -> np.ndarray | None:
    """Returns a hash of each image's bytes. An array's `task` stores its share of them and returns nothing."""
    reader = Reader(dataset)
    chunks = list(blocks(len(dataset), HASHED_AT_ONCE))

    def hash_chunk(chunk: slice) -> np.ndarray:
        path = work / f"hashes-{chunk.start}"
        if not path.exists():
            with atomic(path) as partial:
                partial.write_bytes(hash_images(reader, np.arange(chunk.start, chunk.stop)).tobytes())
        return np.fromfile(path, np.uint64)

    own_chunks = task.share(chunks) if task else chunks
    found = list(parallel_map(hash_chunk, own_chunks, "Looking for identical images"))
    return None if task else np.concatenate(found)


def _source_name(dataset: Dataset, row: int) -> str:
    name = dataset.keys[row].removeprefix("./").lstrip("/")
    if not dataset.shards:
        return name
    shard = dataset.shards[dataset.shard_of(row)]
    stem = shard.name.partition(".")[0]
    return f"{stem}/{name}"


@dataclass(frozen=True)
class Plan:
    train: np.ndarray  # source rows, shuffled
    val: np.ndarray
    per_shard: int
    classes: list[str] | None
    renumber: np.ndarray  # source label -> packed label, or LEFT_OUT
    twins: dict[int, list[int]]  # the rows that were merged into a row
    longer_keys: dict[int, str]

    def _packed_labels(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        return self.renumber[dataset.labels(rows).clip(min=-1)]

    def samples(self, reader: Reader, rows: np.ndarray, short_side: int | None) -> Iterator[Sample]:
        dataset = reader.dataset
        for block in blocks(len(rows), READ_AT_ONCE):
            all_labels = self._packed_labels(dataset, rows[block]).tolist()
            for row, data, labels in zip(rows[block].tolist(), reader.read(rows[block]), all_labels):
                if row in self.twins:
                    labels += self._packed_labels(dataset, np.array(self.twins[row])).ravel().tolist()
                try:
                    data = shrunk(data, short_side) if short_side else data
                except BadImage as error:
                    warn(f"Cannot resize {dataset.where(row)}: {error}. It is packed as it is.")
                name = self.longer_keys.get(row) or short_key(dataset.keys[row])
                kept = [label for label in dict.fromkeys(labels) if label >= 0]
                caption = dataset.captions[row] if dataset.captions else ""
                yield Sample(name, data, kept, caption)


def _kept_classes(dataset: Dataset, names: list[str], options: PackOptions) -> np.ndarray:
    counts = np.pad(dataset.class_counts, (0, len(names) - len(dataset.class_counts)))
    keep = counts >= options.min_class_size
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
        own = dataset.labels(rows[several[block]])  # [images, labels], padded with negative ones
        can_spare_one = (own >= 0) & (counts[own] > 1)
        sizes = np.where(can_spare_one, counts[own], len(dataset) + 1)
        labels[several[block]] = own[np.arange(len(own)), sizes.argmin(1)]
    return labels


def _held_out(labels: np.ndarray, groups: np.ndarray, options: PackOptions) -> np.ndarray:
    """Marks up to `holdout` images a class and at most half of it, from among those that have no identical twin."""
    alone = np.bincount(groups)[groups] == 1
    quotas = np.minimum(options.holdout, np.bincount(labels) // 2)
    held = np.zeros(len(labels), bool)
    if alone.any():
        draws = hashes(key(options.seed, "holdout"), np.flatnonzero(alone))
        held[alone] = lowest_in_class(labels[alone], draws, quotas)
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
    """Returns the packed label or LEFT_OUT for each label of the source, and the packed classes."""
    names = classes or dataset.class_names
    is_partly_labelled = 0 < dataset.unlabelled < len(dataset)
    if options.filters_classes or is_partly_labelled:
        require_labels(dataset)
    if numbered_as and options.filters_classes:
        number = {name: label for label, name in enumerate(numbered_as)}
        return np.array([number.get(name, LEFT_OUT) for name in names]), numbered_as
    if numbered_as and not dataset.unlabelled:
        return label_map(dataset, numbered_as, "the training split"), numbered_as
    if options.filters_classes:
        keep = _kept_classes(dataset, names, options)
        kept_names = [name for name, is_kept in zip(names, keep) if is_kept]
        return np.where(keep, np.cumsum(keep) - 1, LEFT_OUT), kept_names
    return np.arange(len(names)), classes


def _of_kept_classes(dataset: Dataset, rows: np.ndarray, renumber: np.ndarray) -> np.ndarray:
    is_kept = np.empty(len(rows), bool)
    for block in blocks(len(rows)):
        labels = renumber[dataset.labels(rows[block])]
        is_kept[block] = (labels >= 0).any(1)
    kept = rows[is_kept]
    say(f"  Left out: {len(rows) - len(kept):,} images of classes that are not kept.")
    return kept


def _samples_per_shard(dataset: Dataset, samples: int, shard_mb: float) -> int:
    sample_bytes = dataset.image_bytes / len(dataset) + TAR_OVERHEAD
    fitting = shard_mb * 2**20 / sample_bytes
    for_enough_shards = max(MIN_SHARD_SAMPLES, math.ceil(samples / MIN_SHARDS))
    return max(1, int(min(fitting, for_enough_shards)))


def make_plan(
    dataset: Dataset,
    classes: list[str] | None,
    image_hashes: np.ndarray | None,
    options: PackOptions,
    numbered_as: list[str] | None = None,
) -> Plan:
    """`numbered_as` is the class list of the training split, where this is another."""
    rows = _without_excluded(dataset, usable_rows(dataset), options.exclude or [])
    renumber, classes = _renumbering(dataset, classes, options, numbered_as)
    renumber = np.append(renumber, LEFT_OUT).astype(np.int64)  # which is where a padding label of -1 leads
    if options.filters_classes:
        rows = _of_kept_classes(dataset, rows, renumber)
    if not len(rows):
        raise UserError(
            f"No image of {dataset.name} is left to pack. Check its labels, --exclude, --keep-classes and "
            "--min-class-size."
        )

    twins: dict[int, list[int]] = {}
    held = np.zeros(len(rows), bool)
    if image_hashes is not None:
        _, firsts, groups = np.unique(image_hashes[rows], return_index=True, return_inverse=True)
        repeats = firsts[groups] != np.arange(len(rows))
        if options.holdout:
            held = _held_out(_rarest_labels(dataset, rows), groups, options)
            if not held.any():
                raise UserError(f"No image of {dataset.name} can be held out, since no class has two. Omit --holdout.")
        if options.merge_duplicates:
            originals = rows[firsts[groups[repeats]]]
            for first, twin in zip(originals.tolist(), rows[repeats].tolist()):
                twins.setdefault(first, []).append(twin)
            say(f"Merged {repeats.sum():,} images into identical ones.")
            rows = rows[~repeats]
            held = held[~repeats]

    order = np.argsort(hashes(key(options.seed, "pack"), rows))
    rows = rows[order]
    held = held[order]
    per_shard = _samples_per_shard(dataset, len(rows), options.shard_mb)
    longer = longer_keys(dataset.keys, lambda row: _source_name(dataset, row))
    return Plan(rows[~held], rows[held], per_shard, classes, renumber, twins, longer)
