"""Gathering runs' transfer results into the table that the page, the CSV file and the LaTeX file all show."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from swinvit.errors import UserError
from swinvit.files import read_records
from swinvit.report.gathering import Entry, results_by_weights
from swinvit.runs import checkpoints
from swinvit.runs.due import Due, setting_of
from swinvit.runs.identity import training_settings
from swinvit.runs.provenance import Origin
from swinvit.transfer.names import VTAB, VTAB_GROUPS, canonical
from swinvit.transfer.spread import spread


class Line(NamedTuple):
    protocol: str
    setting: str
    task: str


@dataclass
class Run:
    """A column of the table. `entries` are all its results, each with the `origin` of its weights."""

    name: str
    entries: list[Entry]
    step: int | None  # the table shows this one
    origin: Origin
    settings: dict[str, Any] = field(default_factory=dict)
    expected: list[tuple[str, str]] = field(default_factory=list)  # (protocol, task) that were scheduled at `step`
    validation: list[tuple[int, float]] = field(default_factory=list)

    def at(self, line: Line) -> Entry | None:
        """Returns the result on that line; the newest, where the same thing was scored twice."""
        found = [entry for entry in self.entries if line_of(entry) == line and entry["origin"].step == self.step]
        return max(found, key=lambda entry: entry["written"], default=None)


def line_of(entry: Entry) -> Line:
    return Line(entry["protocol"], setting_of(entry), entry["task"])


def _real_entry(entry: Entry) -> Entry:
    """Returns an ImageNet result as the ReaL labels score it."""
    clean = [seed["clean"] for seed in entry["seeds"] if "real_top1" in seed.get("clean", {})]
    real = {
        "task": f"{entry['task']} ReaL",
        "metric": "real_top1",
        "clean": spread(clean, "real_top1", "real_n") if clean else None,
    }
    return entry | real | spread(entry["seeds"], "real_top1", "real_n")


def _mean_entry(name: str, members: list[Entry]) -> Entry:
    """Averages over the tasks for each seed first, so that the spread is that of the mean."""
    means = []
    for of_one_seed in zip(*(member["seeds"] for member in members)):
        images = sum(result["n"] for result in of_one_seed)
        top1 = statistics.fmean(result["top1"] for result in of_one_seed)
        means.append({"n": images, "top1": top1})
    return members[0] | spread(means, "top1") | {"task": name, "clean": None, "splits": {}}


def _vtab_means(entries: list[Entry]) -> list[Entry]:
    """Returns VTAB's means for the weights and settings with which every one of its 19 tasks has run."""
    by_weights_and_setting: dict[tuple[str, str], dict[str, Entry]] = {}
    for entry in entries:
        if entry["protocol"] == "vtab":
            tasks = by_weights_and_setting.setdefault((entry["origin"].checksum, setting_of(entry)), {})
            tasks[canonical(entry["task"])] = entry
    means = []
    for tasks in by_weights_and_setting.values():
        if set(VTAB) <= tasks.keys():
            means.append(_mean_entry("VTAB mean", [tasks[task] for task in VTAB]))
            for kind, group in VTAB_GROUPS.items():
                means.append(_mean_entry(f"VTAB {kind}", [tasks[task] for task in group]))
    return means


def _with_summaries(entries: list[Entry]) -> list[Entry]:
    real = [_real_entry(entry) for entry in entries if "real_top1" in entry["seeds"][0]]
    return entries + real + _vtab_means(entries)


def _scheduled(run: Path) -> list[Due]:
    dues = [Due(run, checkpoint) for checkpoint in checkpoints.list_checkpoints(run)]
    return [due for due in dues if due.protocols]


def _column(name: str, entries: list[Entry], origins: list[Origin]) -> Run:
    """It shows the last step that has results or should have, so that an older number never covers a failed job."""
    origin = max([entry["origin"] for entry in entries] + origins, key=lambda origin: origin.step or 0)
    return Run(name, _with_summaries(entries), origin.step, origin)


def _own_column(path: Path, name: str, entries: list[Entry], last_checkpoint: Path) -> Run:
    scheduled = _scheduled(path)
    latest = checkpoints.read_manifest(last_checkpoint)
    origins = [due.manifest.origin for due in scheduled]
    if not origins and not entries:
        origins = [latest.origin]
    run = _column(name, entries, origins)
    for due in scheduled:
        if due.step == run.step:
            run.expected = list(product(due.protocols, due.transfer.tasks))
    records = read_records(path / "metrics.jsonl")
    run.validation = [(record["step"], record["val_top1"]) for record in records if "val_top1" in record]
    run.settings = training_settings(latest.recipe)
    return run


def _read_run(path: Path, name: str) -> list[Run]:
    """The run's own weights come first. Its moving average, and any other weights, get columns of their own."""
    by_weights = results_by_weights(path)
    saved = checkpoints.list_checkpoints(path)
    if not by_weights and not saved:
        raise UserError(
            f"{path} holds neither a run nor a results.json. Give a run folder, or the --out of `transfer`."
        )
    columns = [_column(f"{name} ({label})", entries, []) for label, entries in by_weights.items() if label]
    own_entries = by_weights.get("", [])
    if saved:
        return [_own_column(path, name, own_entries, saved[-1]), *columns]
    if own_entries:
        return [_column(name, own_entries, []), *columns]
    return columns


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each run is called by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    runs = []
    for path in paths:
        runs += _read_run(path, name="/".join(path.parts[-depth:]))
    return runs


def lines_of(runs: Sequence[Run]) -> list[Line]:
    """Returns the lines that have a result or should have one, grouped by protocol and setting."""
    lines = []
    for run in runs:
        lines += [line_of(entry) for entry in run.entries]
    scored = {(line.protocol, line.task) for line in lines}
    for run in runs:
        lines += [Line(protocol, "", task) for protocol, task in run.expected if (protocol, task) not in scored]
    lines = list(dict.fromkeys(lines))
    groups = list(dict.fromkeys((line.protocol, line.setting) for line in lines))
    return sorted(lines, key=lambda line: groups.index((line.protocol, line.setting)))


def percent(figures: Entry | None, plus_minus: str = " ± ") -> str:
    if figures is None:
        return "missing"
    mean = f"{100 * figures['mean']:.2f}"
    if figures["std"] is None:
        return mean
    return f"{mean}{plus_minus}{100 * figures['std']:.2f}"
