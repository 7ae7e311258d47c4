"""How images are prepared for a model. It travels with the weights."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from swinvit.data.images.crops import resize
from swinvit.data.images.decode import decode, pixels_of
from swinvit.data.images.deep import scaling_for
from swinvit.data.images.normalization import normalize
from swinvit.recipe.schema import Data

# Most of a very long image would be resized for nothing, so evaluation first cuts it to its middle.
VERY_LONG_ASPECT = 64
KEPT_ASPECT = 8
ROUNDING_SLACK = 1e-6  # a quotient that should be whole may come out just below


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

    def transform(self) -> Callable[[Image], Tensor]:
        """Returns a function from a PIL image to the model's input, [3, size, size]. It can be pickled."""
        return partial(_model_input, inputs=self)

    def to_json(self) -> dict[str, Any]:
        """Without what is unset, so that a new setting changes no digest."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def _middle_if_very_long(pixels: np.ndarray) -> np.ndarray:
    height, width = pixels.shape[:2]
    if max(height, width) <= VERY_LONG_ASPECT * min(height, width):
        return pixels
    keep = KEPT_ASPECT * min(height, width)
    top = max(0, (height - keep) // 2)
    left = max(0, (width - keep) // 2)
    return pixels[top : top + keep, left : left + keep]


def _centre_of(pixels: np.ndarray, inputs: Preprocessing) -> np.ndarray:
    size = inputs.size
    short_side = int(size / inputs.crop + ROUNDING_SLACK)
    if inputs.squash:
        height = short_side
        width = short_side
    else:
        pixels = _middle_if_very_long(pixels)
        old_height, old_width = pixels.shape[:2]
        old_short_side = min(old_height, old_width)
        height = int(short_side * old_height / old_short_side)
        width = int(short_side * old_width / old_short_side)
    resized = resize(pixels, height, width, inputs.interpolation)
    top = round((height - size) / 2)
    left = round((width - size) / 2)
    return resized[top : top + size, left : left + size].transpose(2, 0, 1)


def evaluation_crop(data: bytes, inputs: Preprocessing) -> np.ndarray:
    """Returns [3, size, size], from a full-size decoding and with torchvision's rounding, as published scores are."""
    return _centre_of(decode(data, scaling=scaling_for(inputs.value_range)), inputs)


def _model_input(image: Image, inputs: Preprocessing) -> Tensor:
    """What evaluation would make of that image's file."""
    crop = _centre_of(pixels_of(image, scaling_for(inputs.value_range)), inputs)
    return normalize(torch.from_numpy(crop)[None].contiguous(), inputs.mean, inputs.std)[0]
