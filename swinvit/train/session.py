"""One launch of a run: everything that the loop works with, and what it does between steps."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swinvit import checkpoints
from swinvit.data.batches import BadSamples
from swinvit.data.corpus import Corpus
from swinvit.data.loader import default_workers
from swinvit.errors import Diverged
from swinvit.models.card import Card
from swinvit.models.encoder import Encoder
from swinvit.processes import StopSignals, leave_by
from swinvit.recipe.loading import settings_of
from swinvit.recipe.preprocessing import Preprocessing
from swinvit.train.due import Due
from swinvit.train.inference import Runner
from swinvit.train.layout import Layout, shares
from swinvit.train.meter import Compute, Meter
from swinvit.train.metrics import Log
from swinvit.train.objectives import Objective
from swinvit.train.ranks import Ranks
from swinvit.train.run_folder import RunFolder, changed_facts, without_credentials
from swinvit.train.saving import Saver, restore_state, restore_weights
from swinvit.train.setting_up import set_up
from swinvit.train.votes import Votes
from swinvit.train.watchdog import COMPUTING, Watchdog

PROFILED_STEPS = 3
AFTER_DIVERGING = (
    "The last good checkpoint is kept: branch from it with run.branch_from and a lower optim.lr or another train.seed."
)


@dataclass(frozen=True)
class Hooks:
    """What the layers above add to a run. All are called on rank 0."""

    transfer_is_due: Callable[[Path], None] | None = None  # given the run folder, once a due checkpoint is whole
    draw_figures: Callable[[Encoder, Corpus, Any, int], None] | None = None  # given TensorBoard's writer and the step
    has_begun: Callable[[Path], None] | None = None  # given the run folder, at each start


@dataclass(frozen=True)
class Place:
    """Where a launch runs, and how it is told to stop."""

    ranks: Ranks
    folder: RunFolder
    watchdog: Watchdog
    signals: StopSignals
    check_lock: Callable[[], None]


class Start(NamedTuple):
    """What the run folder says about where and how to begin."""

    checkpoint: Path | None
    step: int
    identity: dict[str, Any]
    too_large: int | None  # a micro-batch size that has run out of memory


def origin_of(corpus: Corpus, model: Encoder, run: Path, earlier: dict[str, Any] | None) -> dict[str, Any]:
    """What the weights have been trained on. `earlier` is the manifest of the checkpoint that they continue."""
    recipe = corpus.recipe
    past = earlier["card"]["origin"] if earlier else model.card.origin if recipe.model.init else None
    clean_against, identity = list(map(asdict, corpus.clean_against)), corpus.identity()
    same_data = earlier and not changed_facts({name: earlier["identity"].get(name) for name in identity}, identity)
    other_data = past is not None and (not same_data or past["other_data"])
    if past is not None and other_data:
        # Weights that have seen other data are clean only against what that data was clean against too.
        before = [test.get("contents") for test in past.get("clean_against", [])]
        clean_against = [test for test in clean_against if test["contents"] in before]
    return {
        "run": str(run.absolute()),
        "seed": recipe.train.seed,
        "data": corpus.mixture.name,
        "data_fingerprint": corpus.mixture.fingerprint,
        "data_contents": corpus.contents,
        "samples": corpus.order.size,
        "exclusion_list": recipe.data.exclude if corpus.exclusion_digest else None,
        "exclusion_digest": corpus.exclusion_digest,
        "excluded": len(corpus.excluded),
        "clean_against": clean_against,
        "other_data": other_data,
        "flop": past.get("flop", 0) if past else 0,
    }


class Session:
    def __init__(
        self, corpus: Corpus, objective: Objective, layout: Layout, place: Place, start: Start, hooks: Hooks
    ) -> None:
        self.corpus, self.recipe, self.place, self.hooks = corpus, corpus.recipe, place, hooks
        self.ranks, self.folder = ranks, folder = place.ranks, place.folder
        recipe, parts = self.recipe, shares(self.recipe, ranks.world)
        self.share = parts[ranks.rank]
        workers = recipe.data.workers
        self.workers = default_workers(ranks.device, ranks.sharing_cores) if workers is None else workers

        checkpoint = start.checkpoint
        earlier = checkpoints.read_manifest(checkpoint) if checkpoint else None
        self.start, self.identity = start.step, start.identity
        self.card = Card(
            objective.model.config,
            Preprocessing.of(recipe.data),
            corpus.classes or None,
            origin_of(corpus, objective.model, folder.path, earlier),
        )
        if checkpoint:
            restore_weights(objective, checkpoint)
        self.compute = Compute(corpus, objective)
        self.engine, self.apply_augmentation, self.micro_batch_size, self.choices = set_up(
            objective, recipe, layout, ranks, start.too_large
        )
        if checkpoint:
            restore_state(self.engine, checkpoint)

        self.saver, self.votes = Saver(self.engine, place.check_lock), Votes(recipe.run, ranks, place.signals)
        self.bad = BadSamples(corpus, folder.bad_samples, writes=ranks.leads)
        self.log = Log(folder, self.start, corpus.schedule.total) if ranks.leads else None
        self.meter = Meter(corpus, self.compute, ranks, self.start)
        self.profiler: torch.profiler.profile | None = None
        self.done = self.start

    def beat(self, doing: str, step: int) -> None:
        first_steps = (self.start, *(end for end, _, _ in self.corpus.schedule.stages()))
        compiles = doing == COMPUTING and self.engine.layout.compiled and step in first_steps
        self.place.watchdog.step = step
        self.place.watchdog.beat("starting" if compiles else doing)

    def begin_step(self, step: int) -> None:
        self.beat(COMPUTING, step)
        self.saver.raise_if_failed()
        if self.ranks.leads and self.recipe.run.profile_at:
            self._profile(step + 1 - self.recipe.run.profile_at)

    def _profile(self, steps_in: int) -> None:
        if steps_in == 0:
            self.profiler = torch.profiler.profile(record_shapes=True)
            self.profiler.start()
        elif steps_in == PROFILED_STEPS and self.profiler:
            self.profiler.stop()
            (self.folder.path / "profile").mkdir(exist_ok=True)
            self.profiler.export_chrome_trace(
                str(self.folder.path / "profile" / f"step-{self.recipe.run.profile_at}.json")
            )
            self.profiler = None

    def _check_health(self) -> dict[str, float]:
        self.bad.add(self.meter.take_bad())
        guard = self.engine.guard.read()
        if guard["most_skipped_in_a_row"] >= self.recipe.train.max_skipped:
            self.saver.wait()
            raise Diverged(
                f"The gradient was not finite for {guard['most_skipped_in_a_row']:.0f} steps in a row. "
                f"{AFTER_DIVERGING}"
            )
        return guard

    def log_training(self, done: int, loss: Tensor, grad_norm: Tensor) -> None:
        values = self.meter.read(done, loss.item()) | {
            "lr": self.corpus.schedule.lr(done - 1),
            "grad_norm": grad_norm.item(),
        }
        guard = self._check_health()
        values |= {"skipped": int(guard["skipped"]), "bad_samples": len(self.bad.rows)}
        if self.log:
            self.place.check_lock()
            self.log.write(
                done, values | ({"loss_scale": guard["loss_scale"]} if self.engine.guard.scales_loss else {})
            )
        is_skipped = guard["skipped_in_a_row"] > 0 and not self.engine.guard.scales_loss
        if done == self.corpus.schedule.total and (is_skipped or not loss.isfinite()):
            self.saver.wait()
            raise Diverged(f"The run's last step had a loss or gradient that was not finite. {AFTER_DIVERGING}")

    def assess(self, done: int) -> None:
        if self.corpus.classes and not self.corpus.validation:
            return
        self._check_health()
        runner = Runner(
            self.card.preprocessing, self.ranks, self.workers, lambda: self.place.watchdog.beat("validating")
        )
        values: dict[str, float | str] = {}
        for kind, prefix in {"model": "val_", "ema": "val_ema_"}.items():
            if kind in self.engine.optimizer.slots:
                with self.engine.layout.autocast():
                    values |= {prefix + k: v for k, v in self.engine.replica(kind).assess(self.corpus, runner).items()}
        if self.log:
            self.log.write(done, values)

    def inspect(self, done: int) -> None:
        model = self.engine.replica().model
        if self.log and self.hooks.draw_figures:
            model.card = self.card
            self.hooks.draw_figures(model, self.corpus, self.log.board, done)

    def _transfers_at(self, done: int) -> list[str]:
        transfer, schedule = self.recipe.transfer, self.corpus.schedule
        if not transfer.tasks:
            return []
        if done == schedule.total:
            return list(dict.fromkeys([*transfer.protocols, *transfer.final]))
        return list(transfer.protocols) if schedule.is_multiple(done, transfer.every) else []

    def checkpoint_is_due(self, done: int) -> bool:
        run, is_multiple = self.recipe.run, self.corpus.schedule.is_multiple
        return (
            is_multiple(done, run.checkpoint_every)
            or is_multiple(done, run.milestone_every)
            or bool(self._transfers_at(done))
        )

    def save(self, done: int) -> None:
        self.place.watchdog.beat("saving")
        # Skipped steps leave the weights as they were, but this keeps the checkpoints from before the trouble.
        troubled = self._check_health()["skipped_in_a_row"] > 0
        flop = self.card.origin["flop"] + self.compute.between(self.start, done)
        card = replace(self.card, origin=self.card.origin | {"step": done, "flop": flop})
        manifest = {
            "step": done,
            "milestone": self.corpus.schedule.is_multiple(done, self.recipe.run.milestone_every),
            "transfer": self._transfers_at(done),
            "recipe": without_credentials(settings_of(self.recipe)),
            "identity": self.identity,
            "card": card.to_json(),
        }

        checkpoint = checkpoints.folder_for(self.folder.path, done)

        def once_whole() -> None:
            files = checkpoints.read_manifest(checkpoint)["files"]
            self.folder.record(
                "saved", step=done, weights={kind: files.get(f"{kind}.safetensors") for kind in ("model", "ema")}
            )
            if not troubled:
                self.folder.prune(self.recipe.run.keep, lambda saved: bool(Due(self.folder.path, saved).pending()))
            if manifest["transfer"] and self.hooks.transfer_is_due:
                self.hooks.transfer_is_due(self.folder.path)

        if self.log:
            self.log.board.flush()
        self.saver.save(checkpoint, manifest, once_whole)
        self.votes.saved()
        self.done = done

    def close(self) -> None:
        self.place.watchdog.beat("saving")
        self._profile(PROFILED_STEPS)
        self.saver.wait()
        self.engine.close()
        leave_by(math.inf)  # this run's deadline is not that of the next in this process
        if self.log:
            self.log.board.close()
        self.ranks.gather(None)
