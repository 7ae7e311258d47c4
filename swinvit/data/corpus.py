"""A recipe's data, opened and checked: everything about it that can be refused before the first step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields, option_for
from swinvit.data.images.decode import decodes
from swinvit.data.needs import Needs, Targets
from swinvit.data.remote.cache import ShardCache
from swinvit.data.sampling import order
from swinvit.data.sampling.class_balance import require_mixing
from swinvit.data.sampling.exclusions import Exclusions, Guarded, digest_of_rows, exclusions_by_source, other_data
from swinvit.data.sampling.joining import joined_classes, renumbering, sources_in, warn_of_numbers_from_several_places
from swinvit.data.sampling.mixture import Component, Mixture
from swinvit.data.sampling.selection import Selection, exclusion_lists, select
from swinvit.data.sampling.splits import Split
from swinvit.data.sampling.weighted_order import Weighted, WeightedOrder
from swinvit.data.shards.contents import Contents
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.layouts.finding import find_layout, find_source
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.source import Source, is_packed
from swinvit.data.sources.understanding import require_no_doubt, require_real_classes
from swinvit.data.split_names import TRAIN, VAL
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.recipe.schema import Address, Data, Recipe
from swinvit.recipe.timeline import Timeline

SAMPLES_SHOWN = 8
SHARDS_A_LANE = 2  # a lane keeps the shard that it reads in the cache, and the next


@dataclass(frozen=True)
class Subset:
    """The part of one data set that fine-tuning trains on, and the classes of its whole task."""

    rows: np.ndarray
    classes: list[str]


@dataclass(frozen=True)
class Corpus:
    recipe: Recipe
    needs: Needs
    mixture: Mixture
    classes: list[str]
    selections: list[Selection]  # one for each of the mixture's components
    order: order.Lanes
    timeline: Timeline
    validation: list[Split]  # scored together
    # Both are for the run's record, so they are found only where the data is opened with its checks.
    contents: str | None = None  # None too where it would take reading a large data set for nothing else
    clean_against: Sequence[Guarded] = ()

    @property
    def excluded(self) -> list[int]:
        """The rows that the exclusion lists name, in the mixture's numbering."""
        rows = [each.excluded + first for each, first in zip(self.selections, self.mixture.first_rows)]
        return list(np.concatenate(rows).tolist())

    @property
    def exclusion_digest(self) -> str | None:
        return digest_of_rows(self.excluded) if any(selection.lists for selection in self.selections) else None

    def identity(self) -> dict[str, str | int | None]:
        """Returns what must not change under a run. Paths are left out, so that data can move."""
        return {
            "data fingerprint": self.mixture.fingerprint,
            "images": self.contents,
            "samples to train on": self.order.size,
            "class list": digest(self.classes),
            "excluded samples": self.exclusion_digest if self.excluded else None,
            "order version": order.VERSION,
        }

    def kept_rows(self) -> np.ndarray:
        """Returns those that are trained on, in the mixture's numbering."""
        return _kept_rows(self.mixture, self.selections)

    def samples_to_show(self) -> tuple[Reader, np.ndarray]:
        """Returns a few training images that can be decoded, from the first batch and the first source in it."""
        first_batch = self.order.batches(0)[0]
        component, _, rows = next(self.mixture.by_component(first_batch))
        rows = rows[:SAMPLES_SHOWN]
        return component.reader, rows[[decodes(data) for data in component.reader.read(rows)]]

    def check_cache(self, nodes: int) -> None:
        readers = [component.reader for component in self.mixture.components if component.reader.uses_cache]
        if not readers:
            return
        sizes = {shard.address: shard.size for reader in readers for shard in reader.dataset.shards}
        lanes_a_node = math.ceil(self.order.lanes / nodes)
        needed = min(sum(sizes.values()), SHARDS_A_LANE * lanes_a_node * max(sizes.values()))
        if needed > readers[0].cache.max_bytes:
            raise UserError(
                f"Each node's lanes keep up to {needed / 1e9:.3g} GB of shards in use, more than data.cache_gb. "
                "Raise it, use more nodes, or lower data.lanes."
            )


def fields_in(data: Data) -> Fields:
    return Fields(data.image_field, data.label_field, data.caption_field)


