"""The options of `swinvit transfer`, which a recipe gives as `transfer.options`. Imports nothing heavy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt, ValidationError

from swinvit.errors import UserError
from swinvit.recipe.loading import explain
from swinvit.recipe.schema import Section, ValueRange

FEWSHOT = ("fewshot", "fewshot_big_vision")
FROZEN = (*FEWSHOT, "knn", "linear")
TRAINED = ("finetune", "vtab")
PROTOCOLS = (*FROZEN, *TRAINED)
# The options that only some protocols follow.
FOLLOWED_BY = {
    "rule": ("finetune",),
    "lr": TRAINED,
    "set": TRAINED,
    "shots": FEWSHOT,
    "size": FROZEN,
    "features": FROZEN,
    "seeds": (*FEWSHOT, "linear", *TRAINED),
}
SIZE_HINT = " The input size is --size on frozen features, and --set data.image_size=N in fine-tuning."


class Options(Section):
    rule: Literal["vit", "vit512", "bit", "swin", "mae", "layerwise"] = "vit"
    seeds: PositiveInt | None = None
    shots: list[PositiveInt] = [1, 5, 10, 25]  # noqa: RUF012
    lr: list[PositiveFloat] = []  # noqa: RUF012
    set: list[str] = []  # noqa: RUF012
    size: PositiveInt | None = None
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

    def unfollowed(self, protocols: Sequence[str]) -> str | None:
        """Says which option has been given that none of these protocols would follow."""
        for name, followers in FOLLOWED_BY.items():
            if name in self.model_fields_set and not set(followers) & set(protocols):
                hint = SIZE_HINT if name in ("size", "set") else ""
                return f"--{name} applies only to {', '.join(followers)}, and not to {', '.join(protocols)}.{hint}"
        return None


def options_from(given: dict[str, Any], source: str) -> Options:
    try:
        return Options.model_validate({name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise UserError(f"{source}: {explain(error, depth=1)}") from None
