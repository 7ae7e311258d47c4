"""From the folders that `report` is given to runs, each with the results of one set of weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from swinvit.errors import UserError
from swinvit.files import digest, read_records
from swinvit.recipe.loading import settings_of, validate
from swinvit.report.gathering import Entry, results_by_weights
from swinvit.report.summaries import with_summaries
from swinvit.runs import checkpoints
from swinvit.runs.checkpoints import Manifest
from swinvit.runs.due import Due, is_on_the_same_data
from swinvit.runs.identity import Identity, training_settings
from swinvit.runs.provenance import Origin
from swinvit.runs.results import Line, Result

DIGEST_SHOWN = 6


@dataclass
class Run:
    name: str
    results: list[Result]  # of all its steps
    origin: Origin  # of the weights that the table shows
    label: str = ""  # tells the moving average and other weights from the run's own
    settings: dict[str, Any] = field(default_factory=dict)  # empty where they are unknown
    identity: Identity = field(default_factory=dict)
    expected: list[tuple[str, str]] = field(default_factory=list)  # the protocols and tasks that were scheduled
    validation: list[tuple[int, float]] = field(default_factory=list)

    @property
    def shown(self) -> list[Result]:
        return [result for result in self.results if result.origin.step == self.origin.step]

    def at(self, line: Line) -> Result | None:
        """Returns the result on that line; the newest, where the same thing was scored twice."""
        found = [result for result in self.shown if result.line == line]
        return max(found, key=lambda result: result.written, default=None)

    def lacks(self, line: Line) -> bool:
        """Returns whether it should have a result there, and has none."""
        if self.at(line):
            return False
        had_one_earlier = any(result.line == line for result in self.results)
        scored = {(result.line.protocol, result.line.task) for result in self.shown}
        return had_one_earlier or (line.protocol, line.task) in set(self.expected) - scored

    def learn_from(self, manifest: Manifest) -> None:
        self.settings = training_settings(settings_of(validate(manifest.recipe, "The checkpoint's recipe")))
        self.identity = manifest.identity


def _run_of(name: str, label: str, entries: list[Entry], origins: Sequence[Origin] = ()) -> Run:
    """It shows the last step that has results or should have, so that an older number never covers a failed job."""
    origin = max([*(entry["origin"] for entry in entries), *origins], key=lambda origin: origin.step or 0)
    run = Run(name, [Result.of(entry) for entry in with_summaries(entries)], origin, label)
    checkpoint = Path(origin.weights or "")
    if origin.weights and (checkpoint / checkpoints.MANIFEST).exists():
        manifest = checkpoints.read_manifest(checkpoint)
        if origin.checksum in map(manifest.checksum_of, ("model", "ema")):
            run.learn_from(manifest)
    return run


def _origin_of(manifest: Manifest) -> Origin:
    return manifest.origin.updated(checksum=manifest.checksum_of("model"))


def _own_run(path: Path, name: str, entries: list[Entry], saved: list[Path]) -> Run:
    scheduled = [due for due in (Due(path, checkpoint) for checkpoint in saved) if due.protocols]
    latest = checkpoints.read_manifest(saved[-1])
    origins = [_origin_of(due.manifest) for due in scheduled]
    run = _run_of(name, "", entries, origins if origins or entries else [_origin_of(latest)])
    for due in scheduled:
        if due.step == run.origin.step:
            run.expected = list(product(due.protocols, due.transfer.tasks))
    records = read_records(path / "metrics.jsonl")
    run.validation = [(record["step"], record["val_top1"]) for record in records if "val_top1" in record]
    run.learn_from(latest)
    return run


def _runs_in(path: Path, name: str, by_weights: dict[str, list[Entry]]) -> list[Run]:
    """The run's own weights come first. Its moving average, and any other weights, count as runs of their own."""
    saved = checkpoints.list_checkpoints(path)
    if not by_weights and not saved:
        raise UserError(
            f"{path} holds neither a run nor a results.json. Give a run folder, or the --out of `transfer`."
        )
    own = [_own_run(path, name, by_weights.pop("", []), saved)] if saved else []
    return own + [_run_of(name, label, entries) for label, entries in by_weights.items()]


def _tell_tasks_apart(entries: list[Entry]) -> None:
    """Where tasks of one name have other images, a digest of those keeps their results in separate rows."""
    versions: dict[str, list[Entry]] = {}
    for entry in entries:
        known = versions.setdefault(entry["task"], [])
        if not any(is_on_the_same_data(entry, other) for other in known):
            known.append(entry)
    for entry in entries:
        if len(known := versions[entry["task"]]) > 1:
            first = next(other for other in known if is_on_the_same_data(entry, other))
            entry["setting"] += f" (data {digest(first.get('task_version'), first['splits'])[:DIGEST_SHOWN]})"


def _joined(runs: list[Run]) -> list[Run]:
    """Results that lie in several folders belong together if they are of the same weights, unless they compete."""
    kept: list[Run] = []
    for run in runs:
        lines = {result.line for result in run.shown}
        same = [other for other in kept if other.origin.checksum == run.origin.checksum and other.label == run.label]
        if same and not run.validation and not run.expected and not any(map(same[0].at, lines)):
            same[0].results += run.results
        else:
            kept.append(run)
    return kept


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each run is called by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    found = {path: results_by_weights(path) for path in paths}
    _tell_tasks_apart([entry for by_weights in found.values() for entries in by_weights.values() for entry in entries])
    return _joined([run for path in paths for run in _runs_in(path, "/".join(path.parts[-depth:]), found[path])])
