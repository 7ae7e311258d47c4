"""The protocols on frozen features: k-NN, the linear probe and few-shot regression."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinvit.console import warn
from swinvit.data.sampling.splits import Split
from swinvit.objectives.neighbours import NEIGHBOURS, Neighbours
from swinvit.parallel.inference import Predictions
from swinvit.transfer import probes
from swinvit.transfer.features import Features
from swinvit.transfer.folds import can_choose, folds_of
from swinvit.transfer.metrics import MAP
from swinvit.transfer.options import Options
from swinvit.transfer.results import Trial
from swinvit.transfer.tasks import Task


class _Labelled(NamedTuple):
    features: Tensor  # [images, features]
    labels: Tensor  # [images, most labels]


def _labelled(split: Split, features: Features) -> _Labelled:
    values = features.of(split)
    return _Labelled(values, torch.from_numpy(split.labels).to(values.device))


def _predict(classifier: probes.Classifier, task: Task, test: Tensor) -> Predictions:
    return probes.predict(classifier, test, len(task.classes), with_scores=task.metric == MAP)


def _knn(task: Task, features: Features, test: Tensor) -> Trial:
    # The pool's features are not kept under a name, so that only their normalised copy stays in memory.
    classifier = Neighbours(*_labelled(task.pool, features), len(task.classes))
    return Trial(f"k={NEIGHBOURS}", [_predict(classifier, task, test)], details={})


def _linear(task: Task, features: Features, test: Tensor, seeds: range) -> Trial:
    def fit(split: Split, seed: int) -> probes.LinearHeads:
        return probes.LinearHeads.fit(*_labelled(split, features), len(task.classes), seed, task.metric == MAP)

    folds = folds_of(task) if can_choose(task) else []
    if folds and folds[0].val is task.val:
        all_heads = [fit(task.train, seed) for seed in seeds]
        fitted = [heads.best_by([heads.merits(*_labelled(task.val, features))]) for heads in all_heads]
    else:  # too small a task to spare the held-out images
        merits = [fit(fold.train, seeds[0]).merits(*_labelled(fold.val, features)) for fold in folds]
        fitted = [fit(task.pool, seed).best_by(merits) for seed in seeds]
    predictions = [_predict(probe.classifier, task, test) for probe in fitted]
    chosen_on = sum(len(fold.val) for fold in folds)
    return Trial("", predictions, details={"lr": tuple(probe.choice for probe in fitted), "chosen_on": chosen_on})


def _fewshot(
    task: Task, features: Features, test: Tensor, seeds: range, all_shots: list[int], l2s: Sequence[float]
) -> Iterator[Trial]:
    labels = task.pool.labels
    _, class_sizes = np.unique(labels[labels >= 0], return_counts=True)
    fewest = class_sizes.min()
    if beyond := [shots for shots in all_shots if shots > fewest]:
        warn(f"A class of {task.name} has only {fewest} training images, so it has no {beyond}-shot result.")

    supports = {}  # for each number of shots, each seed's rows of the pool
    needed = np.empty(0, int)  # the rows of any support, sorted. Only they go through the model
    for shots in all_shots:
        if shots <= fewest:
            supports[shots] = [probes.support(labels, shots, seed) for seed in seeds]
            needed = np.union1d(needed, np.concatenate(supports[shots]))
    train = _labelled(task.pool.take(needed), features)

    for shots, of_each_seed in supports.items():
        fitted = []
        for rows in of_each_seed:
            chosen = torch.from_numpy(needed.searchsorted(rows))
            fitted.append(probes.ridge(train.features[chosen], train.labels[chosen], len(task.classes), l2s))
        predictions = [_predict(probe.classifier, task, test) for probe in fitted]
        yield Trial(f"{shots}-shot", predictions, details={"l2": tuple(probe.choice for probe in fitted)})


def frozen_trials(protocol: str, task: Task, features: Features, options: Options) -> list[Trial]:
    test = features.of(task.test)
    seeds = range(options.frozen_seeds)
    if protocol == "knn":
        return [_knn(task, features, test)]
    if protocol == "linear":
        return [_linear(task, features, test, seeds)]
    l2s = probes.RIDGE_L2S if protocol == "fewshot" else [probes.BIG_VISION_L2]
    return list(_fewshot(task, features, test, seeds, options.shots, l2s))
