"""`swinvit report`: one page that compares runs, with its table beside it as CSV and LaTeX and its plots as PNG."""

import glob
from collections.abc import Sequence
from pathlib import Path

from swinvit.errors import UserError
from swinvit.files import write_csv, write_text
from swinvit.outputs import Format, Output
from swinvit.report.exports import csv_rows, latex
from swinvit.report.html import data_url, has_title, pictures_in, png, write_page
from swinvit.report.plots import figures
from swinvit.report.reading import read_runs
from swinvit.report.table import Column, columns_of, lines_of, varied_settings

TITLE = "Transfer results"
PLOTS = ("setting", "compute", "steps", "validation")


def _output(page: Path) -> Output:
    plots = [page.with_name(f"{page.stem}-{name}.png") for name in PLOTS]
    csv = page.with_suffix(".csv")
    tex = page.with_suffix(".tex")

    def recognise(folder: Path) -> list[str]:
        if not has_title(page, TITLE):
            return []
        marks = {csv: "run,protocol,setting,task,status,", tex: "Pretraining compute & FLOP"}
        tables = [path.name for path in marks if path.exists() and marks[path] in path.read_text(errors="replace")]
        return [page.name, *tables, *pictures_in(page, plots)]

    names = tuple(glob.escape(path.name) for path in (page, csv, tex, *plots))
    return Output(page.parent, Format("report", names, recognise=recognise))


def write_report(paths: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is the page itself. End its name in .html.")
    output = _output(out)
    columns = columns_of(read_runs(paths))
    with output.replacing() as new:
        _write_files(columns, new / out.name)


def _write_files(columns: Sequence[Column], out: Path) -> None:
    plots = []
    for name, caption, figure in figures(columns):
        picture = png(figure)
        out.with_name(f"{out.stem}-{name}.png").write_bytes(picture)
        plots.append((caption, data_url(picture)))
    write_csv(out.with_suffix(".csv"), csv_rows(columns))
    write_text(out.with_suffix(".tex"), latex(columns))
    write_page(
        out,
        "results.html",
        title=TITLE,
        columns=columns,
        lines=lines_of(columns),
        plots=plots,
        varied=varied_settings(columns),
    )
