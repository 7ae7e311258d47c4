"""What several commands share."""

import json
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from swinvit.processes import StopSignals

Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Procs = Annotated[int, typer.Option(min=1, help="Ranks to start on this machine, one for each GPU.")]
Ema = Annotated[bool, typer.Option("--ema", help="Use the moving average of the weights.")]
OwnModel = Annotated[
    str | None, typer.Option(metavar="FILE.PY:NAME", help="The code of weights that have a model of your own.")
]
Weights = Annotated[str, typer.Argument(help="A run folder, a checkpoint, an export, or hf:<repo>.")]
Data = Annotated[
    str, typer.Argument(help="A packed folder, a shard pattern, a folder of images, or a path,label list.")
]
RecipeName = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value, such as optim.lr=1e-3.")]
ImageField = Annotated[str | None, typer.Option(help="The member or column that is each sample's image.")]
LabelField = Annotated[
    str | None, typer.Option(help="The member, .json field or column that holds the label; `none` for none.")
]
CaptionField = Annotated[
    str | None, typer.Option(help="The member, .json field or column that holds the caption; `none` for none.")
]
ValueRange = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="BLACK WHITE", help="For images of more than 8 bits: the values that are black and white."),
]
Part = Annotated[
    str | None, typer.Option(metavar="I/N", help="Do only share I of N, from 0, as one task of a job array.")
]


def show(facts: dict[str, Any], as_json: bool, lines: list[str] | None = None) -> None:
    """Prints a command's result on rank 0. For a person that is `lines`, or else a line for each fact."""
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print(json.dumps(facts, indent=1))
    else:
        print("\n".join(lines or aligned(facts)))


def aligned(facts: dict[str, Any]) -> list[str]:
    """Returns `name  value` lines, leaving out what is empty."""
    shown = {name.replace("_", " "): value for name, value in facts.items() if value not in (None, [], {})}
    width = max(map(len, shown), default=0)
    return [f"{name:{width}}  {_text(value, width + 2)}" for name, value in shown.items()]


def _text(value: Any, indent: int) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(item, indent)}" for name, item in value.items() if item is not None)
    if isinstance(value, list):
        return ("\n" + " " * indent).join(_text(item, indent) for item in value)
    if isinstance(value, bool | str):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if 1000 <= value < 1e12:  # easier to read in full than with an exponent
        return f"{value:,.0f}"
    return f"{value:.4g}"


def on_ranks(procs: int) -> None:
    """Returns where this process is to do the work. Otherwise it runs the same command on `procs` ranks and exits."""
    from swinvit.processes import run_ranks

    if procs > 1 and "RANK" not in os.environ:
        raise typer.Exit(run_ranks([sys.executable, "-m", "swinvit", *sys.argv[1:]], procs))


def table(rows: list[dict[str, Any]]) -> list[str]:
    """Returns the lines of a table whose headings are the first row's keys."""
    if not rows:
        return []
    cells = [list(rows[0])]
    for row in rows:
        cells.append([_text(value, indent=0) for value in row.values()])
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = []
    for texts in cells:
        padded = [text.ljust(width) for text, width in zip(texts, widths)]
        lines.append("  ".join(padded).rstrip())
    return lines


def on_leader[T](work: Callable[[], T]) -> T:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return work()
    from swinvit.parallel.ranks import join

    return join().on_leader(work)


@cache
def catch_stop_signals() -> "StopSignals":
    """Starts noting stop signals. Call it before the slow imports, so that an early signal is not fatal."""
    from swinvit.processes import StopSignals

    signals = StopSignals()
    signals.install()
    return signals
