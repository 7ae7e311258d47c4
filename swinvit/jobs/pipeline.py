"""A pipeline file: swinvit commands, what each waits for, and sweeps over recipe keys."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from swinvit.errors import UserError, nearest
from swinvit.jobs.command import Command, Parser
from swinvit.recipe.documents import find_document, read_mapping
from swinvit.recipe.loading import explain
from swinvit.recipe.schema import Count, Section

MAX_SWEEP_POINTS = 1000
COMMANDS = (
    "pack",
    "index",
    "audit",
    "dedup",
    "plan",
    "pretrain",
    "transfer",
    "transfer-due",
    "evaluate",
    "predict",
    "embed",
    "export",
    "inspect",
    "report",
)
_VARIABLE = re.compile(r"(?<!\$)\{([a-zA-Z_]\w*)\}")  # {name}, but not the environment's ${name}

Words = str | list[str]
Variables = dict[str, Words | None]
Sweep = dict[str, list[Any]] | list[dict[str, Any]]  # a grid, or the points one by one
_Copies = dict[str | None, str]  # a stage's name at each point of the sweep, or under None if it runs once


class _Stage(Section):
    """A stage as the file gives it."""

    command: Words
    after: Words | None = None  # the stage above it, if unset
    each: bool = False  # once for each point of the sweep
    parts: Count = 0
    sbatch: Words = []  # noqa: RUF012


class _Pipeline(Section):
    variables: Variables = {}  # noqa: RUF012
    sweep: Sweep = {}  # noqa: RUF012
    stages: dict[str, _Stage]


@dataclass(frozen=True)
class PipelineStage:
    """One command to run, with its variables filled in. A stage that follows the sweep gives one for each point."""

    name: str
    command: Command
    after: list[str] = field(default_factory=list)  # the names of the stages that it waits for
    parts: int = 0  # the tasks of its Slurm arrays, or 0 for a single job
    sbatch: list[str] = field(default_factory=list)


def _words(value: Words | None) -> list[str]:
    if isinstance(value, str):
        return value.split()
    return value or []


def _values_of(name: str, variables: Variables, source: Path) -> list[str]:
    if name not in variables:
        raise UserError(f"{source} uses {{{name}}}, which is not among its variables. {nearest(name, variables)}")
    value = variables[name]
    if value is None:
        raise UserError(f"{source} needs a value for {name}. Pass {name}=<value>.")
    return [value] if isinstance(value, str) else value


def _substitute(word: str, values: dict[str, str]) -> str:
    return _VARIABLE.sub(lambda match: values[match[1]], word)


def _fill(words: list[str], variables: Variables, source: Path) -> list[str]:
    """Words are split before variables go in, so a value with spaces stays one argument. A list repeats its word."""
    filled = []
    for word in words:
        choices = {name: _values_of(name, variables, source) for name in _VARIABLE.findall(word)}
        for values in product(*choices.values()):
            filled.append(_substitute(word, dict(zip(choices, values))))
    return filled


def _grid_points(grid: dict[str, list[Any]]) -> list[dict[str, Any]]:
    if math.prod(map(len, grid.values())) > MAX_SWEEP_POINTS:
        raise UserError(f"The sweep has more than the limit of {MAX_SWEEP_POINTS} points.")
    return [dict(zip(grid, values)) for values in product(*grid.values())]


def _with_given_values(sweep: Sweep, assignments: Sequence[str]) -> tuple[Sweep, list[str]]:
    """An assignment to a key of the grid replaces that key's values. Returns the other assignments too."""
    if not isinstance(sweep, dict):
        return sweep, list(assignments)
    given: dict[str, list[Any]] = {}
    others = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if equals and key in sweep:
            given.setdefault(key, []).append(value)
        else:
            others.append(assignment)
    return sweep | given, others


