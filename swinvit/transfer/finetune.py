"""Fine-tuning with the pretraining loop: one run for each learning rate on held-out data, then the final runs."""

import statistics
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinvit.console import say, warn
from swinvit.data.corpus import Subset
from swinvit.data.sampling.splits import Split
from swinvit.data.shards.contents import contents_of
from swinvit.errors import Diverged, Stopped
from swinvit.files import digest, read_json, write_json
from swinvit.models.card import Card
from swinvit.models.formats.weights import load_model
from swinvit.parallel.inference import Predictions, Runner
from swinvit.parallel.ranks import join
from swinvit.parallel.tf32 import transfer_precision
from swinvit.partials import remove
from swinvit.processes import StopSignals
from swinvit.recipe.documents import read_mapping
from swinvit.recipe.loading import chosen_settings, flatten, settings_of, with_overrides, with_settings
from swinvit.recipe.schema import Recipe, Train
from swinvit.runs.checkpoints import list_checkpoints
from swinvit.runs.folder import RECIPE
from swinvit.runs.identity import training_settings
from swinvit.train.launch import run_recipe
from swinvit.transfer.folds import Fold, can_choose, folds_of
from swinvit.transfer.metrics import MAP, TOP1, figures_of
from swinvit.transfer.names import canonical
from swinvit.transfer.options import Options
from swinvit.transfer.results import FINETUNE, FINETUNE_KEY_DIGITS
from swinvit.transfer.rules import Rule, rule_for, rule_that_applies
from swinvit.transfer.tasks import Task, as_google_splits_it, split_version

PREDICTIONS_VERSION = 1


def _adopt_earlier(folder: Path, stem: str, task: Task, card: Card, recipe: Recipe) -> None:
    """The first release named these folders by other facts. One that they match gets today's name, and continues."""
    dataset = task.pool.reader.dataset
    settings = training_settings(settings_of(recipe))
    newest = int(dataset.file_stamps["mtime_ns"].max(initial=0))
    stamp = digest(dataset.fingerprint, newest, [shard.mtime_ns for shard in dataset.shards])
    for stored in folder.parent.glob(f"{stem}-*/*/{RECIPE}"):
        known_then = dict(flatten(read_mapping(stored)))
        settings_then = {key: value for key, value in settings.items() if key in known_then}
        settings_then["model.name"] = known_then["model.name"]  # it had a default then
        key_then = digest(settings_then, card.origin.checksum, stamp, task.train.rows.tobytes())
        earlier = stored.parents[1]
        if earlier.name == f"{stem}-{key_then[:FINETUNE_KEY_DIGITS]}":
            with suppress(FileNotFoundError):  # another task of the array was quicker
                earlier.rename(folder)
            return


def _folder_for(parent: Path, stem: str, task: Task, card: Card, recipe: Recipe) -> Path:
    """The name covers all that the trained weights depend on, and no path, so that data and weights can move."""
    settings = training_settings(chosen_settings(recipe))
    del settings["model.init"]
    dataset = task.pool.reader.dataset
    data = (dataset.fingerprint, contents_of(dataset), task.classes)
    key = digest(settings, card.digest(), data, task.train.rows.tobytes(), task.pool.rows.tobytes())
    folder = parent / f"{stem}-{key[:FINETUNE_KEY_DIGITS]}"
    if not folder.exists():
        _adopt_earlier(folder, stem, task, card, recipe)
    return folder


def _recipe_for(task: Task, card: Card, rule: Rule, options: Options) -> Recipe:
    """Returns the recipe of a task's runs. Its learning rate is 0 unless the user has set one."""
    source = task.layout.pool
    assert source
    settings = rule.settings | {
        "model.init": card.origin.weights,
        "data.train": source.address,
        "data.image_field": source.fields.image,
        "data.label_field": source.fields.label,
        "optim.lr": 0,
        "run.keep": 1,
    }
    if options.model:
        settings["model.name"] = options.model
    recipe = with_settings(Recipe(train=Train(steps=1)), settings)
    recipe = with_overrides(recipe, options.set)
    for_size = card.config.settings_for_size(recipe.data.image_size)
    unset = {f"model.{name}": value for name, value in for_size.items() if getattr(recipe.model, name) is None}
    return with_settings(recipe, unset)


class Tested(NamedTuple):
    predictions: Predictions
    precision: str


class RateChoice(NamedTuple):
    lr: float
    held_out_scores: dict[float, float]  # by rate. It is empty if there was only one


