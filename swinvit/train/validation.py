"""Scoring and inspecting the weights during a run, on a plain copy of them."""

from functools import partial

from swinvit.data.corpus import Corpus
from swinvit.models.card import Card
from swinvit.optim.groups import EMA, MODEL
from swinvit.parallel.inference import Runner
from swinvit.runs.log import Figures
from swinvit.train.engine import Engine
from swinvit.train.monitoring import Monitor
from swinvit.train.place import Place
from swinvit.train.replicas import replica

PREFIXES = {MODEL: "val_", EMA: "val_ema_"}


class Validator:
    def __init__(
        self, corpus: Corpus, engine: Engine, card: Card, monitor: Monitor, place: Place, workers: int
    ) -> None:
        self.corpus = corpus
        self.engine = engine
        self.card = card
        self.monitor = monitor
        self.draw_figures = place.hooks.draw_figures
        self.in_step = engine.backend.moves_weights
        beat = partial(place.watchdog.beat, "validating")
        self.runner = Runner(card.preprocessing, place.ranks, workers, beat, in_step=self.in_step)

    def _assess(self, kind: str) -> Figures:
        with self.engine.layout.autocast():
            figures = replica(self.engine, kind).assess(self.corpus, self.runner)
        return {PREFIXES[kind] + name: value for name, value in figures.items()}

    def validate(self, done: int) -> None:
        if not self.engine.objective.can_assess(self.corpus):
            return
        self.monitor.check_health()
        figures = self._assess(MODEL)
        if EMA in self.engine.kinds:
            figures |= self._assess(EMA)
        self.monitor.write(done, figures)

    def inspect(self, done: int) -> None:
        model = replica(self.engine).result
        model.card = self.card
        board = self.monitor.log.board if self.monitor.log else None
        if self.draw_figures and (board or self.in_step):
            self.draw_figures(model, self.corpus, board, done)
