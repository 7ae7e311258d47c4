"""Transfer accuracy against whichever setting the runs differ in, against compute and steps; and validation curves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from swinvit.report.table import Entry, Line, Run, line_of, lines_of

MAX_PANELS, COLUMNS = 12, 3
Draw = Callable[[Any], None]


def _text(value: object) -> str:
    return str(value).replace("$", r"\$")  # or matplotlib would read it as mathematics


def _headline_lines(runs: Sequence[Run]) -> list[Line]:
    """Of the few-shot settings only the one nearest ten shots, as in the ViT paper's plots."""

    def from_ten_shots(line: Line) -> int:
        return abs(int(line.setting.split("-")[0]) - 10) if line.setting.endswith("-shot") else 0

    best: dict[tuple[str, str], Line] = {}
    for line in sorted(lines_of(runs), key=from_ten_shots):
        if any(line_of(entry) == line for run in runs for entry in run.entries):
            best.setdefault((line.protocol, line.task), line)
    return [line for line in best.values() if line.protocol != "vtab" or line.task.startswith("VTAB")][:MAX_PANELS]


def _panels(titled: dict[str, Draw], label: str) -> Figure:
    columns, rows = min(COLUMNS, len(titled)), -(-len(titled) // COLUMNS)
    figure = Figure(figsize=(max(5.5, 3.6 * columns), 3.0 * rows + 0.6), layout="constrained")
    legend: dict[str, Any] = {}
    for number, (title, draw) in enumerate(titled.items(), 1):
        axes: Any = figure.add_subplot(rows, columns, number)
        draw(axes)
        axes.set(title=_text(title), xlabel=label, ylabel="accuracy (%)")
        axes.grid(alpha=0.3)
        legend |= {artist.get_label()[1:]: artist for artist in axes.containers if artist.get_label().startswith(" ")}
    if legend:
        place: Any = "outside lower center"
        figure.legend(list(legend.values()), list(legend), loc=place, ncols=min(4, len(legend)), frameon=False)
    return figure


def _points(axes: Any, points: Sequence[tuple[Any, Entry]], style: str, **options: Any) -> None:
    means, spreads = ([100 * (entry[name] or 0) for _, entry in points] for name in ("mean", "std"))
    axes.errorbar([x for x, _ in points], means, spreads, fmt=style, capsize=3, **options)


def _curves(axes: Any, series: dict[str, list[tuple[float, Entry]]]) -> None:
    for number, (name, points) in enumerate(series.items()):
        if points:
            style, ordered = "os^D"[number // 10 % 4] + "-", sorted(points, key=lambda point: point[0])
            # With a space in front, or matplotlib would hide a name that begins with an underscore.
            _points(axes, ordered, style, color=f"C{number % 10}", label=f" {_text(name)}")


def log_axis(axes: Any) -> None:
    """With labels short enough not to collide on a narrow range."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x < 1e6 else f"{x:.3g}".replace("+", ""))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())


def _title(line: Line) -> str:
    protocol = "" if line.protocol == "fewshot" else line.protocol  # its setting says so already
    return " ".join(f"{line.task}, {line.setting} {protocol}".split())


def _family(run: Run) -> str:
    own = run.settings and not run.settings["model.init"]
    return run.settings["model.name"].removeprefix("timm:").partition("_")[0] if own else run.name


def _against(key: str, runs: Sequence[Run], line: Line, axes: Any) -> None:
    series = {
        run.name: [
            (float(getattr(e["origin"], key)), e)
            for e in run.entries
            if line_of(e) == line and getattr(e["origin"], key)
        ]
        for run in runs
    }
    families = {family: [run for run in runs if _family(run) == family] for family in map(_family, runs)}
    if 1 < len(families) < len(runs) and all(len(points) <= 1 for points in series.values()):
        # A scaling study: one curve for each kind of model, through its runs.
        series = {family: [p for run in own for p in series[run.name]] for family, own in families.items()}
    _curves(axes, series)
    if key == "flop":
        log_axis(axes)


def _against_setting(key: str, runs: Sequence[Run], line: Line, axes: Any) -> None:
    found = [(run, entry) for run in runs if run.settings and (entry := run.at(line))]
    if key == "data.fraction":
        _points(axes, sorted(((run.origin.samples or 0, e) for run, e in found), key=lambda point: point[0]), "o-")
        log_axis(axes)
    else:
        _points(axes, [(_text(run.settings.get(key)), entry) for run, entry in found], "o")
        axes.margins(x=0.2)


def varied_settings(runs: Sequence[Run]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    return [key for key in (known[0] if known else ()) if len({str(settings.get(key)) for settings in known}) > 1]


def figures(runs: Sequence[Run]) -> Iterator[tuple[str, str, Figure]]:
    """(file name, caption, figure). Bars show one standard deviation over the evaluation's seeds."""
    lines, varied = _headline_lines(runs), [key for key in varied_settings(runs) if key != "train.seed"]
    plots = []
    if len(varied) == 1:
        label = "pretraining images" if varied == ["data.fraction"] else varied[0]
        plots.append(("setting", label, partial(_against_setting, varied[0])))
    if any(run.origin.step for run in runs):
        plots.append(("compute", "pretraining compute (FLOP)", partial(_against, "flop")))
        plots.append(("steps", "pretraining steps", partial(_against, "step")))
    for name, label, draw in plots if lines else ():
        panels: dict[str, Draw] = {_title(line): partial(draw, runs, line) for line in lines}
        yield name, f"Transfer accuracy against {label}", _panels(panels, label)
    if any(len(run.validation) > 1 for run in runs):
        series = {run.name: [(float(s), {"mean": top1, "std": None}) for s, top1 in run.validation] for run in runs}
        figure = _panels({"validation top-1": partial(_curves, series=series)}, "pretraining steps")
        yield "validation", "Validation accuracy during pretraining", figure
