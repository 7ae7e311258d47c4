"""The results table as CSV and as LaTeX."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product

from swinvit.report.table import Cell, Column, lines_of
from swinvit.runs.results import Line, Score

OF_ORIGIN = ("weights", "checksum", "data", "data_fingerprint", "exclusion_list", "exclusion_digest")
RESULT_COLUMNS = (
    "seeds",
    *Score._fields,
    *(f"clean_{name}" for name in Score._fields),
    "step",
    "flop",
    *OF_ORIGIN,
    "test_data",
    "test_fingerprint",
    "pretraining_seeds",
    "std_over",
    "input_size",
    "leaks",
    "known_flop",
    "model",
)
NOT_CHECKED = r"$^\dagger$"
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


def _each_once(values: Iterable[object]) -> object:
    """The runs of a column mostly agree."""
    distinct = list(dict.fromkeys(str(value) for value in values if value is not None))
    return " | ".join(distinct)


def _result_cells(cell: Cell, model: str) -> list[object]:
    origins = [result.origin for result in cell.results]
    tests = [result.splits["test"] for result in cell.results if "test" in result.splits]
    cells = [_each_once(result.seeds for result in cell.results), *cell.score]
    cells += cell.clean or [None] * len(Score._fields)
    cells += [origins[0].step, origins[0].total_flop or "unknown"]
    cells += [_each_once(getattr(origin, name) for origin in origins) for name in OF_ORIGIN]
    cells += [_each_once(test.data for test in tests), _each_once(test.fingerprint for test in tests)]
    return [
        *cells,
        len(cell.results),
        cell.seeds if cell.score.std else None,
        cell.size,
        cell.leaks,
        origins[0].flop or None,
        model,
    ]


def csv_rows(columns: Sequence[Column]) -> list[list[object]]:
    rows: list[list[object]] = [["run", "protocol", "setting", "task", "status", "metric", *RESULT_COLUMNS]]
    for column, line in product(columns, lines_of(columns)):
        cell = column.cell(line)
        figures = _result_cells(cell, column.model) if cell.results else [None] * len(RESULT_COLUMNS)
        rows.append([column.name, line.protocol, line.setting, line.task, cell.status, line.metric, *figures])
    return rows


def _escaped(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))


def _usual_seeds(column: Column, lines: Sequence[Line]) -> str:
    """What the spreads of a column are over, unless a cell says otherwise."""
    if len(column.runs) > 1:
        return f"{len(column.runs)} pretraining seeds"
    counts = Counter(cell.seeds for cell in map(column.cell, lines) if cell.results and cell.score.std)
    return max(counts, key=counts.__getitem__, default="")


def _latex_cell(column: Column, line: Line, usual_seeds: str) -> str:
    cell = column.cell(line)
    if not cell.results:
        return cell.status
    text = cell.score.percent(r" $\pm$ ")
    if cell.clean is None:
        text += NOT_CHECKED
    elif cell.clean.n < cell.score.n:
        text += f" ({100 * cell.clean.mean:.2f})"
    exceptions = [f"{cell.size} px"] if cell.size and cell.size != column.usual_size else []
    if cell.seeds != usual_seeds and (cell.score.std or cell.runs > 1):
        exceptions.append(cell.seeds)
    return text + (r" {\scriptsize " + ", ".join(exceptions) + "}" if exceptions else "")


def _latex_row(*cells: object) -> str:
    return " & ".join(map(str, cells)) + r" \\"


def _latex_notes(cells: Sequence[Cell]) -> list[str]:
    notes = [r"Scores are in per cent, on $n$ test images. $\pm$ is one standard deviation."]
    found = {cell.leaks for cell in cells}
    if "not checked" in found:
        notes.append(f"{NOT_CHECKED}Leaks not checked: the pretraining data may hold copies of test images.")
    if "some leaked" in found:
        notes.append("In brackets: the score on those test images that have no copy in the pretraining data.")
    if "all clean" in found:
        notes.append("Where there is no mark, the pretraining data was checked and holds no copy of a test image.")
    return notes


def latex(columns: Sequence[Column]) -> str:
    """Returns a table that needs booktabs."""
    lines = lines_of(columns)
    usual_seeds = [_usual_seeds(column, lines) for column in columns]
    rows, scored = [], []
    for line in lines:
        cells = [cell for column in columns if (cell := column.cell(line)).results]
        counts = "/".join(dict.fromkeys(str(cell.score.n) for cell in cells))
        figures = [_latex_cell(column, line, seeds) for column, seeds in zip(columns, usual_seeds)]
        rows.append(_latex_row(*map(_escaped, (line.task, line.method, line.metric_name)), counts, *figures))
        scored += cells
    models = [f"{_escaped(column.name)}: {_escaped(column.model)}" for column in columns if column.model != "unknown"]
    across = r"\multicolumn{" + str(4 + len(columns)) + "}{l}"
    text = [
        r"\begin{tabular}{lllr" + "r" * len(columns) + "}",
        r"\toprule",
        _latex_row("Task", "Protocol", "Metric", "$n$", *(_escaped(column.name) for column in columns)),
        r"\midrule",
        *rows,
        r"\midrule",
        _latex_row(r"$\pm$ is over", "", "", "", *usual_seeds),
        _latex_row("Input size", "pixels", "", "", *(column.usual_size or "unknown" for column in columns)),
        _latex_row("Pretraining compute", "FLOP", "", "", *(column.compute for column in columns)),
        r"\bottomrule",
        *(_latex_row(across + r"{\footnotesize " + note + "}") for note in [*_latex_notes(scored), *models]),
        r"\end{tabular}",
    ]
    return "\n".join(text) + "\n"
