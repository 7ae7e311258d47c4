"""The distinct undecodable samples that a run has met, held against its budget."""

from collections.abc import Iterable
from pathlib import Path

from swinvit.console import warn
from swinvit.data.corpus import Corpus
from swinvit.data.loading.cropping import BadSample
from swinvit.errors import UserError
from swinvit.files import append_record, read_records

MIN_BUDGET = 10
SAMPLES_A_BAD_ONE = 1000


class BadSamples:
    def __init__(self, corpus: Corpus, log: Path | None = None, writes: bool = True) -> None:
        self.mixture = corpus.mixture
        self.log = log if writes else None
        self.rows = {record["row"] for record in read_records(log)} if log else set()
        budget = corpus.recipe.data.max_bad
        if budget is None:
            budget = max(MIN_BUDGET, corpus.order.size // SAMPLES_A_BAD_ONE)
        self.budget = budget

    def add(self, samples: Iterable[BadSample]) -> None:
        for row, reason in samples:
            if row in self.rows:
                continue
            self.rows.add(row)
            place = self.mixture.where(row)
            warn(f"Replaced the undecodable image {place}: {reason}.")
            if self.log:
                append_record(self.log, {"row": row, "sample": place, "reason": reason})
        if len(self.rows) > self.budget:
            raise UserError(
                f"{len(self.rows)} images of {self.mixture.name} are undecodable, more than "
                f"data.max_bad={self.budget}. List them with `swinvit audit` and exclude them, or raise it."
            )
