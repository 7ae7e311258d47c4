"""`swinvit evaluate`: scoring the weights' own head."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from swinvit.console import say
from swinvit.data.classes import are_synsets, require_labels
from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.sampling.splits import Split
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.understanding import announce, require_no_doubt, require_real_classes, used_classes
from swinvit.data.split_names import TEST
from swinvit.data.synsets import SUBSETS, subset_synsets, synsets_for, variant_named
from swinvit.models.adapt import head_classes, names_of_head
from swinvit.models.card import Card
from swinvit.models.formats.weights import load_model, with_value_range
from swinvit.parallel.inference import Runner
from swinvit.parallel.ranks import join
from swinvit.transfer.metrics import fits_average_precision
from swinvit.transfer.scoring import clean_rows, score
from swinvit.transfer.tasks import layout_of, names_and_addresses, open_task


@dataclass(frozen=True)
class Evaluation:
    weights: str
    data: str
    classes: Path | None = None
    real: Path | None = None
    leaks: Path | None = None
    ema: bool = False
    own_classes_only: bool = False
    value_range: tuple[float, float] | None = None
    fields: Fields = Fields()
    model: str | None = None


@dataclass(frozen=True)
class _PublishedSubset:
    classes: list[str]
    protocol: str


def _classes_of(card: Card, listed: Path | None, named_by_data: list[str] | None) -> list[str]:
    fits = named_by_data and len(named_by_data) == card.config.num_classes and are_synsets(named_by_data)
    return names_of_head(card, listed, named_by_data if fits and not head_classes(card) else None)


def _as_numbers_unless_named(dataset: Dataset, head: list[str]) -> Dataset:
    """Folders called 0 to 999 mean the head's rows, as the same numbers in a list would."""
    names = dataset.classes or []
    if not names:
        say("  Its labels are taken as the numbers of the head's classes, counted from 0.")
        return dataset
    if not all(name.isdecimal() for name in names):
        return dataset
    are_the_heads_names = set(names) <= set(head)
    if are_the_heads_names or max(map(int, names)) >= len(head):
        return dataset
    say("  Its folders' numbers are taken as those of the head's classes, counted from 0.")
    return replace(dataset, classes=[head[int(name)] for name in names])


def _published_subset(task: str, layout: Layout, dataset: Dataset) -> _PublishedSubset | None:
    """Recognises ImageNet-A and R, by their names or by their having exactly those classes."""
    own = synsets_for(dataset.class_names) or used_classes(dataset)
    if not are_synsets(own):
        return None
    last_folders = Path(dataset.name).parts[-2:]
    names = {layout.kind, variant_named(task), *map(variant_named, last_folders)}
    for variant in SUBSETS:
        published = subset_synsets(variant) or []
        if variant in names or set(own) == set(published):
            classes = published if set(own) <= set(published) else own
            return _PublishedSubset(classes, f"{variant}: only the logits of its {len(classes)} classes count")
    return None


def _test_rows(name: str, layout: Layout) -> np.ndarray | None:
    """Returns the rows of a published set whose test images are drawn, and None for data that is scored whole."""
    return open_task(name, layout).test.rows if layout.train_per_class else None


def evaluate(request: Evaluation) -> dict[str, Any]:
    """Scores every image once, in fp32, prepared as the weights say."""
    ranks = join()
    ((name, address),) = names_and_addresses([request.data]).items()
    layout = ranks.leader_first(lambda: layout_of(name, address, request.fields))
    layout.require_clear()
    source = layout.test or layout.best_for(TEST, name)
    dataset = ranks.leader_first(lambda: open_source(source, check=ranks.leads))
    announce(dataset, f"Scoring ({layout.kind})")
    require_no_doubt(dataset)
    require_labels(dataset)
    require_real_classes(dataset, are_known=True)

    model = load_model(request.weights, request.ema, request.model)
    model = with_value_range(model, request.value_range).to(ranks.device)
    head = _classes_of(model.card, request.classes, dataset.classes)
    dataset = _as_numbers_unless_named(dataset, head)
    test = Split.of(Reader(dataset), head, request.weights, _test_rows(name, layout))
    present = np.unique(test.labels[test.labels >= 0])
    subset = _published_subset(name, layout, dataset)
    among: np.ndarray | None  # the classes whose logits count, if not all
    if request.own_classes_only:
        among = present
        protocol = f"only the logits of the data's {len(present)} classes count"
    elif subset:
        among = np.flatnonzero(np.isin(synsets_for(head) or head, subset.classes))
        protocol = subset.protocol
    else:
        among = None
        protocol = f"all {len(head):,} classes of the head count"
        if len(present) < len(head):
            say(
                f"  It has {len(present):,} of the head's {len(head):,} classes. --own-classes would ignore the others."
            )

    clean = ranks.on_leader(lambda: clean_rows(test, model.card.origin, request.leaks))
    runner = Runner(model.card.preprocessing, ranks)
    predictions = runner.predict(model, test, among, with_scores=fits_average_precision(test, len(head)))
    figures = score(predictions, test, head, request.real or layout.real, clean)
    return figures | {
        "data": dataset.name,
        "weights": model.card.origin.weights,
        "protocol": protocol,
        "precision": runner.precision,
    }
