"""Transfer accuracy against whichever setting the runs differ in, against compute and steps; and validation curves."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from swinvit.report.reading import Run
from swinvit.report.table import Column, lines_of, varied_settings
from swinvit.runs.results import Line, Score

MAX_PANELS = 12
COLUMNS = 3
TITLE_WIDTH = 36
MAX_LEGEND_COLUMNS = 4
HEADLINE_SHOTS = 10  # as in the ViT paper's plots
COLOURS = 10  # in matplotlib's cycle; further curves change their marker
MARKERS = "os^D"
LABEL_PREFIX = " "  # or matplotlib would hide a name that begins with an underscore

Draw = Callable[[Axes], None]
Measure = Literal["total_flop", "step"]


class Point(NamedTuple):
    x: float | str
    mean: float | None
    std: float | None

    @classmethod
    def of(cls, x: float | str, score: Score) -> "Point":
        return cls(x, score.mean, score.std)


class Series(NamedTuple):
    """What has one colour and one name in the legend."""

    curves: list[list[Point]]  # one for each seed
    level: float | None = None  # of a baseline, which has no place on the x axis


class Plot(NamedTuple):
    name: str  # of its file
    caption: str
    figure: Figure


def _text(value: object) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def _from_headline_shots(line: Line) -> int:
    shots, is_fewshot, _ = line.setting.partition("-shot")
    return abs(int(shots) - HEADLINE_SHOTS) if is_fewshot and shots.isdecimal() else 0


def _headline_lines(columns: Sequence[Column]) -> list[Line]:
    """Returns one line for each protocol and task that has a result, and of VTAB only the means."""
    scored = {result.line for column in columns for run in column.runs for result in run.results}
    best: dict[tuple[str, str], Line] = {}
    for line in sorted(lines_of(columns), key=_from_headline_shots):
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
        axes.set(title=_text(textwrap.fill(title, TITLE_WIDTH)), xlabel=x_label, ylabel="score (%)")
        axes.grid(alpha=0.3)
        drawn: list[Any] = [*axes.containers, *axes.lines]
        for curve in drawn:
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


def _curves(axes: Axes, by_name: dict[str, Series]) -> None:
    for number, (name, series) in enumerate(by_name.items()):
        cycles, colour = divmod(number, COLOURS)
        marker = MARKERS[cycles % len(MARKERS)]
        label = LABEL_PREFIX + _text(name)
        if series.level is not None:
            axes.axhline(100 * series.level, color=f"C{colour}", linestyle="--", label=label)
        for points in filter(None, series.curves):
            _draw_points(axes, _left_to_right(points), f"{marker}-", f"C{colour}", label)


def log_axis(axes: Axes) -> None:
    """Makes x logarithmic, with labels short enough not to collide on a narrow range."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    if high < 10 * low:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3))
    else:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x < 1e6 else f"{x:.3g}".replace("+", ""))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _title(line: Line) -> str:
    protocol = "" if line.protocol == "fewshot" else line.protocol  # its setting says so already
    return " ".join(f"{line.task}, {line.setting} {protocol}".split())


def _family(column: Column) -> str:
    """Returns the kind of model, such as "vit", for a run from scratch, and otherwise the column's own name."""
    settings = column.first.settings
    if not settings or settings["model.init"]:
        return column.name
    return settings["model.name"].removeprefix("timm:").partition("_")[0]


def _progress_of(run: Run, line: Line, measure: Measure) -> list[Point]:
    placed = [(getattr(result.origin, measure), result.score) for result in run.results if result.line == line]
    return [Point.of(float(x), score) for x, score in placed if x]


def _series_of(column: Column, line: Line, measure: Measure) -> Series:
    curves = [_progress_of(run, line, measure) for run in column.runs]
    cell = column.cell(line)
    return Series(curves, cell.score.mean if cell.results and not any(curves) else None)


def _against_progress(measure: Measure, columns: Sequence[Column], line: Line, axes: Axes) -> None:
    by_name = {column.name: _series_of(column, line, measure) for column in columns}
    placed = [column for column in columns if any(by_name[column.name].curves) and column.cell(line).results]
    has_one_point_each = all(len(points) <= 1 for series in by_name.values() for points in series.curves)
    if has_one_point_each and 1 < len(set(map(_family, placed))) < len(placed):  # a scaling study
        by_family: dict[str, list[Point]] = {}
        for column in placed:
            del by_name[column.name]
            point = Point.of(float(getattr(column.first.origin, measure)), column.cell(line).score)
            by_family.setdefault(_family(column), []).append(point)
        by_name = {family: Series([points]) for family, points in by_family.items()} | by_name
    _curves(axes, by_name)
    if measure == "total_flop" and placed:
        log_axis(axes)


def _against_setting(key: str, columns: Sequence[Column], line: Line, axes: Axes) -> None:
    scores = [(column, cell.score) for column in columns if (cell := column.cell(line)).results]
    found = [(column.first, score) for column, score in scores if column.first.settings]
    if key == "data.fraction":
        points = [Point.of(run.origin.samples or 0, score) for run, score in found]
        _draw_points(axes, _left_to_right(points), "o-", "black")
        log_axis(axes)
    else:
        _draw_points(axes, [Point.of(_text(run.settings.get(key)), score) for run, score in found], "o", "black")
        axes.margins(x=0.2)
    _curves(axes, {column.name: Series([], score.mean) for column, score in scores if not column.first.settings})


def _transfer_plots(columns: Sequence[Column]) -> Iterator[Plot]:
    lines = _headline_lines(columns)
    if not lines:
        return

    def plot(name: str, x_label: str, draw: Callable[[Sequence[Column], Line, Axes], None]) -> Plot:
        panels: dict[str, Draw] = {_title(line): partial(draw, columns, line) for line in lines}
        return Plot(name, f"Transfer accuracy against {x_label}", _panels(panels, x_label))

    varied = varied_settings(columns)
    if len(varied) == 1:
        (key,) = varied
        x_label = "pretraining images" if key == "data.fraction" else key
        yield plot("setting", x_label, partial(_against_setting, key))
    if any(column.first.origin.total_flop for column in columns):
        yield plot("compute", "pretraining compute (FLOP)", partial(_against_progress, "total_flop"))
    if any(column.first.origin.step for column in columns):
        yield plot("steps", "pretraining steps", partial(_against_progress, "step"))


def _validation_plot(columns: Sequence[Column]) -> Plot:
    by_name = {}
    for column in columns:
        curves = [[Point(float(step), top1, None) for step, top1 in run.validation] for run in column.runs]
        by_name[column.name] = Series(curves)
    figure = _panels({"validation top-1": partial(_curves, by_name=by_name)}, "pretraining steps")
    return Plot("validation", "Validation accuracy during pretraining", figure)


def figures(columns: Sequence[Column]) -> Iterator[Plot]:
    """Yields each plot that the runs allow."""
    yield from _transfer_plots(columns)
    if any(len(column.first.validation) > 1 for column in columns):
        yield _validation_plot(columns)