def _override(key: str, value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return f"{key}={text}"


def _points(sweep: Sweep) -> dict[str, dict[str, Any]]:
    """Returns each point's values by its name. A point without a `name` is called by its values."""
    listed = _grid_points(sweep) if isinstance(sweep, dict) else sweep
    points = {}
    for point in listed:
        title = point.get("name") or "-".join(str(value).removesuffix(".yaml") for value in point.values())
        name = re.sub(r"[^\w.+-]+", "_", str(title))
        if name in points:
            raise UserError(f"Two points of the sweep are called {name}. Give each a `name`.")
        points[name] = {key: value for key, value in point.items() if key != "name"}
    return points


def _variables(pipeline: _Pipeline, assignments: Sequence[str], path: Path) -> Variables:
    """Returns the file's variables, with the command line's `name=value` assignments in place of their defaults."""
    defaults: Variables = {"out": f"runs/{path.stem}", "settings": [], **pipeline.variables}
    given: dict[str, list[str]] = {}
    for assignment in assignments:
        variable, equals, value = assignment.partition("=")
        if not equals or variable not in defaults:
            raise UserError(f"{path} has no variable {variable}; write name=value. {nearest(variable, defaults)}")
        given.setdefault(variable, []).append(value)  # repeating a name makes a list
    return {**defaults, **given}


def _at_point(variables: Variables, points: dict[str, dict[str, Any]], point: str | None) -> Variables:
    """Adds {point} and its values: recipe keys as overrides, and other names as variables.

    For a stage that runs once, {point} is the list of all points.
    """
    values = points.get(point or "", {})
    overrides = [_override(key, value) for key, value in values.items() if "." in key]
    own = {key: value if isinstance(value, list) else str(value) for key, value in values.items() if "." not in key}
    settings = [*_words(variables["settings"]), *overrides]
    return {**variables, **own, "point": list(points) if point is None else point, "settings": settings}


def _awaited_at(point: str | None, awaited: list[_Copies]) -> list[str]:
    """Returns the names of the copies to wait for. Between two stages that follow the sweep, points are paired."""
    names = []
    for copies in awaited:
        for their_point, name in copies.items():
            if point is None or their_point is None or their_point == point:
                names.append(name)
    return names


def load_pipeline(name: str, assignments: Sequence[str], parse: Parser) -> tuple[Path, list[PipelineStage]]:
    """Returns the pipeline's folder, which is its variable `out`, and its stages in order."""
    path = find_document(name, "pipelines")
    try:
        pipeline = _Pipeline.model_validate(read_mapping(path))
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error, depth=3)}") from None
    sweep, assignments = _with_given_values(pipeline.sweep, assignments)
    variables = _variables(pipeline, assignments, path)
    points = _points(sweep)
    used = {name for stage in pipeline.stages.values() for name in _VARIABLE.findall(str(stage.command))}
    if unused := [name for values in points.values() for name in values if "." not in name and name not in used]:
        raise UserError(
            f"{path} sweeps over {unused[0]}, which is no recipe key. Use it in a command as {{{unused[0]}}}."
        )
    out = Path(_fill(["{out}"], variables, path)[0])

    stages = []
    copies: dict[str, _Copies] = {}  # of the stages so far, by their titles in the file
    for title, stage in pipeline.stages.items():
        awaited_titles = list(copies)[-1:] if stage.after is None else _words(stage.after)
        for awaited_title in awaited_titles:
            if awaited_title not in copies:
                raise UserError(f"{path}: {title} comes after {awaited_title}, which is not a stage above it.")
        awaited = [copies[awaited_title] for awaited_title in awaited_titles]

        if stage.each:
            copies[title] = {point: f"{title}-{point}" for point in points}
        else:
            copies[title] = {None: title}
        for point, copy_name in copies[title].items():
            words = _fill(_words(stage.command), _at_point(variables, points, point), path)
            first_word = words[0] if words else ""
            if first_word not in COMMANDS:
                hint = nearest(first_word, COMMANDS)
                raise UserError(f"{path}: the stage {title} does not start with a command that a stage can run. {hint}")
            command = parse(words)
            sbatch = _fill(_words(stage.sbatch), variables, path)
            stages.append(PipelineStage(copy_name, command, _awaited_at(point, awaited), stage.parts, sbatch))
    return out, stages
