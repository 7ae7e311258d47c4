"""When a run saves, what a checkpoint says of itself, and what follows once it is whole."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from swinvit.models.card import Card
from swinvit.optim.groups import EMA, MODEL
from swinvit.recipe.loading import settings_of
from swinvit.recipe.timeline import Timeline
from swinvit.runs import checkpoints
from swinvit.runs.checkpoints import Manifest, ScalerState
from swinvit.runs.due import Due
from swinvit.runs.identity import without_credentials
from swinvit.train.engine import Engine
from swinvit.train.meter import Compute
from swinvit.train.place import Place, Start
from swinvit.train.saving import Saver
from swinvit.train.window import Unlogged


class Checkpointer:
    def __init__(
        self, timeline: Timeline, engine: Engine, card: Card, compute: Compute, place: Place, start: Start
    ) -> None:
        self.timeline = timeline
        self.card = card
        self.compute = compute
        self.place = place
        self.start = start
        self.saver = Saver(engine, before_commit=place.check_lock)
        self.last_saved = start.step

    def _transfers_at(self, done: int) -> list[str]:
        transfer = self.timeline.recipe.transfer
        if not transfer.tasks:
            return []
        if done == self.timeline.total:
            return list(dict.fromkeys([*transfer.protocols, *transfer.final]))
        return list(transfer.protocols) if self.timeline.is_multiple(done, transfer.every) else []

    def _is_milestone(self, done: int) -> bool:
        return self.timeline.is_multiple(done, self.timeline.recipe.run.milestone_every)

    def is_due(self, done: int) -> bool:
        is_regular = self.timeline.is_multiple(done, self.timeline.recipe.run.checkpoint_every)
        return is_regular or self._is_milestone(done) or bool(self._transfers_at(done))

    def _manifest(self, done: int, scaler: ScalerState, unlogged: Unlogged) -> Manifest:
        flop = self.card.origin.flop + self.compute.of(range(self.start.step, done))
        card = replace(self.card, origin=self.card.origin.updated(step=done, flop=flop))
        return Manifest(
            step=done,
            milestone=self._is_milestone(done),
            transfer=self._transfers_at(done),
            recipe=without_credentials(settings_of(self.timeline.recipe)),
            identity=self.start.identity,
            card=card.to_json(),
            guard=scaler,
            unlogged=unlogged,
        )

    def _once_whole(self, checkpoint: Path) -> None:
        folder, manifest = self.place.folder, checkpoints.read_manifest(checkpoint)
        folder.record("saved", step=manifest.step, weights={kind: manifest.checksum_of(kind) for kind in (MODEL, EMA)})
        # Skipped steps leave the weights as they were, but this keeps the checkpoints from before the trouble.
        if not manifest.guard.skipped_in_a_row:
            folder.prune(self.timeline.recipe.run.keep, lambda saved: bool(Due(folder.path, saved).pending()))
        if manifest.transfer and self.place.hooks.transfer_is_due:
            self.place.hooks.transfer_is_due(folder.path)

    def save(self, done: int, scaler: ScalerState, unlogged: Unlogged) -> None:
        """Returns once the state is copied. It is written in the background."""
        checkpoint = checkpoints.folder_for(self.place.folder.path, done)
        self.saver.save(checkpoint, self._manifest(done, scaler, unlogged), then=partial(self._once_whole, checkpoint))
        self.last_saved = done

    def wait(self) -> None:
        self.saver.wait()

    def raise_if_failed(self) -> None:
        self.saver.raise_if_failed()
