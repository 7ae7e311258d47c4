"""The options of `swinvit transfer`, which a recipe gives as `transfer.options`. Imports nothing heavy."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, ValidationError

from swinvit.errors import UserError
from swinvit.recipe.loading import explain
from swinvit.recipe.schema import Section, ValueRange

FROZEN = ("fewshot", "knn", "linear")
PROTOCOLS = (*FROZEN, "finetune", "vtab")


class Options(Section):
    rule: Literal["vit", "vit512", "bit", "swin", "mae", "layerwise"] = "vit"
    seeds: PositiveInt | None = None
    shots: list[PositiveInt] = [1, 5, 10, 25]  # noqa: RUF012
    lr: list[PositiveFloat] = []  # noqa: RUF012
    set: list[str] = []  # noqa: RUF012
    leaks: Path | None = None
    features: Path | None = None
    ema: bool = False
    model: str | None = None  # the user's own, as file.py:Name
    value_range: ValueRange | None = None

    @property
    def frozen_seeds(self) -> int:
        return self.seeds or 3

    @property
    def finetuning_seeds(self) -> int:
        return self.seeds or 1


def options_from(given: dict[str, Any], source: str) -> Options:
    try:
        return Options.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise UserError(f"{source}: {explain(error, depth=1)}") from None
