"""What a run chose for itself on its device, kept with the reason for the log and the run's record."""

from collections.abc import Callable
from dataclasses import dataclass, field

from swinvit.console import say
from swinvit.parallel.ranks import Ranks


@dataclass
class Choices:
    sentences: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # those that tell of a trial that failed

    def note(self, sentence: str) -> None:
        say(sentence)
        self.sentences.append(sentence)

    def fall_back(self, sentence: str) -> None:
        self.note(sentence)
        self.fallbacks.append(sentence)


def first_fault(trial: Callable[[], str | None], ranks: Ranks) -> str | None:
    """Runs a trial on every rank, and gives all of them the same answer. The trial returns or raises its fault."""
    try:
        fault = trial()
    except Exception as error:  # no Triton, no C compiler, an old GPU, too little shared memory
        fault = gist(error)
    faults = [(rank, fault) for rank, fault in enumerate(ranks.gather(fault)) if fault is not None]
    if not faults:
        return None
    rank, fault = faults[0]
    return fault if len(faults) == ranks.world else f"on rank {rank}, {fault}"


def gist(error: Exception, limit: int = 400) -> str:
    """One line. A compiler's output is long, and its first line with "error:" is the one that names the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return next((line for line in lines if " error: " in line), lines[0])[:limit]
