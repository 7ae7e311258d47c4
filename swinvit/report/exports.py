"""The results table as CSV and as LaTeX."""

from collections.abc import Sequence

from swinvit.report.gathering import Entry
from swinvit.report.table import Line, Run, lines_of, percent

FIGURES = ("n", "mean", "std")
OF_ORIGIN = ("step", "flop", "weights", "checksum", "data", "data_fingerprint", "exclusion_list", "exclusion_digest")
RESULT_COLUMNS = (
    "metric",
    "seeds",
    *FIGURES,
    *(f"clean_{name}" for name in FIGURES),
    *OF_ORIGIN,
    "test_data",
    "test_fingerprint",
)
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


def _result_cells(entry: Entry) -> list[object]:
    origin = entry["origin"].to_json()
    clean = entry["clean"] or {}
    test = entry["splits"].get("test", {})
    cells = [entry["metric"], len(entry["seeds"])]
    cells += [entry.get(name) for name in FIGURES]
    cells += [clean.get(name) for name in FIGURES]
    cells += [origin.get(name) for name in OF_ORIGIN]
    return [*cells, test.get("data"), test.get("fingerprint")]


def csv_rows(runs: Sequence[Run]) -> list[list[object]]:
    rows: list[list[object]] = [["run", *Line._fields, "status", *RESULT_COLUMNS]]
    lines = lines_of(runs)
    for run in runs:
        for line in lines:
            if entry := run.at(line):
                rows.append([run.name, *line, "done", *_result_cells(entry)])
            else:
                rows.append([run.name, *line, "missing", *(None for _ in RESULT_COLUMNS)])
    return rows


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))


def _latex_cell(entry: Entry | None) -> str:
    cell = percent(entry, r" $\pm$ ")
    if entry and entry["clean"] and entry["clean"]["n"] < entry["n"]:
        cell += f" ({100 * entry['clean']['mean']:.2f})"
    return cell


def _latex_row(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _latex_results(runs: Sequence[Run], line: Line) -> str:
    entries = [run.at(line) for run in runs]
    protocol = f"{line.protocol} {line.setting}".strip()
    sizes = dict.fromkeys(str(entry["n"]) for entry in entries if entry)
    return _latex_row(_escaped(line.task), _escaped(protocol), "/".join(sizes), *map(_latex_cell, entries))


def latex(runs: Sequence[Run]) -> str:
    """Returns a table that needs booktabs. Accuracy on the clean test set follows in brackets where it differs."""
    alignment = "llr" + "r" * len(runs)
    names = [_escaped(run.name) for run in runs]
    compute = [f"{run.origin.flop:.2e}" if run.origin.flop else "unknown" for run in runs]
    text = [
        r"\begin{tabular}{" + alignment + "}",
        r"\toprule",
        _latex_row("Task", "Protocol", "$n$", *names),
        r"\midrule",
        *(_latex_results(runs, line) for line in lines_of(runs)),
        r"\midrule",
        _latex_row("Pretraining compute", "FLOP", "", *compute),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(text) + "\n"
