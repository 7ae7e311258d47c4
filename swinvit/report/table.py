"""The table that the page, the CSV and the LaTeX all show. Runs that differ only in their seed share a column."""

import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from swinvit.report.reading import Run
from swinvit.runs.results import Line, Result, Score
from swinvit.transfer.spread import deviation

SEED = "train.seed"
_SEED_AT_THE_END = re.compile(r"(^|[\W_]+)((train\.)?seed|s)?[\W_]*\d*$")


def _pooled(scores: Sequence[Score]) -> Score:
    means = [score.mean for score in scores]
    return Score(min(score.n for score in scores), statistics.fmean(means), deviation(means))


@dataclass(frozen=True)
class Cell:
    results: list[Result]  # one for each of the column's runs that has any
    runs: int
    is_missing: bool  # whether a job that should have given one has not

    @property
    def status(self) -> str:
        """It is empty where nobody has asked for a result."""
        if not self.results:
            return "missing" if self.is_missing else ""
        return "done" if len(self.results) == self.runs else "partly done"

    def _combined(self, scores: list[Score]) -> Score:
        return _pooled(scores) if self.runs > 1 else scores[0]

    @property
    def score(self) -> Score:
        return self._combined([result.score for result in self.results])

    @property
    def clean(self) -> Score | None:
        scores = [result.clean for result in self.results if result.clean]
        return self._combined(scores) if len(scores) == len(self.results) else None

    @property
    def leaks(self) -> str:
        if self.clean is None:
            return "not checked"
        return "all clean" if self.clean.n == self.score.n else "some leaked"

    @property
    def size(self) -> int | None:
        return self.results[0].size

    @property
    def seeds(self) -> str:
        """What the mean and the spread are over."""
        count = len(self.results)
        if self.runs > 1:
            return f"{count} pretraining seeds" if count == self.runs else f"{count} of {self.runs} pretraining seeds"
        count = self.results[0].seeds
        return f"{count} evaluation seeds" if count > 1 else "1 seed"


@dataclass
class Column:
    name: str
    runs: list[Run]

    @property
    def first(self) -> Run:
        """It stands for the others in all but the seed."""
        return self.runs[0]

    def cell(self, line: Line) -> Cell:
        results = [result for run in self.runs if (result := run.at(line))]
        return Cell(results, len(self.runs), any(run.lacks(line) for run in self.runs))

    @property
    def usual_size(self) -> int | None:
        sizes = Counter(result.size for run in self.runs for result in run.shown)
        return max(sizes, key=sizes.__getitem__, default=None)

    @property
    def model(self) -> str:
        """The architecture's name, or the address of published weights."""
        weights = self.first.origin.weights or ""
        name = self.first.settings.get("model.name") or (weights if weights.startswith("hf:") else None)
        return name or "unknown"

    @property
    def compute(self) -> str:
        flop = self.first.origin.total_flop
        return f"{flop:.2e}" if flop else "unknown"

    @property
    def validation(self) -> Score | None:
        step = self.first.origin.step
        scores = [Score(0, top1, None) for run in self.runs for at, top1 in run.validation if at == step]
        return _pooled(scores) if len(scores) == len(self.runs) else None

    def takes(self, run: Run) -> bool:
        def all_but_the_seed(run: Run) -> list[object]:
            origin = run.origin
            return [run.label, run.settings | {SEED: None}, run.identity, origin.step, origin.flop, origin.other_data]

        has_new_seed = all(run.settings.get(SEED) != other.settings.get(SEED) for other in self.runs)
        return bool(run.settings) and has_new_seed and all_but_the_seed(run) == all_but_the_seed(self.first)


def _shared_name(runs: list[Run]) -> str:
    """What their names have in common, without the seed's number and what introduces it."""
    names = [run.name for run in runs]
    if len(names) == 1:
        return names[0]
    start = os.path.commonprefix(names)  # noqa: RUF071
    end = os.path.commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    return (_SEED_AT_THE_END.sub("", start, count=1) + end).strip("-_/. ")


def columns_of(runs: Sequence[Run]) -> list[Column]:
    columns: list[Column] = []
    for run in runs:
        if taker := next((column for column in columns if column.takes(run)), None):
            taker.runs.append(run)
        else:
            columns.append(Column("", [run]))
    uses = Counter((_shared_name(column.runs), column.first.label) for column in columns)
    for column in columns:
        name, label = _shared_name(column.runs), column.first.label
        if not name or uses[name, label] > 1:
            name = " + ".join(run.name for run in column.runs)
        column.name = f"{name} ({label})" if label else name
    return columns


def lines_of(columns: Sequence[Column]) -> list[Line]:
    """Returns the lines that have a result or should have one, grouped by protocol and setting."""
    runs = [run for column in columns for run in column.runs]
    lines = [result.line for run in runs for result in run.results]
    scored = {(line.protocol, line.task) for line in lines}
    for run in runs:
        lines += [Line(protocol, "", task) for protocol, task in run.expected if (protocol, task) not in scored]
    lines = list(dict.fromkeys(lines))
    methods = list(dict.fromkeys(line.method for line in lines))
    return sorted(lines, key=lambda line: methods.index(line.method))


def varied_settings(columns: Sequence[Column]) -> list[str]:
    known = [column.first.settings for column in columns if column.first.settings]
    keys = [key for key in (known[0] if known else []) if key != SEED]
    return [key for key in keys if len({str(settings.get(key)) for settings in known}) > 1]
