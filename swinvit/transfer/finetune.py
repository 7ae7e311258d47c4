"""Fine-tuning with the pretraining loop: one run for each learning rate on held-out data, then the final runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinvit.data.corpus import Split
from swinvit.data.selection import exclusion_text
from swinvit.errors import Diverged, Stopped
from swinvit.files import digest, read_json, remove, write_json, write_text
from swinvit.models.card import Card
from swinvit.models.weights import load_model
from swinvit.processes import StopSignals
from swinvit.recipe.loading import settings_of, with_overrides, with_settings
from swinvit.recipe.schema import Recipe, Train
from swinvit.train.inference import Runner, accuracy
from swinvit.train.launch import run_recipe
from swinvit.train.ranks import join
from swinvit.train.run_folder import training_settings
from swinvit.train.tf32 import transfer_precision
from swinvit.transfer.names import canonical
from swinvit.transfer.rules import rule_for, window_at
from swinvit.transfer.tasks import Task


class Predictions(NamedTuple):
    top: np.ndarray  # each image's likeliest classes
    precision: str


@dataclass(frozen=True)
class Finetuning:
    task: Task
    card: Card
    recipe: Recipe
    rates: list[float]
    folder: Path
    signals: StopSignals | None

    @classmethod
    def of(
        cls,
        task: Task,
        card: Card,
        rule: str,
        rates: list[float],
        overrides: list[str],
        out: Path,
        signals: StopSignals | None,
    ) -> "Finetuning":
        settings, grid = rule_for(rule, task, card)
        settings |= {
            "model.init": card.origin["weights"],
            "data.train": task.layout.train,
            "optim.lr": 0,
            "run.keep": 1,
        }
        recipe = with_overrides(with_settings(Recipe(train=Train(steps=1)), settings), overrides)
        if recipe.model.window is None:
            recipe = with_settings(recipe, {"model.window": window_at(card, recipe.data.image_size)})
        name = digest(
            training_settings(settings_of(recipe)),
            card.origin["checksum"],
            task.pool.reader.dataset.stamp,
            task.train.rows.tobytes(),
        )
        rates = rates or ([recipe.optim.lr] if recipe.optim.lr else grid)
        return cls(task, card, recipe, rates, out / "finetune" / f"{canonical(task.name)}-{rule}-{name[:8]}", signals)

    def batch_size(self, train: Split) -> int:
        """A batch holds no image twice."""
        return min(self.recipe.train.batch_size, len(train))

    def _predict(self, run: Path, train: Split, test: Split, lr: float, seed: int) -> Predictions:
        ranks, dataset, stored = join(), train.reader.dataset, run.with_name(f"{run.name}.json")
        if ranks.on_leader(stored.exists):
            found = ranks.on_leader(lambda: read_json(stored, 1))
            return Predictions(np.array(found["top"]), found.get("precision", "fp32"))
        classes, left_out = self.folder / "classes.txt", run.with_name(f"{run.name}.left-out.txt")

        def write_lists() -> None:
            write_text(classes, "".join(f"{name}\n" for name in self.task.classes))
            others = np.setdiff1d(np.arange(len(dataset)), train.rows).tolist()
            write_text(left_out, "# held out, or for testing\n" + exclusion_text(dataset, others))

        ranks.on_leader(write_lists)
        settings: dict[str, Any] = {
            "data.exclude": str(left_out),
            "data.classes": None if dataset.classes else str(classes),
            "data.val": "none",
        }
        settings |= {
            "optim.lr": lr,
            "train.seed": seed,
            "train.batch_size": self.batch_size(train),
            "run.dir": str(run),
        }
        if not run_recipe(with_settings(self.recipe, settings), self.signals):
            raise Stopped
        model = load_model(run).to(ranks.device)
        inputs = replace(model.card.preprocessing, interpolation=self.card.preprocessing.interpolation)
        precision = transfer_precision(ranks.device)
        top = Runner(inputs, ranks, precision=precision).top_classes(model, test)
        ranks.on_leader(lambda: write_json(stored, {"version": 1, "top": top.tolist(), "precision": precision}))
        return Predictions(top, precision)

    def validate(self, lr: float) -> float:
        """Top-1 on held-out training data. A rate that diverges scores 0."""
        run = self.folder / f"lr-{lr:g}"
        try:
            top = self._predict(run, self.task.train, self.task.val, lr, seed=0).top
        except Diverged:
            return 0.0
        join().on_leader(lambda: remove(run / "checkpoints"))
        return accuracy(top, self.task.val.labels)["top1"]

    def sweep(self) -> dict[str, Any]:
        """The rate to use, and each candidate's held-out top-1."""
        scores = {lr: self.validate(lr) for lr in self.rates} if len(self.rates) > 1 else {}
        return {"lr": max(scores, key=scores.__getitem__, default=self.rates[0]), "held_out_top1": scores}

    def final(self, seed: int) -> Predictions:
        lr = self.sweep()["lr"]
        return self._predict(self.folder / f"final-lr-{lr:g}-seed-{seed}", self.task.pool, self.task.test, lr, seed)
