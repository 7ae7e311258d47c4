"""`swinvit report`: one page that compares runs, with its table beside it as CSV and LaTeX and its plots as PNG."""

from collections.abc import Sequence
from pathlib import Path

from swinvit.errors import UserError
from swinvit.files import atomic, write_csv, write_text
from swinvit.report import table
from swinvit.report.html import data_url, png, write_page
from swinvit.report.plots import figures, varied_settings


def write_report(paths: Sequence[Path], out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is the page itself. End its name in .html.")
    runs, plots = table.read_runs(paths), []
    for name, caption, figure in figures(runs):
        with atomic(out.with_name(f"{out.stem}-{name}.png")) as partial:
            partial.write_bytes(picture := png(figure))
        plots.append((caption, data_url(picture)))
    write_csv(out.with_suffix(".csv"), table.csv_rows(runs))
    write_text(out.with_suffix(".tex"), table.latex(runs))
    lines, varied = table.lines_of(runs), varied_settings(runs)
    write_page(
        out,
        "results.html",
        title="Transfer results",
        runs=runs,
        lines=lines,
        plots=plots,
        varied=varied,
        percent=table.percent,
    )