@dataclass(frozen=True)
class Finetuning:
    """All the runs of one task under one rule."""

    task: Task
    card: Card
    rule_name: str
    tests_average: bool
    recipe: Recipe
    rates: list[float]
    folder: Path
    signals: StopSignals | None
    code: str | None  # of a model of the user's own

    @classmethod
    def of(
        cls, task: Task, card: Card, rule_name: str, options: Options, out: Path, signals: StopSignals | None
    ) -> "Finetuning":
        wanted, rule_name = rule_name, rule_that_applies(rule_name, task)
        if rule_name != wanted:
            say(f"The rule {wanted} is for ImageNet-1K alone, so {task.name} gets the rule {rule_name}.")
        if rule_name in ("vit", "bit"):
            task = as_google_splits_it(task)
        rule = rule_for(rule_name, task, card)
        recipe = _recipe_for(task, card, rule, options)
        if options.lr:
            rates = options.lr
        elif recipe.optim.lr:
            rates = [recipe.optim.lr]
        else:
            rates = rule.rates
        if len(rates) > 1 and not can_choose(task):
            too_few = f"{task.name} has only {len(task.pool)} training images, which are too few to choose a rate on."
            if options.lr:
                warn(f"{too_few} The choice among your --lr will be mostly chance.")
            else:
                rates = [sorted(rates)[len(rates) // 2]]
                say(f"{too_few} It gets the rule's middle one, {rates[0]:g}.")
        stem = f"{canonical(task.name)}-{rule_name}"
        folder = join().on_leader(lambda: _folder_for(out / FINETUNE, stem, task, card, recipe))
        return cls(task, card, rule_name, rule.tests_average, recipe, rates, folder, signals, options.model)

    @property
    def rates_to_compare(self) -> list[float]:
        return self.rates if len(self.rates) > 1 else []

    def batch_size(self, train: Split) -> int:
        """A batch holds no image twice."""
        return min(self.recipe.train.batch_size, len(train))

    def _stored(self, path: Path, run: Path, test: Split, test_version: str) -> Tested | None:
        """Returns earlier predictions, if they are for those images."""
        if not path.exists():
            return None
        stored = read_json(path, PREDICTIONS_VERSION)
        # The folder's name already vouches for held-out training images.
        is_held_out = test is self.task.val and test.reader.dataset is self.task.pool.reader.dataset
        if is_held_out or stored.get("tested") == test_version:
            scores = np.array(stored["scores"]) if "scores" in stored else None
            predictions = Predictions(np.array(stored["top"]), scores)
            return Tested(predictions, stored.get("precision", "fp32"))
        if not list_checkpoints(run):
            remove(run)  # a sweep keeps no weights, so the run has to be done again
        return None

    def _train(self, run: Path, train: Split, lr: float, seed: int) -> None:
        settings = {
            "optim.lr": lr,
            "train.seed": seed,
            "train.batch_size": self.batch_size(train),
            "data.val": "none",
            "run.dir": str(run),
        }
        subset = Subset(train.rows, self.task.classes)
        outcome = run_recipe(with_settings(self.recipe, settings), self.signals, subset=subset)
        if not outcome.is_complete:
            raise Stopped

    def _train_and_test(self, run: Path, train: Split, test: Split, lr: float, seed: int) -> Tested:
        ranks = join()
        path = run.with_name(f"{run.name}.json")
        test_version = ranks.on_leader(lambda: split_version(test))
        if found := ranks.on_leader(lambda: self._stored(path, run, test, test_version)):
            return found
        self._train(run, train, lr, seed)

        model = load_model(run, self.tests_average, self.code).to(ranks.device)
        inputs = replace(model.card.preprocessing, interpolation=self.card.preprocessing.interpolation)
        precision = transfer_precision(ranks.device)
        runner = Runner(inputs, ranks, precision=precision)
        predictions = runner.predict(model, test, with_scores=self.task.metric == MAP)
        record = {
            "version": PREDICTIONS_VERSION,
            "top": predictions.top.tolist(),
            "precision": precision,
            "tested": test_version,
        }
        if predictions.scores is not None:
            record["scores"] = predictions.scores.tolist()
        ranks.on_leader(lambda: write_json(path, record))
        return Tested(predictions, precision)

    def _score_on(self, fold: Fold, lr: float) -> float:
        run = self.folder / f"lr-{lr:g}{fold.name}"
        try:
            predictions = self._train_and_test(run, fold.train, fold.val, lr, seed=0).predictions
        except Diverged:
            return 0.0
        join().on_leader(lambda: remove(run / "checkpoints"))
        figures = figures_of(predictions, fold.val.labels)
        metric = MAP if self.task.metric == MAP else TOP1
        return float(figures[metric])

    def validate(self, lr: float) -> float:
        """Returns top-1, or mean average precision, on held-out training data. A rate that diverges scores 0."""
        return statistics.fmean(self._score_on(fold, lr) for fold in folds_of(self.task))

    def sweep(self) -> RateChoice:
        scores = {lr: self.validate(lr) for lr in self.rates_to_compare}
        best = max(scores, key=lambda lr: scores[lr], default=self.rates[0])
        return RateChoice(best, scores)

    def final(self, seed: int) -> Tested:
        lr = self.sweep().lr
        run = self.folder / f"final-lr-{lr:g}-seed-{seed}"
        return self._train_and_test(run, self.task.pool, self.task.test, lr, seed)
