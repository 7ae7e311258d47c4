"""Transfer accuracy against steps, against compute, and against whichever setting the runs differ in."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from matplotlib.figure import Figure

from swinvit.report.table import Line, Run, line_of, lines_of

MAX_PANELS, COLUMNS = 12, 3


def _text(value: object) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def _headline_lines(runs: Sequence[Run]) -> list[Line]:
    """Of the few-shot settings only the one nearest ten shots, as in the ViT paper's plots."""
    best: dict[tuple[str, str], Line] = {}
    for line in sorted(
        lines_of(runs),
        key=lambda line: abs(int(line.setting.split("-")[0]) - 10) if line.setting.endswith("-shot") else 0,
    ):
        if any(line_of(entry) == line for run in runs for entry in run.entries):
            best.setdefault((line.protocol, line.task), line)
    return [line for line in best.values() if line.protocol != "vtab" or line.task.startswith("VTAB")][:MAX_PANELS]


def _panels(lines: list[Line], label: str, draw: Callable[[Any, Line], None]) -> Figure:
    columns, rows = min(COLUMNS, len(lines)), -(-len(lines) // COLUMNS)
    figure = Figure(figsize=(max(5.5, 3.6 * columns), 3.0 * rows + 0.6), layout="constrained")
    legend: dict[str, Any] = {}
    for number, line in enumerate(lines, 1):
        axes: Any = figure.add_subplot(rows, columns, number)
        draw(axes, line)
        axes.set(title=_text(f"{line.task}, {line.setting} {line.protocol}"), xlabel=label, ylabel="accuracy (%)")
        axes.grid(alpha=0.3)
        legend |= {artist.get_label()[1:]: artist for artist in axes.containers if artist.get_label().startswith(" ")}
    if legend:
        place: Any = "outside lower center"
        figure.legend(list(legend.values()), list(legend), loc=place, ncols=min(4, len(legend)), frameon=False)
    return figure


def _points(axes: Any, xs: Sequence[Any], entries: Sequence[dict[str, Any]], style: str, **options: Any) -> None:
    means, spreads = [100 * entry["mean"] for entry in entries], [100 * (entry["std"] or 0) for entry in entries]
    axes.errorbar(xs, means, spreads, fmt=style, capsize=3, **options)


def _curves(runs: Sequence[Run], key: str) -> Callable[[Any, Line], None]:
    def draw(axes: Any, line: Line) -> None:
        for number, run in enumerate(runs):
            entries = sorted(
                (e for e in run.entries if line_of(e) == line and e["origin"].get(key)), key=lambda e: e["origin"][key]
            )
            if entries:
                style = "os^D"[number // 10 % 4] + "-"
                _points(
                    axes,
                    [float(e["origin"][key]) for e in entries],
                    entries,
                    style,
                    color=f"C{number % 10}",
                    label=f" {_text(run.name)}",
                )
        axes.set_xscale("log" if key == "flop" else "linear")

    return draw


def varied_settings(runs: Sequence[Run]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    return [key for key in (known[0] if known else ()) if len({str(settings.get(key)) for settings in known}) > 1]


def figures(runs: Sequence[Run]) -> Iterator[tuple[str, str, Figure]]:
    """(file name, caption, figure). Bars show one standard deviation over the evaluation's seeds."""
    lines = _headline_lines(runs)
    if lines and any(run.origin.get("step") for run in runs):
        yield (
            "steps",
            "Transfer accuracy against pretraining steps",
            _panels(lines, "pretraining steps", _curves(runs, "step")),
        )
        yield (
            "compute",
            "Transfer accuracy against pretraining compute",
            _panels(lines, "pretraining compute (FLOP)", _curves(runs, "flop")),
        )
    varied = [key for key in varied_settings(runs) if key != "train.seed"]
    if lines and len(varied) == 1:
        by_size = varied == ["data.fraction"]

        def draw(axes: Any, line: Line) -> None:
            found = [
                (run.origin["samples"] if by_size else _text(run.settings[varied[0]]), entry)
                for run in runs
                if run.settings and (entry := run.at(line))
            ]
            if found:
                xs, entries = zip(*(sorted(found, key=lambda point: point[0]) if by_size else found))
                _points(axes, xs, entries, "o-" if by_size else "o")
            axes.set_xscale("log") if by_size else axes.margins(x=0.2)

        label = "pretraining images" if by_size else varied[0]
        yield "setting", f"Transfer accuracy against {label}", _panels(lines, label, draw)