def _open_training_data(data: Data, addresses: list[Address], check: bool) -> list[Dataset]:
    if data.index and len(addresses) > 1:
        raise UserError(
            "data.index is the index of one data set. In a mixture, give each index's folder as its source."
        )
    index = Path(data.index).expanduser() if data.index else None
    sources = [find_source(address, TRAIN, fields_in(data)) for address in addresses]
    datasets = [open_source(source, index, check, data.patience_minutes) for source in sources]
    if len({dataset.name for dataset in datasets}) < len(datasets):
        raise UserError("data.train names a source twice. Name it once, and give it a larger share with data.weights.")
    return datasets


def _validation_sources(data: Data, addresses: list[Address]) -> list[Source]:
    if data.val == "none":
        return []
    if data.val:
        return [find_source(address, VAL, fields_in(data)) for address in sources_in(data.val)]
    packs = [address for address in addresses if isinstance(address, str) and is_packed(Path(address) / VAL)]
    return [find_layout(address, fields_in(data)).splits[VAL] for address in packs]


def _validation(corpus: Corpus, addresses: list[Address], check: bool) -> list[Split]:
    data = corpus.recipe.data
    readers = [component.reader for component in corpus.mixture.components]
    if data.holdout:
        return [
            Split.of(reader, corpus.classes, "data.train", selection.held_out)
            for reader, selection in zip(readers, corpus.selections)
        ]
    datasets = [open_source(each, None, check, data.patience_minutes) for each in _validation_sources(data, addresses)]
    if not (corpus.classes or data.val):
        datasets = [dataset for dataset in datasets if not dataset.unlabelled]  # a pack without labels has a val/ too
    for dataset in datasets:
        require_no_doubt(dataset)
    classes = corpus.classes or (joined_classes(datasets, data.classes) if datasets else [])
    return [Split.of(Reader(dataset, readers[0].cache), classes, "data.train") for dataset in datasets]


def _kept_rows(mixture: Mixture, selections: list[Selection]) -> np.ndarray:
    kept = []
    for dataset, selection, first_row in zip(mixture.datasets, selections, mixture.first_rows.tolist()):
        own_rows = np.arange(len(dataset)) if selection.kept is None else selection.kept
        kept.append(own_rows + first_row)
    return np.concatenate(kept)


def _order_of(recipe: Recipe, mixture: Mixture, selections: list[Selection]) -> order.Lanes:
    data = recipe.data
    settings = (recipe.train.batch_size, recipe.train.seed, data.lanes, data.window_mb)
    if len(selections) == 1:
        return order.Order(mixture.datasets[0], selections[0].kept, *settings)
    sources = list(zip(mixture.datasets, selections, mixture.first_rows.tolist()))
    if data.weights:
        weighted = [
            Weighted(dataset, selection.kept, first_row, weight)
            for (dataset, selection, first_row), weight in zip(sources, data.weights)
        ]
        return WeightedOrder(weighted, *settings)
    if all(selection.kept is None for selection in selections):
        return order.Order(mixture, None, *settings)
    return order.Order(mixture, _kept_rows(mixture, selections).astype(np.uint32), *settings)


def _kept_count(dataset: Dataset, selection: Selection) -> int:
    return len(dataset) if selection.kept is None else len(selection.kept)


