"""Running protocols on tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from swinvit.errors import UserError
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, with_value_range
from swinvit.parallel.inference import Runner
from swinvit.parallel.ranks import join
from swinvit.parallel.tf32 import products_in, transfer_precision
from swinvit.processes import ArrayTask, StopSignals
from swinvit.recipe.loading import settings_of
from swinvit.runs.due import RULES_VERSION
from swinvit.runs.identity import training_settings
from swinvit.transfer.features import Features
from swinvit.transfer.finetune import Finetuning
from swinvit.transfer.frozen import frozen_trials
from swinvit.transfer.metrics import MAP, TOP1
from swinvit.transfer.options import FEWSHOT, FROZEN, Options
from swinvit.transfer.results import FEATURES, Entry, ResultsFile, Trial, data_of
from swinvit.transfer.scoring import clean_rows, score
from swinvit.transfer.spread import spread
from swinvit.transfer.tasks import Task, announce_task, as_vtab, open_tasks


def _entry(task: Task, protocol: str, trial: Trial, clean: np.ndarray | None) -> Entry:
    seeds = [score(predictions, task.test, task.classes, task.layout.real, clean) for predictions in trial.predictions]
    metric = TOP1 if protocol == "vtab" and task.metric != MAP else task.metric
    clean_spread = None
    if clean is not None and clean.any():
        clean_spread = spread([figures["clean"] for figures in seeds], metric)
    return {
        "task": task.name,
        "protocol": protocol,
        "setting": trial.setting,
        "rules": RULES_VERSION,
        "metric": metric,
        **spread(seeds, metric),
        "clean": clean_spread,
        "seeds": seeds,
        **trial.details,
    }


@dataclass
class Transfer:
    """The evaluation of one set of weights on some tasks. Making one opens them all, and reserves the folder `out`."""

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
        model = load_model(self.weights, self.options.ema, self.options.model)
        self.model: Encoder = with_value_range(model, self.options.value_range)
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
        return [Finetuning.of(task, self.model.card, rule, options, self.out, self.signals) for task in tasks]

    def run_share(self, protocol: str, stage: str, array_task: ArrayTask) -> None:
        """Does an array task's share of the runs that choose the rate ("sweep"), or of those that follow ("final")."""
        finetunings = self._finetunings(protocol)
        if stage == "sweep":
            sweep_runs = [(finetuning, lr) for finetuning in finetunings for lr in finetuning.rates_to_compare]
            for finetuning, lr in array_task.share(sweep_runs):
                finetuning.validate(lr)
        else:
            final_runs = list(product(finetunings, range(self.options.finetuning_seeds)))
            for finetuning, seed in array_task.share(final_runs):
                finetuning.final(seed)

    def _frozen_entries(self, protocol: str) -> Iterator[Entry]:
        inputs = self.model.card.preprocessing
        if size := self.options.size:
            if fault := self.model.size_fault(size):
                raise UserError(f"{fault}. Choose another --size.")
            inputs = replace(inputs, size=size)
        if protocol in FEWSHOT:
            inputs = replace(inputs, squash=True)  # as big_vision does
        runner = Runner(inputs, self.ranks, precision=transfer_precision(self.ranks.device))
        features = Features(self.model.to(self.ranks.device), runner, self.options.features or self.out / FEATURES)
        details = {"preprocessing": runner.inputs.to_json(), "precision": runner.precision, "given_size": size}
        for task in self.tasks:
            with products_in(runner.precision):
                trials = frozen_trials(protocol, task, features, self.options)
            for trial in trials:
                yield _entry(task, protocol, trial, self.clean[task.name]) | details

    def _finetuning_trial(self, protocol: str, finetuning: Finetuning) -> Trial:
        choice = finetuning.sweep()
        finals = [finetuning.final(seed) for seed in range(self.options.finetuning_seeds)]
        settings = training_settings(settings_of(finetuning.recipe))
        settings["train.batch_size"] = finetuning.batch_size(finetuning.task.pool)
        settings["optim.lr"] = choice.lr
        details = {
            "lr": choice.lr,
            "held_out_top1": choice.held_out_scores,
            "trained_on": len(finetuning.task.pool),
            "runs": str(finetuning.folder),
            "overrides": self.options.set,
            "given_rates": self.options.lr,
            "recipe": settings,
            "precision": " and ".join(sorted({final.precision for final in finals})),
        }
        words: list[str] = [] if protocol == "vtab" else [finetuning.rule_name]
        if self.options.set:
            words.append("(modified)")
        return Trial(" ".join(words), [final.predictions for final in finals], details)

    def _finetuning_entries(self, protocol: str) -> Iterator[Entry]:
        self.model.cpu()  # each run loads its own copy
        for finetuning in self._finetunings(protocol):
            task = finetuning.task
            yield _entry(task, protocol, self._finetuning_trial(protocol, finetuning), self.clean[task.name])

    def run(self, protocols: Sequence[str]) -> dict[str, Any]:
        """Returns what results.json will hold: these results, and any others of the same weights that still apply."""
        self.ranks.on_leader(self.file.output.clear_litter)
        entries: list[Entry] = []
        for protocol in protocols:
            if protocol in FROZEN:
                entries += self._frozen_entries(protocol)
            else:
                entries += self._finetuning_entries(protocol)
        entries = [entry | self.data[entry["task"]] for entry in entries]
        return self.ranks.on_leader(lambda: self.file.merged(self.model.card, entries, self.tasks))

    def write(self, results: dict[str, Any]) -> None:
        self.ranks.on_leader(lambda: self.file.write(results))
