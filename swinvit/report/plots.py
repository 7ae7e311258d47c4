"""Transfer accuracy against whichever setting the runs differ in, against compute and steps; and validation curves."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from swinvit.report.gathering import Entry
from swinvit.report.table import Line, Run, line_of, lines_of

MAX_PANELS = 12
COLUMNS = 3
MAX_LEGEND_COLUMNS = 4
HEADLINE_SHOTS = 10  # as in the ViT paper's plots
COLOURS = 10  # in matplotlib's cycle; further curves change their marker
MARKERS = "os^D"
LABEL_PREFIX = " "  # or matplotlib would hide a name that begins with an underscore

Draw = Callable[[Axes], None]


class Point(NamedTuple):
    x: float | str
    mean: float | None
    std: float | None

    @classmethod
    def of(cls, x: float | str, entry: Entry) -> "Point":
        return cls(x, entry["mean"], entry["std"])


class Plot(NamedTuple):
    name: str  # of its file
    caption: str
    figure: Figure


def _text(value: object) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def _from_headline_shots(line: Line) -> int:
    if not line.setting.endswith("-shot"):
        return 0
    shots = int(line.setting.split("-")[0])
    return abs(shots - HEADLINE_SHOTS)


def _headline_lines(runs: Sequence[Run]) -> list[Line]:
    """Returns one line for each protocol and task that has a result, and of VTAB only the means."""
    scored = {line_of(entry) for run in runs for entry in run.entries}
    best: dict[tuple[str, str], Line] = {}
    for line in sorted(lines_of(runs), key=_from_headline_shots):
        if line in scored:
            best.setdefault((line.protocol, line.task), line)
    lines = [line for line in best.values() if line.protocol != "vtab" or line.task.startswith("VTAB")]
    return lines[:MAX_PANELS]


def _panels(titled: dict[str, Draw], x_label: str) -> Figure:
    columns = min(COLUMNS, len(titled))
    rows = math.ceil(len(titled) / COLUMNS)
    figure = Figure(figsize=(max(5.5, 3.6 * columns), 3.0 * rows + 0.6), layout="constrained")
    legend: dict[str, Any] = {}  # matplotlib takes error bars as handles, though its annotations do not
    for number, (title, draw) in enumerate(titled.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        draw(axes)
        axes.set(title=_text(title), xlabel=x_label, ylabel="accuracy (%)")
        axes.grid(alpha=0.3)
        for curve in axes.containers:
            label = str(curve.get_label())
            if label.startswith(LABEL_PREFIX):
                legend[label.removeprefix(LABEL_PREFIX)] = curve
    if legend:
        legend_columns = min(MAX_LEGEND_COLUMNS, len(legend))
        figure.legend(
            list(legend.values()), list(legend), loc="outside lower center", ncols=legend_columns, frameon=False
        )
    return figure


def _draw_points(
    axes: Axes, points: Sequence[Point], style: str, colour: str | None = None, label: str | None = None
) -> None:
    means = [100 * (point.mean or 0) for point in points]
    spreads = [100 * (point.std or 0) for point in points]
    axes.errorbar([point.x for point in points], means, spreads, fmt=style, capsize=3, color=colour, label=label)


def _left_to_right(points: Sequence[Point]) -> list[Point]:
    return sorted(points, key=lambda point: point.x)


def _curves(axes: Axes, series: dict[str, list[Point]]) -> None:
    for number, (name, points) in enumerate(series.items()):
        if points:
            cycles, colour = divmod(number, COLOURS)
            marker = MARKERS[cycles % len(MARKERS)]
            label = LABEL_PREFIX + _text(name)
            _draw_points(axes, _left_to_right(points), f"{marker}-", f"C{colour}", label)


def log_axis(axes: Axes) -> None:
    """Makes x logarithmic, with labels short enough not to collide on a narrow range."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x < 1e6 else f"{x:.3g}".replace("+", ""))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _title(line: Line) -> str:
    protocol = "" if line.protocol == "fewshot" else line.protocol  # its setting says so already
    return " ".join(f"{line.task}, {line.setting} {protocol}".split())


def _family(run: Run) -> str:
    """Returns the kind of model, such as "vit", for a run from scratch, and otherwise the run's own name."""
    if not run.settings or run.settings["model.init"]:
        return run.name
    return run.settings["model.name"].removeprefix("timm:").partition("_")[0]


def _progress_of(run: Run, line: Line, measure: Literal["flop", "step"]) -> list[Point]:
    points = []
    for entry in run.entries:
        x = getattr(entry["origin"], measure)
        if x and line_of(entry) == line:
            points.append(Point.of(float(x), entry))
    return points


def _against_progress(measure: Literal["flop", "step"], runs: Sequence[Run], line: Line, axes: Axes) -> None:
    by_run = {run.name: _progress_of(run, line, measure) for run in runs}
    by_family: dict[str, list[Point]] = {}
    for run in runs:
        by_family.setdefault(_family(run), []).extend(by_run[run.name])
    is_scaling_study = 1 < len(by_family) < len(runs) and all(len(points) <= 1 for points in by_run.values())
    _curves(axes, by_family if is_scaling_study else by_run)
    if measure == "flop":
        log_axis(axes)


def _against_setting(key: str, runs: Sequence[Run], line: Line, axes: Axes) -> None:
    found = []
    for run in runs:
        entry = run.at(line)
        if run.settings and entry:
            found.append((run, entry))
    if key == "data.fraction":
        points = [Point.of(run.origin.samples or 0, entry) for run, entry in found]
        _draw_points(axes, _left_to_right(points), "o-")
        log_axis(axes)
    else:
        points = [Point.of(_text(run.settings.get(key)), entry) for run, entry in found]
        _draw_points(axes, points, "o")
        axes.margins(x=0.2)


def varied_settings(runs: Sequence[Run]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    if not known:
        return []
    varied = []
    for key in known[0]:
        values = {str(settings.get(key)) for settings in known}
        if len(values) > 1:
            varied.append(key)
    return varied


def _transfer_plots(runs: Sequence[Run]) -> Iterator[Plot]:
    lines = _headline_lines(runs)
    if not lines:
        return

    def plot(name: str, x_label: str, draw: Callable[[Sequence[Run], Line, Axes], None]) -> Plot:
        panels: dict[str, Draw] = {_title(line): partial(draw, runs, line) for line in lines}
        return Plot(name, f"Transfer accuracy against {x_label}", _panels(panels, x_label))

    varied = [key for key in varied_settings(runs) if key != "train.seed"]
    if len(varied) == 1:
        (key,) = varied
        x_label = "pretraining images" if key == "data.fraction" else key
        yield plot("setting", x_label, partial(_against_setting, key))
    if any(run.origin.step for run in runs):
        yield plot("compute", "pretraining compute (FLOP)", partial(_against_progress, "flop"))
        yield plot("steps", "pretraining steps", partial(_against_progress, "step"))


def _validation_plot(runs: Sequence[Run]) -> Plot:
    series = {}
    for run in runs:
        series[run.name] = [Point(float(step), top1, None) for step, top1 in run.validation]
    figure = _panels({"validation top-1": partial(_curves, series=series)}, "pretraining steps")
    return Plot("validation", "Validation accuracy during pretraining", figure)


def figures(runs: Sequence[Run]) -> Iterator[Plot]:
    """Yields each plot that the runs allow. Bars show one standard deviation over the evaluation's seeds."""
    yield from _transfer_plots(runs)
    if any(len(run.validation) > 1 for run in runs):
        yield _validation_plot(runs)
