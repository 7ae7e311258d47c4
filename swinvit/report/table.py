"""Gathering runs' transfer results into the table that the page, the CSV file and the LaTeX file all show."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from swinvit.errors import UserError
from swinvit.files import read_records
from swinvit.report.gathering import results_by_weights
from swinvit.runs import checkpoints
from swinvit.runs.due import Due
from swinvit.runs.identity import training_settings
from swinvit.runs.provenance import Origin
from swinvit.transfer.names import VTAB, VTAB_GROUPS, canonical
from swinvit.transfer.spread import spread

Entry = dict[str, Any]


class Line(NamedTuple):
    protocol: str
    setting: str
    task: str


@dataclass
class Run:
    """`entries` are all its results, each with the `origin` of its weights."""

    name: str
    entries: list[Entry]
    step: int | None  # the table shows this one
    origin: Origin
    settings: dict[str, Any] = field(default_factory=dict)
    expected: list[tuple[str, str]] = field(default_factory=list)  # (protocol, task) that were scheduled at `step`
    validation: list[tuple[int, float]] = field(default_factory=list)

    def at(self, line: Line) -> Entry | None:
        """The newest, where the same thing was scored twice."""
        found = [entry for entry in self.entries if line_of(entry) == line and entry["origin"].step == self.step]
        return max(found, key=lambda entry: entry["written"], default=None)


def line_of(entry: Entry) -> Line:
    return Line(entry["protocol"], entry["setting"], entry["task"])


def _with_summaries(entries: list[Entry]) -> list[Entry]:
    """Adds ImageNet's ReaL score, and VTAB's means where every one of their 19 tasks has run."""
    added, vtab = [], dict[tuple[str, str], dict[str, Entry]]()
    for entry in entries:
        if "real_top1" in entry["seeds"][0]:
            clean = [seed["clean"] for seed in entry["seeds"] if "real_top1" in seed.get("clean", {})]
            real = {
                "task": f"{entry['task']} ReaL",
                "metric": "real_top1",
                "clean": spread(clean, "real_top1", "real_n") if clean else None,
            }
            added.append(entry | real | spread(entry["seeds"], "real_top1", "real_n"))
        if entry["protocol"] == "vtab":
            vtab.setdefault((entry["origin"].checksum, entry["setting"]), {})[canonical(entry["task"])] = entry
    for tasks in (tasks for tasks in vtab.values() if set(VTAB) <= tasks.keys()):
        for name, group in {
            "VTAB mean": VTAB,
            **{f"VTAB {kind}": names for kind, names in VTAB_GROUPS.items()},
        }.items():
            members = [tasks[task] for task in group]
            by_seed = zip(*(member["seeds"] for member in members))
            means = [
                {"n": sum(s["n"] for s in seeds), "top1": statistics.fmean(s["top1"] for s in seeds)}
                for seeds in by_seed
            ]
            added.append(members[0] | spread(means, "top1") | {"task": name, "clean": None, "splits": {}})
    return entries + added


def _scheduled(path: Path) -> list[Due]:
    return [
        due for due in (Due(path, checkpoint) for checkpoint in checkpoints.list_checkpoints(path)) if due.protocols
    ]


def _column(name: str, entries: list[Entry], origins: list[Origin]) -> Run:
    """It shows the last step that has results or should have, so that an older number never covers a failed job."""
    origin = max([entry["origin"] for entry in entries] + origins, key=lambda origin: origin.step or 0)
    return Run(name, _with_summaries(entries), origin.step, origin)


def _read_run(path: Path, name: str) -> list[Run]:
    """The run's own weights come first. Its moving average, and any other weights, get columns of their own."""
    by_weights, saved = results_by_weights(path), checkpoints.list_checkpoints(path)
    if not by_weights and not saved:
        raise UserError(
            f"{path} holds neither a run nor a results.json. Give a run folder, or the --out of `transfer`."
        )
    columns = [_column(f"{name} ({label})", entries, []) for label, entries in by_weights.items() if label]
    if saved:
        scheduled, latest = _scheduled(path), checkpoints.read_manifest(saved[-1])
        origins = [due.manifest.origin for due in scheduled]
        own = _column(name, by_weights.get("", []), origins if origins or "" in by_weights else [latest.origin])
        for due in scheduled:
            if due.step == own.step:
                own.expected = [(protocol, task) for protocol in due.protocols for task in due.transfer.tasks]
        own.validation = [(r["step"], r["val_top1"]) for r in read_records(path / "metrics.jsonl") if "val_top1" in r]
        own.settings = training_settings(latest.recipe)
        return [own, *columns]
    return [_column(name, by_weights[""], []), *columns] if "" in by_weights else columns


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Each is called by as much of its path as tells it from the others."""
    paths = list(dict.fromkeys(path.absolute() for path in paths))
    depth = next(d for d in range(1, 4096) if len({path.parts[-d:] for path in paths}) == len(paths))
    return [run for path in paths for run in _read_run(path, "/".join(path.parts[-depth:]))]


def lines_of(runs: Sequence[Run]) -> list[Line]:
    lines = dict.fromkeys(line_of(entry) for run in runs for entry in run.entries)
    have = {(line.protocol, line.task) for line in lines}
    lines |= {
        Line(protocol, "", task): None
        for run in runs
        for protocol, task in run.expected
        if (protocol, task) not in have
    }
    settings = list(dict.fromkeys(line[:2] for line in lines))
    return sorted(lines, key=lambda line: settings.index(line[:2]))


def percent(figures: dict[str, Any] | None, plus_minus: str = " ± ") -> str:
    if figures is None:
        return "missing"
    return f"{100 * figures['mean']:.2f}" + (
        f"{plus_minus}{100 * figures['std']:.2f}" if figures["std"] is not None else ""
    )


def csv_rows(runs: Sequence[Run]) -> list[list[Any]]:
    about = ["step", "flop", "weights", "checksum", "data", "data_fingerprint", "exclusion_list", "exclusion_digest"]
    figures = ["n", "mean", "std"]
    rows: list[list[Any]] = [
        [
            "run",
            *Line._fields,
            "status",
            "metric",
            "seeds",
            *figures,
            *(f"clean_{f}" for f in figures),
            *about,
            "test_data",
            "test_fingerprint",
        ]
    ]
    for run in runs:
        for line in lines_of(runs):
            if entry := run.at(line):
                test, clean = entry["splits"].get("test", {}), entry["clean"] or {}
                values = [entry["metric"], len(entry["seeds"]), *map(entry.get, figures), *map(clean.get, figures)]
                rows.append(
                    [
                        run.name,
                        *line,
                        "done",
                        *values,
                        *map(entry["origin"].to_json().get, about),
                        test.get("data"),
                        test.get("fingerprint"),
                    ]
                )
            else:
                rows.append([run.name, *line, "missing", *[None] * (len(rows[0]) - 5)])
    return rows


_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}"}


def latex(runs: Sequence[Run]) -> str:
    """Needs booktabs. Accuracy on the clean test set follows in brackets where it differs."""

    def text(value: str) -> str:
        return value.translate(str.maketrans(_LATEX))

    def cell(entry: Entry | None) -> str:
        clean = entry and entry["clean"] and entry["clean"]["n"] < entry["n"]
        return percent(entry, r" $\pm$ ") + (f" ({100 * entry['clean']['mean']:.2f})" if entry and clean else "")

    rows = [["Task", "Protocol", "$n$", *(text(run.name) for run in runs)]]
    for line in lines_of(runs):
        entries = [run.at(line) for run in runs]
        sizes = "/".join(dict.fromkeys(str(entry["n"]) for entry in entries if entry))
        rows.append([text(line.task), text(f"{line.protocol} {line.setting}".strip()), sizes, *map(cell, entries)])
    rows.append(
        [
            "Pretraining compute",
            "FLOP",
            "",
            *(f"{run.origin.flop:.2e}" if run.origin.flop else "unknown" for run in runs),
        ]
    )
    head, *body, foot = (" & ".join(row) + r" \\" for row in rows)
    frame = [rf"\begin{{tabular}}{{llr{'r' * len(runs)}}}", r"\toprule", head, r"\midrule", *body, r"\midrule", foot]
    return "\n".join([*frame, r"\bottomrule", r"\end{tabular}", ""])
