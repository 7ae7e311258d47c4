"""Scoring and inspecting the weights during a run, on a plain copy of them."""

from swinvit.data.corpus import Corpus
from swinvit.models.card import Card
from swinvit.objectives.contract import Figures
from swinvit.optim.groups import EMA, MODEL
from swinvit.parallel.inference import Runner
from swinvit.train.engine import Engine
from swinvit.train.monitoring import Monitor
from swinvit.train.place import Place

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
        self.runner = Runner(card.preprocessing, place.ranks, workers, lambda: place.watchdog.beat("validating"))

    def _assess(self, kind: str) -> Figures:
        with self.engine.layout.autocast():
            figures = self.engine.replica(kind).assess(self.corpus, self.runner)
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
        model = self.engine.replica().model
        if self.monitor.log and self.draw_figures:
            model.card = self.card
            self.draw_figures(model, self.corpus, self.monitor.log.board, done)
