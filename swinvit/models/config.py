"""An architecture as plain values, which is all that a checkpoint stores of it."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self

from swinvit.errors import UserError


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Each family of models has a subclass, with the settings that are particular to it."""

    family: ClassVar[str]  # as checkpoints call it
    is_built_in: ClassVar[bool] = True  # whether swinvit knows every layer, and so may record them as CUDA graphs
    needs_code: ClassVar[bool] = False  # of the user's own

    num_classes: int = 1000
    image_size: int = 224
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0
    uniform_drop_path: bool = False

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The architecture that `model.name` stands for, if that is one of this family's."""
        return None

    @classmethod
    def usual_names(cls) -> list[str]:
        """To offer in place of a misspelt one."""
        return []

    def similar_names(self) -> list[str]:
        """Among them is the one that comes nearest to these settings."""
        return []

    def check(self) -> None:
        """Raises a UserError for settings that do not go together."""

    def with_settings(self, **settings: Any) -> Self:
        foreign = sorted(settings.keys() - {field.name for field in fields(self)})
        if foreign:
            raise UserError(
                f"model.{foreign[0]} is not a setting of a {self.family} model. Remove it, or set it to null."
            )
        changed = replace(self, **settings)
        changed.check()
        return changed

    def with_code(self, reference: str | None, weights: str) -> Self:
        """The same, ready to be built with the code that the user has named for those weights."""
        if reference:
            raise UserError(f"{weights} is a {self.family} model, which needs no code of yours. Leave out {reference}.")
        return self

    def settings_for_size(self, image_size: int) -> dict[str, Any]:
        """What its authors change, besides the image size, when they fine-tune at that size."""
        return {}

    def settings_for_pool(self, pool: str) -> dict[str, Any]:
        """What changes if a new head reads the tokens that way."""
        if pool != "mean":
            raise UserError(f"A {self.family} model has no class token to read. Unset model.init_pool.")
        return {}

    def nearest_size(self, image_size: int) -> int:
        """Of the images that it takes without padding them."""
        return image_size

    def published_drop_path(self) -> float:
        """The rate at which its authors fine-tune it on ImageNet."""
        return 0.0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored)