def _require_each_mixes(corpus: Corpus) -> None:
    """Each source is judged at its share of a batch."""
    recipe = corpus.recipe
    datasets = corpus.mixture.datasets
    sizes = np.array(list(map(_kept_count, datasets, corpus.selections)))
    weights = np.array(recipe.data.weights or sizes)
    exact_quotas = weights / weights.sum() * recipe.train.batch_size
    quotas = np.round(exact_quotas).astype(int).clip(1, sizes)
    for dataset, selection, quota in zip(datasets, corpus.selections, quotas.tolist()):
        lanes = max(1, recipe.data.lanes * quota // recipe.train.batch_size)
        own_order = order.Order(dataset, selection.kept, quota, recipe.train.seed, lanes, recipe.data.window_mb)
        require_mixing(dataset, own_order, recipe.mixes)


def _evidence_for(reader: Reader, selection: Selection) -> tuple[str | None, list[Guarded]]:
    """A list makes the data clean only if the data still has the images that were scanned."""
    evidence = {each.path: each.evidence for each in selection.lists if each.evidence}
    contents = Contents(reader).read() if evidence else Contents(reader).if_cheap()
    for path in evidence:
        if evidence[path].contents != contents:
            raise other_data(path, reader.dataset)
    return contents, [test for each in evidence.values() for test in each.guarded]


def _joined_contents(contents: Sequence[str | None]) -> str | None:
    if len(contents) == 1:
        return contents[0]
    return digest(contents) if all(contents) else None


def _with_evidence(corpus: Corpus) -> Corpus:
    """A mixture is clean only against what all of its sources are."""
    readers = [component.reader for component in corpus.mixture.components]
    contents, guarded = zip(*map(_evidence_for, readers, corpus.selections))
    clean_against = guarded[0]
    for tests in guarded[1:]:
        also_guarded = {test.contents for test in tests}
        clean_against = [test for test in clean_against if test.contents in also_guarded]
    return replace(corpus, contents=_joined_contents(contents), clean_against=clean_against)


def _require_captions(datasets: list[Dataset]) -> None:
    for dataset in datasets:
        if dataset.captions is None:
            seen = f" Its samples also have {', '.join(dataset.unused_fields)}." if dataset.unused_fields else ""
            raise UserError(
                f"{dataset.name} has no .txt members or other captions, which this objective needs.{seen} "
                f"Name their field with {option_for('caption')}."
            )


def _check_needs(recipe: Recipe, needs: Needs) -> None:
    name = recipe.train.objective
    if recipe.mixes and (not needs.targets.are_labels or len(needs.views) > 1):
        raise UserError(f"The samples of {name} cannot be mixed. Set augment.mixup=0 and augment.cutmix=0.")
    asks_for_validation = recipe.data.holdout or recipe.data.val not in (None, "none")
    if asks_for_validation and needs.targets is Targets.TEXT:
        raise UserError(f"{name} has no validation top-1. Unset data.val and data.holdout, and use transfer.tasks.")
    if recipe.data.holdout and needs.targets is Targets.NOTHING:
        raise UserError(f"{name} reads no labels of data.train. Unset data.holdout, and give labelled data.val.")


def _labelled_mixture(data: Data, readers: list[Reader]) -> tuple[Mixture, list[str]]:
    datasets = [reader.dataset for reader in readers]
    for dataset in datasets:
        require_no_doubt(dataset)
    classes = joined_classes(datasets, data.classes)
    if len(readers) > 1:
        return Mixture([Component(reader, renumbering(reader.dataset, classes)) for reader in readers]), classes
    require_real_classes(datasets[0], are_known=bool(data.classes))
    return Mixture([Component(readers[0])]), classes


def _all_but(subset: Subset, dataset: Dataset) -> Exclusions:
    others = np.setdiff1d(np.arange(len(dataset)), subset.rows)
    return Exclusions(Path(dataset.name), others.tolist(), evidence=None)


def open_corpus(recipe: Recipe, needs: Needs = Needs(), check: bool = True, subset: Subset | None = None) -> Corpus:
    """`check` can be spared where another rank has opened the same data with it."""
    data = recipe.data
    has_labels = needs.targets.are_labels
    if data.train is None:
        raise UserError("The recipe names no data. Pass data.train=<packed folder, shards or class folders>.")
    _check_needs(recipe, needs)
    paths = exclusion_lists(data)  # refused at once, before any slow indexing
    addresses = sources_in(data.train, data.weights)
    datasets = _open_training_data(data, addresses, check)
    readers = [Reader(dataset, ShardCache.of(data)) for dataset in datasets]
    if needs.targets is Targets.TEXT:
        _require_captions(datasets)
    if has_labels and not subset:
        mixture, classes = _labelled_mixture(data, readers)
    else:
        mixture = Mixture(list(map(Component, readers)))
        classes = subset.classes if subset else []

    lists = exclusions_by_source(datasets, paths)
    if subset:
        lists[0].append(_all_but(subset, datasets[0]))
    selections = [select(dataset, data, own) for dataset, own in zip(datasets, lists)]
    lanes = _order_of(recipe, mixture, selections)
    timeline = Timeline(recipe, lanes.steps_per_epoch)
    corpus = Corpus(recipe, needs, mixture, classes, selections, lanes, timeline, validation=[])
    if has_labels and check:
        _require_each_mixes(corpus)
        if not data.classes:
            warn_of_numbers_from_several_places(datasets[0], addresses[0])
    if needs.targets is not Targets.TEXT:
        corpus = replace(corpus, validation=_validation(corpus, addresses, check))
    return _with_evidence(corpus) if check else corpus
