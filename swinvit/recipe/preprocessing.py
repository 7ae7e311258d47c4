"""How images are prepared for a model. It travels with the weights."""

from dataclasses import asdict, dataclass
from typing import Any

from swinvit.recipe.schema import Data


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0  # resize to size / crop, then keep the centre
    squash: bool = False  # both sides to that length, in place of the shorter one
    interpolation: str = "bicubic"
    value_range: tuple[float, float] | None = None  # what is black and white in images of more than 8 bits

    @classmethod
    def of(cls, data: Data) -> "Preprocessing":
        return cls(data.image_size, data.mean, data.std, data.val_crop, data.val_squash, value_range=data.value_range)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Preprocessing":
        settings: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
        return cls(**settings)

    def to_json(self) -> dict[str, Any]:
        """Without what is unset, so that a new setting changes no digest."""
        return {name: value for name, value in asdict(self).items() if value is not None}
