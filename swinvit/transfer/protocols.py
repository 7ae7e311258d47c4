"""Running protocols on tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swinvit.console import warn
from swinvit.data.sampling.splits import Split
from swinvit.errors import UserError
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, with_value_range
from swinvit.parallel.inference import Predictions, Runner
from swinvit.parallel.ranks import join
from swinvit.parallel.tf32 import products_in, transfer_precision
from swinvit.processes import ArrayTask, StopSignals
from swinvit.recipe.loading import settings_of
from swinvit.runs.identity import training_settings
from swinvit.transfer import probes
from swinvit.transfer.features import Features
from swinvit.transfer.finetune import Finetuning
from swinvit.transfer.metrics import MAP, TOP1
from swinvit.transfer.options import FROZEN, Options
from swinvit.transfer.results import FEATURES, Entry, ResultsFile, data_of
from swinvit.transfer.scoring import clean_rows, score
from swinvit.transfer.spread import spread
from swinvit.transfer.tasks import Task, announce_task, as_vtab, open_tasks

Outcome = tuple[str, list[Predictions], dict[str, Any]]  # the setting, each seed's predictions, and details


def _frozen(protocol: str, task: Task, features: Features, options: Options) -> Iterator[Outcome]:
    def pair(split: Split) -> tuple[Tensor, Tensor]:
        values = features.of(split)
        return values, torch.from_numpy(split.labels).to(values.device)

    def top(classifier: probes.Classifier) -> Predictions:
        return probes.predict(classifier, test, classes, with_scores=task.metric == MAP)

    test, classes, seeds = features.of(task.test), len(task.classes), range(options.seeds or 3)
    if protocol == "knn":
        yield f"k={probes.NEIGHBOURS}", [top(probes.nearest_neighbours(*pair(task.pool), classes))], {}
    elif protocol == "linear":
        train, val = pair(task.train), pair(task.val)
        heads, rates = zip(*(probes.linear(*train, classes, *val, seed, task.metric == MAP) for seed in seeds))
        yield "", list(map(top, heads)), {"lr": rates}
    else:
        labels = task.pool.labels
        fewest = np.unique(labels[labels >= 0], return_counts=True)[1].min()
        if beyond := [shots for shots in options.shots if shots > fewest]:
            warn(f"A class of {task.name} has only {fewest} training images, so it has no {beyond}-shot result.")
        chosen = {
            shots: [probes.support(labels, shots, seed) for seed in seeds] for shots in options.shots if shots <= fewest
        }
        needed = np.unique(np.concatenate([np.empty(0, int), *(rows for each in chosen.values() for rows in each)]))
        values, targets = pair(task.pool.take(needed))
        for shots, supports in chosen.items():
            picks = [torch.from_numpy(needed.searchsorted(rows)) for rows in supports]
            yield f"{shots}-shot", [top(probes.ridge(values[at], targets[at], classes)) for at in picks], {}


def _entry(task: Task, protocol: str, outcome: Outcome, clean: np.ndarray | None) -> Entry:
    setting, tops, details = outcome
    seeds = [score(top, task.test, task.classes, task.layout.real, clean) for top in tops]
    metric = TOP1 if protocol == "vtab" and task.metric != MAP else task.metric
    return {
        "task": task.name,
        "protocol": protocol,
        "setting": setting,
        "metric": metric,
        **spread(seeds, metric),
        "clean": spread([each["clean"] for each in seeds], metric) if clean is not None and clean.any() else None,
        "seeds": seeds,
        **details,
    }


@dataclass
class Transfer:
    weights: str
    specs: Sequence[str]
    out: Path
    options: Options
    signals: StopSignals | None = None
    request: str | None = None  # of a scheduled evaluation

    def __post_init__(self) -> None:
        self.ranks = join()
        self.file = self.ranks.leader_first(lambda: ResultsFile(self.out, self.request))
        self.tasks = self.ranks.leader_first(lambda: open_tasks(self.specs))
        for task in self.tasks:
            announce_task(task)
        self.model: Encoder = with_value_range(
            load_model(self.weights, self.options.ema, self.options.model), self.options.value_range
        )
        self.file.read(self.model.card)  # refuses another's folder now, and not after the work
        self.clean = self.ranks.on_leader(self._find_clean_rows)
        self.data = self.ranks.on_leader(lambda: {task.name: data_of(task) for task in self.tasks})
        self.ranks.on_leader(self.file.output.reserve)

    def _find_clean_rows(self) -> dict[str, np.ndarray | None]:
        return {task.name: clean_rows(task.test, self.model.card.origin, self.options.leaks) for task in self.tasks}

    def _finetunings(self, protocol: str) -> list[Finetuning]:
        options = self.options
        if options.ema:
            raise UserError("To fine-tune the moving average, first write it out with `swinvit export --ema`.")
        rule = "vtab" if protocol == "vtab" else options.rule
        tasks = map(as_vtab, self.tasks) if protocol == "vtab" else self.tasks
        return [Finetuning.of(t, self.model.card, rule, options, self.out, self.signals) for t in tasks]

    def run_share(self, protocol: str, stage: str, task: ArrayTask) -> None:
        """One array task's share of the runs that choose the rate ("sweep"), or of those that follow ("final")."""
        jobs = self._finetunings(protocol)
        if stage == "sweep":
            for job, lr in task.share([(each, lr) for each in jobs if each.rates[1:] for lr in each.rates]):
                job.validate(lr)
        else:
            for job, seed in task.share([(job, seed) for job in jobs for seed in range(self.options.seeds or 1)]):
                job.final(seed)

    def _frozen_entries(self, protocol: str) -> Iterator[Entry]:
        runner = Runner(self.model.card.preprocessing, self.ranks, precision=transfer_precision(self.ranks.device))
        features = Features(self.model.to(self.ranks.device), runner, self.options.features or self.out / FEATURES)
        details = {"preprocessing": runner.inputs.to_json(), "precision": runner.precision}
        for task in self.tasks:
            with products_in(runner.precision):
                outcomes = list(_frozen(protocol, task, features, self.options))
            for outcome in outcomes:
                yield _entry(task, protocol, outcome, self.clean[task.name]) | details

    def _entries(self, protocol: str) -> Iterator[Entry]:
        if protocol in FROZEN:
            yield from self._frozen_entries(protocol)
            return
        self.model.cpu()
        for job in self._finetunings(protocol):
            settings = training_settings(settings_of(job.recipe)) | {"train.batch_size": job.batch_size(job.task.pool)}
            details = job.sweep() | {"runs": str(job.folder), "overrides": self.options.set}
            details["recipe"] = settings | {"optim.lr": details["lr"]}
            rule = ("" if protocol == "vtab" else self.options.rule) + (" (modified)" if self.options.set else "")
            finals = [job.final(seed) for seed in range(self.options.seeds or 1)]
            details["precision"] = " and ".join(sorted({final.precision for final in finals}))
            outcome = rule.strip(), [final.predictions for final in finals], details
            yield _entry(job.task, protocol, outcome, self.clean[job.task.name])

    def run(self, protocols: Sequence[str]) -> dict[str, Any]:
        """What results.json will hold: these results, and any others of the same weights that still apply."""
        self.ranks.on_leader(self.file.output.clear_litter)
        entries = [entry for protocol in protocols for entry in self._entries(protocol)]
        entries = [entry | self.data[entry["task"]] for entry in entries]
        return self.ranks.on_leader(lambda: self.file.merged(self.model.card, entries, self.tasks))

    def write(self, results: dict[str, Any]) -> None:
        self.ranks.on_leader(lambda: self.file.write(results))
