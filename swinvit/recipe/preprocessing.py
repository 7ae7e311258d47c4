"""How images are prepared for a model. It travels with the weights."""

from dataclasses import dataclass

from swinvit.recipe.schema import Data


@dataclass(frozen=True)
class Preprocessing:
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1.0  # resize to size / crop, then keep the centre
    squash: bool = False  # both sides to that length, in place of the shorter one
    interpolation: str = "bicubic"

    @classmethod
    def of(cls, data: Data) -> "Preprocessing":
        return cls(data.image_size, data.mean, data.std, data.val_crop, data.val_squash)
