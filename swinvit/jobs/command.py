"""A swinvit command as the command line's own parser has read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from swinvit.recipe.loading import load_recipe
from swinvit.recipe.schema import Recipe
from swinvit.runs.folder import RunFolder


@dataclass(frozen=True)
class Command:
    words: list[str]  # as typed after `swinvit`
    values: dict[str, Any]  # by the name of each parameter

    @property
    def name(self) -> str:
        return self.words[0]

    @cached_property
    def recipe(self) -> Recipe | None:
        if self.name not in ("pretrain", "plan"):
            return None
        return load_recipe(self.values["recipe"], self.values["overrides"] or [])

    @property
    def output(self) -> Path | None:
        if self.name == "pretrain" and self.recipe:
            return RunFolder.of(self.recipe).path
        return Path(self.values["out"]) if self.values.get("out") else None


Parser = Callable[[Sequence[str]], Command]
