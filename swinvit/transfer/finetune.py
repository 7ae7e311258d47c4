"""Fine-tuning with the pretraining loop: one run for each learning rate on held-out data, then the final runs."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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
from swinvit.transfer.metrics import MAP, TOP1, figures_of
from swinvit.transfer.names import canonical
from swinvit.transfer.options import Options
from swinvit.transfer.results import FINETUNE
from swinvit.transfer.rules import rule_for
from swinvit.transfer.tasks import Task, split_version


def _adopt_earlier(folder: Path, stem: str, task: Task, card: Card, recipe: Recipe) -> None:
    """The first release named these folders by other facts. One that they match gets today's name, and continues."""
    dataset, settings = task.pool.reader.dataset, training_settings(settings_of(recipe))
    newest = int(dataset.file_stamps["mtime_ns"].max(initial=0))
    stamp = digest(dataset.fingerprint, newest, [shard.mtime_ns for shard in dataset.shards])
    for stored in folder.parent.glob(f"{stem}-*/*/{RECIPE}"):
        known_then = dict(flatten(read_mapping(stored)))
        then = {key: value for key, value in settings.items() if key in known_then}
        name = f"{stem}-{digest(then, card.origin.checksum, stamp, task.train.rows.tobytes())[:8]}"
        if stored.parents[1].name == name:
            with suppress(FileNotFoundError):  # another task of the array was quicker
                stored.parents[1].rename(folder)
            return


def _folder_for(parent: Path, stem: str, task: Task, card: Card, recipe: Recipe) -> Path:
    """Named by all that the trained weights depend on, and by no path, so that data and weights can move."""
    settings, dataset = training_settings(chosen_settings(recipe)), task.pool.reader.dataset
    del settings["model.init"]
    data = dataset.fingerprint, contents_of(dataset), task.classes
    key = digest(settings, card.digest(), data, task.train.rows.tobytes(), task.pool.rows.tobytes())
    folder = parent / f"{stem}-{key[:8]}"
    if not folder.exists():
        _adopt_earlier(folder, stem, task, card, recipe)
    return folder


class Tested(NamedTuple):
    predictions: Predictions
    precision: str


@dataclass(frozen=True)
class Finetuning:
    task: Task
    card: Card
    recipe: Recipe
    rates: list[float]
    folder: Path
    signals: StopSignals | None
    code: str | None  # of a model of the user's own

    @classmethod
    def of(
        cls,
        task: Task,
        card: Card,
        rule: str,
        options: Options,
        out: Path,
        signals: StopSignals | None,
    ) -> "Finetuning":
        settings, grid = rule_for(rule, task, card)
        source = task.layout.pool
        assert source
        settings |= {
            "model.init": card.origin.weights,
            "data.train": source.address,
            "data.image_field": source.fields.image,
            "data.label_field": source.fields.label,
            "optim.lr": 0,
            "run.keep": 1,
        }
        if options.model:
            settings["model.name"] = options.model
        recipe = with_overrides(with_settings(Recipe(train=Train(steps=1)), settings), options.set)
        for_size = card.config.settings_for_size(recipe.data.image_size)
        unset = {f"model.{name}": value for name, value in for_size.items() if getattr(recipe.model, name) is None}
        recipe = with_settings(recipe, unset)
        rates = options.lr or ([recipe.optim.lr] if recipe.optim.lr else grid)
        stem = f"{canonical(task.name)}-{rule}"
        folder = join().on_leader(lambda: _folder_for(out / FINETUNE, stem, task, card, recipe))
        return cls(task, card, recipe, rates, folder, signals, options.model)

    def batch_size(self, train: Split) -> int:
        """A batch holds no image twice."""
        return min(self.recipe.train.batch_size, len(train))

    def _stored(self, path: Path, run: Path, test: Split, tested: str) -> Tested | None:
        """Earlier predictions, if they are for those images. The folder's name vouches for held-out training images."""
        if not path.exists():
            return None
        stored = read_json(path, 1)
        is_held_out = test is self.task.val and test.reader.dataset is self.task.pool.reader.dataset
        if is_held_out or stored.get("tested") == tested:
            scores = np.array(stored["scores"]) if "scores" in stored else None
            return Tested(Predictions(np.array(stored["top"]), scores), stored.get("precision", "fp32"))
        if not list_checkpoints(run):
            remove(run)  # a sweep keeps no weights, so the run has to be done again
        return None

    def _predict(self, run: Path, train: Split, test: Split, lr: float, seed: int) -> Tested:
        ranks, stored = join(), run.with_name(f"{run.name}.json")
        tested = ranks.on_leader(lambda: split_version(test))
        if found := ranks.on_leader(lambda: self._stored(stored, run, test, tested)):
            return found
        settings = {
            "optim.lr": lr,
            "train.seed": seed,
            "train.batch_size": self.batch_size(train),
            "data.val": "none",
            "run.dir": str(run),
        }
        subset = Subset(train.rows, self.task.classes)
        if not run_recipe(with_settings(self.recipe, settings), self.signals, subset=subset).is_complete:
            raise Stopped
        model = load_model(run, model=self.code).to(ranks.device)
        inputs = replace(model.card.preprocessing, interpolation=self.card.preprocessing.interpolation)
        precision = transfer_precision(ranks.device)
        runner = Runner(inputs, ranks, precision=precision)
        predictions = runner.predict(model, test, with_scores=self.task.metric == MAP)
        record = {"version": 1, "top": predictions.top.tolist(), "precision": precision, "tested": tested}
        if predictions.scores is not None:
            record["scores"] = predictions.scores.tolist()
        ranks.on_leader(lambda: write_json(stored, record))
        return Tested(predictions, precision)

    def validate(self, lr: float) -> float:
        """Top-1, or mean average precision, on held-out training data. A rate that diverges scores 0."""
        run = self.folder / f"lr-{lr:g}"
        try:
            predictions = self._predict(run, self.task.train, self.task.val, lr, seed=0).predictions
        except Diverged:
            return 0.0
        join().on_leader(lambda: remove(run / "checkpoints"))
        return float(figures_of(predictions, self.task.val.labels)[MAP if self.task.metric == MAP else TOP1])

    def sweep(self) -> dict[str, Any]:
        """The rate to use, and each candidate's held-out top-1."""
        scores = {lr: self.validate(lr) for lr in self.rates} if len(self.rates) > 1 else {}
        return {"lr": max(scores, key=scores.__getitem__, default=self.rates[0]), "held_out_top1": scores}

    def final(self, seed: int) -> Tested:
        lr = self.sweep()["lr"]
        return self._predict(self.folder / f"final-lr-{lr:g}-seed-{seed}", self.task.pool, self.task.test, lr, seed)
