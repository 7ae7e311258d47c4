"""The host's share of preprocessing: choose a box, decode it, resize it as uint8, and flip it."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from swinvit.data.dataset import Encoded
from swinvit.data.images.decode import decode_boxes
from swinvit.data.images.deep import ValueRange, scaling_for
from swinvit.data.images.jpeg import Box
from swinvit.recipe.schema import Augment

ATTEMPTS = 10
CROP_DRAWS = 3 + 2 * ATTEMPTS  # two for the place, two for each attempt at a size, and one for the flip
MAX_ASPECT = 4 / 3
TENSORFLOW_ASPECTS = 0.75, 1.33
FLIP_CHANCE = 0.5


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str = "bicubic") -> np.ndarray:
    """Resizes uint8 pixels [H, W, 3], antialiased as Pillow does it."""
    batch = np.ascontiguousarray(pixels).reshape(1, *pixels.shape)  # NumPy's views cost less than torch's
    channels_last = torch.from_numpy(batch.transpose(0, 3, 1, 2))
    resized = F.interpolate(channels_last, (height, width), mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)  # [height, width, 3]


def _torchvision_extent(augment: Augment, draws: list[float], height: int, width: int) -> tuple[int, int]:
    """The area is uniform, as in RandomResizedCrop."""
    for attempt in range(2, CROP_DRAWS - 1, 2):
        area = height * width * (augment.crop_area + (augment.max_crop_area - augment.crop_area) * draws[attempt])
        aspect = MAX_ASPECT ** (2 * draws[attempt + 1] - 1)
        tall = round(math.sqrt(area / aspect))
        wide = round(math.sqrt(area * aspect))
        if 0 < tall <= height and 0 < wide <= width:
            return tall, wide
    return min(height, round(width * MAX_ASPECT)), min(width, round(height * MAX_ASPECT))


def _tensorflow_extent(least_area: float, draws: list[float], height: int, width: int) -> tuple[int, int]:
    """The height is uniform among those that fit, as in sample_distorted_bounding_box."""
    narrowest, widest = TENSORFLOW_ASPECTS
    for attempt in range(2, CROP_DRAWS - 1, 2):
        aspect = narrowest + (widest - narrowest) * draws[attempt + 1]
        shortest = math.ceil(math.sqrt(least_area * height * width / aspect))
        tallest = min(height, int(width / aspect))
        if shortest <= tallest:
            tall = shortest + int(draws[attempt] * (tallest - shortest + 1))
            return tall, max(1, round(tall * aspect))
    return height, width


def _extent(augment: Augment, draws: list[float], height: int, width: int) -> tuple[int, int]:
    if augment.crop == "area":
        return _torchvision_extent(augment, draws, height, width)
    if augment.crop == "inception":
        return _tensorflow_extent(augment.crop_area, draws, height, width)
    if augment.crop == "square":
        return min(height, width), min(height, width)
    side = math.sqrt(augment.crop_area) if augment.crop == "shift" else 1
    return max(1, round(height * side)), max(1, round(width * side))


def random_box(augment: Augment, draws: list[float], height: int, width: int) -> Box:
    tall, wide = _extent(augment, draws, height, width)
    top = int(draws[0] * (height - tall + 1))
    left = int(draws[1] * (width - wide + 1))
    return top, left, tall, wide


class Crop(NamedTuple):
    """One view of one image, before the image is known."""

    augment: Augment
    draws: list[float]
    size: int


def training_crops(image: Encoded, crops: list[Crop], value_range: ValueRange | None = None) -> list[np.ndarray]:
    """Returns each crop [3, size, size], as a view that the caller's copy into its batch makes contiguous."""

    def choose(height: int, width: int) -> list[Box]:
        return [random_box(crop.augment, crop.draws, height, width) for crop in crops]

    boxes = decode_boxes(image, choose, [crop.size for crop in crops], scaling_for(value_range))
    results = []
    for crop, box in zip(crops, boxes):
        pixels = resize(box, crop.size, crop.size).transpose(2, 0, 1)  # [3, size, size]
        is_flipped = crop.augment.flip and crop.draws[-1] < FLIP_CHANCE
        results.append(pixels[..., ::-1] if is_flipped else pixels)
    return results
