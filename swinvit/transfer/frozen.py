"""The protocols on frozen features: k-NN, the linear probe and few-shot regression."""

from collections.abc import Iterator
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
    train = _labelled(task.train, features)
    val = _labelled(task.val, features)
    classes = len(task.classes)
    sigmoid = task.metric == MAP
    fitted = [
        probes.linear(train.features, train.labels, classes, val.features, val.labels, seed, sigmoid) for seed in seeds
    ]
    predictions = [_predict(probe.classifier, task, test) for probe in fitted]
    return Trial("", predictions, details={"lr": tuple(probe.lr for probe in fitted)})


def _fewshot(task: Task, features: Features, test: Tensor, seeds: range, all_shots: list[int]) -> Iterator[Trial]:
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
        predictions = []
        for rows in of_each_seed:
            chosen = torch.from_numpy(needed.searchsorted(rows))
            classifier = probes.ridge(train.features[chosen], train.labels[chosen], len(task.classes))
            predictions.append(_predict(classifier, task, test))
        yield Trial(f"{shots}-shot", predictions, details={})


def frozen_trials(protocol: str, task: Task, features: Features, options: Options) -> list[Trial]:
    test = features.of(task.test)
    seeds = range(options.frozen_seeds)
    if protocol == "knn":
        return [_knn(task, features, test)]
    if protocol == "linear":
        return [_linear(task, features, test, seeds)]
    return list(_fewshot(task, features, test, seeds, options.shots))
