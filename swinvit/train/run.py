"""One launch of a run, as the parts that the loop works with."""

from dataclasses import dataclass
from functools import partial

from swinvit.data.corpus import Corpus
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.data.loading.loader import default_workers
from swinvit.models.card import Card
from swinvit.objectives.contract import Objective
from swinvit.parallel.inference import Runner
from swinvit.parallel.layout import Layout, shares
from swinvit.parallel.stopping import StopAgreement
from swinvit.runs import checkpoints
from swinvit.runs.watchdog import STARTING
from swinvit.train.checkpointing import Checkpointer
from swinvit.train.engine import Engine
from swinvit.train.meter import Compute, flop_before_training
from swinvit.train.monitoring import Monitor
from swinvit.train.place import Place, Start
from swinvit.train.profiling import Profiler
from swinvit.train.records import origin_of
from swinvit.train.restoring import require_same_architecture, restore
from swinvit.train.setting_up import Setup, set_up
from swinvit.train.validation import Validator


@dataclass(frozen=True)
class Run:
    corpus: Corpus
    place: Place
    card: Card
    first_step: int
    share: range  # this rank's positions in the batch
    workers: int
    setup: Setup
    monitor: Monitor
    validator: Validator
    checkpointer: Checkpointer
    profiler: Profiler
    stopping: StopAgreement

    @property
    def engine(self) -> Engine:
        return self.setup.engine

    def close(self) -> None:
        self.place.watchdog.beat("saving")
        self.profiler.stop()
        self.checkpointer.wait()
        self.engine.close()
        self.stopping.close()
        self.monitor.close()
        self.place.ranks.gather(None)


def assemble_run(corpus: Corpus, objective: Objective, layout: Layout, place: Place, start: Start) -> Run:
    recipe, ranks, model = corpus.recipe, place.ranks, objective.model
    earlier = checkpoints.read_manifest(start.checkpoint) if start.checkpoint else None
    origin = origin_of(corpus, model, place.folder.path, earlier)
    if start.step == 0:
        origin = origin.updated(flop=origin.flop + flop_before_training(objective, corpus.order.size))
    card = Card(model.architecture, Preprocessing.of(recipe.data), corpus.classes or None, origin)
    compute = Compute(corpus.timeline, objective)

    if start.checkpoint:
        require_same_architecture(objective, start.checkpoint)
    workers = recipe.data.workers
    if workers is None:
        workers = default_workers(ranks.device, ranks.sharing_cores)
    objective.begin(corpus, Runner(card.preprocessing, ranks, workers, partial(place.watchdog.beat, STARTING)))
    setup = set_up(objective, layout, ranks, start.too_large)
    if start.checkpoint:
        restore(setup.engine, start.checkpoint)

    monitor = Monitor(corpus, setup.engine.scaler, compute, place, start.step, earlier.unlogged if earlier else [])
    return Run(
        corpus=corpus,
        place=place,
        card=card,
        first_step=start.step,
        share=shares(recipe, ranks.world)[ranks.rank],
        workers=workers,
        setup=setup,
        monitor=monitor,
        validator=Validator(corpus, setup.engine, card, monitor, place, workers),
        checkpointer=Checkpointer(corpus.timeline, setup.engine, card, compute, place, start),
        profiler=Profiler(recipe.run.profile_at if ranks.leads else None, place.folder.path),
        stopping=StopAgreement(recipe.run, ranks, place.signals),
    )
