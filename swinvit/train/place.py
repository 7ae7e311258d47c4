"""Where a launch runs, where it begins, and what the layers above add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from swinvit.data.corpus import Corpus
from swinvit.models.encoder import Encoder
from swinvit.parallel.ranks import Ranks
from swinvit.processes import StopSignals
from swinvit.runs.folder import RunFolder
from swinvit.runs.identity import Identity
from swinvit.runs.watchdog import Watchdog


@dataclass(frozen=True)
class Hooks:
    """They are called on rank 0. `draw_figures` may be called on the others too, with no board, to keep in step."""

    transfer_is_due: Callable[[Path], None] | None = None  # given the run folder, once a due checkpoint is whole
    draw_figures: Callable[[Encoder, Corpus, SummaryWriter | None, int], None] | None = None  # given the step last
    has_begun: Callable[[Path], None] | None = None  # given the run folder, at each start


@dataclass(frozen=True)
class Place:
    ranks: Ranks
    folder: RunFolder
    watchdog: Watchdog
    signals: StopSignals
    check_lock: Callable[[], None]  # raises if another job has taken the folder
    hooks: Hooks


@dataclass(frozen=True)
class Start:
    """What the run folder says about where and how to begin."""

    checkpoint: Path | None
    step: int
    identity: Identity
    too_large: int | None  # a micro-batch size that has run out of memory
