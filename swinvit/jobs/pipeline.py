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

MAX_STAGES = 1000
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
    "export",
    "inspect",
    "report",
)
Words = str | list[str]


class _Stage(Section):
    command: Words
    after: Words | None = None  # the stage above it, if unset
    each: bool = False  # once for each point of the sweep
    parts: Count = 0
    sbatch: Words = []  # noqa: RUF012


class _Pipeline(Section):
    variables: dict[str, Words | None] = {}  # noqa: RUF012
    sweep: dict[str, list[Any]] | list[dict[str, Any]] = {}  # noqa: RUF012
    stages: dict[str, _Stage]


@dataclass(frozen=True)
class Stage:
    name: str
    command: Command
    after: list[str] = field(default_factory=list)
    parts: int = 0
    sbatch: list[str] = field(default_factory=list)


def _words(value: Words | None) -> list[str]:
    return value.split() if isinstance(value, str) else value or []


def _fill(words: list[str], variables: dict[str, Any], source: Path) -> list[str]:
    """Words are split before variables go in, so a value with spaces stays one argument. A list repeats its word."""
    filled = []
    for word in words:
        names = list(dict.fromkeys(re.findall(r"(?<!\$)\{([a-zA-Z_]\w*)\}", word)))
        for name in names:
            if name not in variables:
                raise UserError(
                    f"{source} uses {{{name}}}, which is not among its variables. {nearest(name, variables)}"
                )
            if variables[name] is None:
                raise UserError(f"{source} needs a value for {name}. Pass {name}=<value>.")
        for values in product(*([v] if isinstance(v := variables[name], str) else v for name in names)):
            chosen = dict(zip(names, values))
            filled.append(re.sub(r"(?<!\$)\{([a-zA-Z_]\w*)\}", lambda match: chosen[match[1]], word))  # noqa: B023
    return filled


def _points(sweep: dict[str, list[Any]] | list[dict[str, Any]]) -> dict[str, list[str]]:
    """Each point's name and overrides. A mapping is a grid; a list gives the points one by one, each with a `name`."""
    if isinstance(sweep, dict) and math.prod(map(len, sweep.values())) > MAX_STAGES:
        raise UserError(f"The sweep has more than the limit of {MAX_STAGES} points.")
    settings = [dict(zip(sweep, values)) for values in product(*sweep.values())] if isinstance(sweep, dict) else sweep
    points = {}
    for point in settings:
        name = re.sub(r"[^\w.+-]+", "_", str(point.get("name") or "-".join(map(str, point.values()))))
        if name in points:
            raise UserError(f"Two points of the sweep are called {name}. Give each a `name`.")
        points[name] = [
            f"{key}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in point.items()
            if key != "name"
        ]
    return points


def load_pipeline(name: str, assignments: Sequence[str], parse: Parser) -> tuple[Path, list[Stage]]:
    """The pipeline's folder, which is its variable `out`, and its stages in order."""
    path = find_document(name, "pipelines")
    try:
        pipeline = _Pipeline.model_validate(read_mapping(path))
    except ValidationError as error:
        raise UserError(f"{path}: {explain(error, depth=3)}") from None
    variables: dict[str, Any] = {"out": f"runs/{path.stem}", "settings": [], **pipeline.variables}
    given: dict[str, list[str]] = {}
    for assignment in assignments:
        variable, equals, value = assignment.partition("=")
        if not equals or variable not in variables:
            raise UserError(f"{path} has no variable {variable}; write name=value. {nearest(variable, variables)}")
        given.setdefault(variable, []).append(value)  # repeating a name makes a list
    variables |= given
    points = _points(pipeline.sweep)
    out = Path(_fill(["{out}"], variables, path)[0])

    stages: list[Stage] = []
    copies: dict[str, dict[str | None, str]] = {}
    for title, stage in pipeline.stages.items():
        waits = list(copies)[-1:] if stage.after is None else _words(stage.after)
        if unknown := [wait for wait in waits if wait not in copies]:
            raise UserError(f"{path}: {title} comes after {unknown[0]}, which is not a stage above it.")
        copies[title] = {point: f"{title}-{point}" for point in points} if stage.each else {None: title}
        for point, own in copies[title].items():
            settings = [*_words(variables["settings"]), *points.get(point or "", [])]
            sweep = {"point": list(points) if point is None else point, "settings": settings}
            arguments = _fill(_words(stage.command), variables | sweep, path)
            if not arguments or arguments[0] not in COMMANDS:
                hint = nearest("".join(arguments[:1]), COMMANDS)
                raise UserError(f"{path}: the stage {title} does not start with a command that a stage can run. {hint}")
            after = [job for wait in waits for at, job in copies[wait].items() if None in (at, point) or at == point]
            stages.append(
                Stage(own, parse(arguments), after, stage.parts, _fill(_words(stage.sbatch), variables, path))
            )
    return out, stages
