"""The host's share of preprocessing: choose a box, decode it, resize it as uint8, and flip it."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from swinvit.data.images.decode import Box, decode, decode_boxes
from swinvit.data.images.deep import ValueRange, scaling_for
from swinvit.recipe.preprocessing import Preprocessing
from swinvit.recipe.schema import Augment

ATTEMPTS = 10
CROP_DRAWS = 3 + 2 * ATTEMPTS  # two for the place, two for each attempt at a size, and one for the flip
MAX_ASPECT = 4 / 3


def resize(pixels: np.ndarray, height: int, width: int, interpolation: str = "bicubic") -> np.ndarray:
    """[H, W, 3] uint8, antialiased as Pillow does it."""
    batch = torch.from_numpy(np.ascontiguousarray(pixels))[None].permute(0, 3, 1, 2)
    return F.interpolate(batch, (height, width), mode=interpolation, antialias=True)[0].permute(1, 2, 0).numpy()


def _extent(augment: Augment, draws: list[float], height: int, width: int) -> tuple[int, int]:
    if augment.crop != "area":
        side = math.sqrt(augment.crop_area) if augment.crop == "shift" else 1
        return max(1, round(height * side)), max(1, round(width * side))
    # Inception's crop, with the distribution of torchvision's RandomResizedCrop.
    for attempt in range(2, CROP_DRAWS - 1, 2):
        area = height * width * (augment.crop_area + (1 - augment.crop_area) * draws[attempt])
        aspect = MAX_ASPECT ** (2 * draws[attempt + 1] - 1)
        tall, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < tall <= height and 0 < wide <= width:
            return tall, wide
    return min(height, round(width * MAX_ASPECT)), min(width, round(height * MAX_ASPECT))


def random_box(augment: Augment, draws: list[float], height: int, width: int) -> Box:
    tall, wide = _extent(augment, draws, height, width)
    return int(draws[0] * (height - tall + 1)), int(draws[1] * (width - wide + 1)), tall, wide


class Crop(NamedTuple):
    """One view of one image, before the image is known."""

    augment: Augment
    draws: list[float]
    size: int


def training_crops(data: bytes, crops: list[Crop], value_range: ValueRange | None = None) -> list[np.ndarray]:
    """Each [3, size, size], as a view that the caller's copy into its batch makes contiguous."""

    def choose(height: int, width: int) -> list[Box]:
        return [random_box(crop.augment, crop.draws, height, width) for crop in crops]

    results = []
    for crop, box in zip(crops, decode_boxes(data, choose, [crop.size for crop in crops], scaling_for(value_range))):
        pixels = resize(box, crop.size, crop.size).transpose(2, 0, 1)
        is_flipped = crop.augment.flip and crop.draws[-1] < 0.5
        results.append(pixels[..., ::-1] if is_flipped else pixels)
    return results


def evaluation_crop(data: bytes, inputs: Preprocessing) -> np.ndarray:
    """[3, size, size]. Decoded at full size, with torchvision's rounding, so that scores equal those published."""
    pixels = decode(data, scaling=scaling_for(inputs.value_range))
    size, short = inputs.size, int(inputs.size / inputs.crop + 1e-6)
    height, width = pixels.shape[:2]
    if max(height, width) > 64 * min(height, width) and not inputs.squash:  # most of it would be resized for nothing
        keep = 8 * min(height, width)
        pixels = pixels[max(0, (height - keep) // 2) :, max(0, (width - keep) // 2) :][:keep, :keep]
        height, width = pixels.shape[:2]
    height, width = (short if inputs.squash else int(short * side / min(height, width)) for side in (height, width))
    top, left = round((height - size) / 2), round((width - size) / 2)
    return resize(pixels, height, width, inputs.interpolation)[top : top + size, left : left + size].transpose(2, 0, 1)
