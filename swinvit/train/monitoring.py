"""Logging how training goes, and ending a run that has gone wrong."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.loading.bad_samples import BadSamples
from swinvit.data.loading.cropping import BadSample
from swinvit.errors import Diverged
from swinvit.optim.loss_scaling import LossScaler
from swinvit.runs.checkpoints import ScalerState
from swinvit.runs.log import Figures, Log
from swinvit.train.engine import Engine
from swinvit.train.meter import Compute, Meter
from swinvit.train.place import Place
from swinvit.train.window import Unlogged, Window

SAMPLES_SHOWN = 8
_REMEDY = "Try a lower optim.lr or another train.seed. Any checkpoint from before is kept, for run.branch_from."


class Monitor:
    """Every rank has one, and all call it at the same steps."""

    def __init__(
        self, corpus: Corpus, scaler: LossScaler, compute: Compute, place: Place, first_step: int, unlogged: Unlogged
    ) -> None:
        self.timeline = corpus.timeline
        self.scaler = scaler
        self.place = place
        self.meter = Meter(corpus.timeline, compute, place.ranks, first_step)
        self.log = Log(place.folder, corpus.recipe, first_step, corpus.timeline.total) if place.ranks.leads else None
        self.window = Window(place.ranks, unlogged)
        self.samples: Tensor | None = None
        self.bad = BadSamples(corpus, place.folder.bad_samples, writes=place.ranks.leads)
        self.new_bad: list[BadSample] = []  # of this rank, since the last check

    def note_bad(self, samples: list[BadSample]) -> None:
        self.new_bad += samples

    def keep_samples(self, images: Tensor) -> None:
        """They stay on the device until the next line is logged."""
        self.samples = images[:SAMPLES_SHOWN].clone()

    def _picture_of_samples(self) -> Figures:
        if self.samples is None:
            return {}
        data, images, self.samples = self.timeline.recipe.data, self.samples.float().cpu().numpy(), None
        picture = np.concatenate(images, axis=2).transpose(1, 2, 0)
        return {"samples": (picture * data.std + data.mean).clip(0, 1)}

    def check_health(self) -> ScalerState:
        """Raises after too many bad images or skipped steps. It waits for the device."""
        self.bad.add(sample for of_rank in self.place.ranks.gather(self.new_bad) for sample in of_rank)
        self.new_bad = []
        state = self.scaler.read()
        in_a_row = int(state.most_skipped_in_a_row)
        if in_a_row >= self.timeline.recipe.train.max_skipped:
            raise Diverged(f"The gradient was not finite for {in_a_row} steps in a row. {_REMEDY}")
        return state

    def write(self, done: int, values: Mapping[str, float | str | np.ndarray]) -> None:
        if self.log:
            self.place.check_lock()
            self.log.write(done, values)

    @torch.no_grad()
    def log_step(self, done: int, lr: float, engine: Engine) -> None:
        values = self.window.close(engine) | self.meter.read(done) | {"lr": lr}
        values = {name: float(value) for name, value in engine.objective.figures().items()} | values
        state = self.check_health()
        values |= {"skipped": int(state.skipped), "bad_samples": len(self.bad.rows)}
        if self.scaler.is_dynamic:
            values["loss_scale"] = state.loss_scale
        self.write(done, {**values, **self._picture_of_samples()})
        was_skipped = state.skipped_in_a_row > 0 and not self.scaler.is_dynamic
        if done == self.timeline.total and (was_skipped or not math.isfinite(values["loss"])):
            raise Diverged(f"The run's last step had a loss or gradient that was not finite. {_REMEDY}")

    def flush(self) -> None:
        if self.log:
            self.log.board.flush()

    def close(self) -> None:
        if self.log:
            self.log.close()
