"""The device's share of preprocessing: RandAugment, normalisation, erasing, mixup and CutMix.

Positions 2k and 2k+1 of a batch are mixed with each other, so any even share of it can be augmented alone.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from swinvit.data.normalization import normalize
from swinvit.data.randaugment import DRAWS_PER_OP, inside, put, randaugment
from swinvit.data.randomness import key, uniform
from swinvit.kernels.upload import send
from swinvit.recipe.schema import Recipe

ERASE_AREA = (0.02, 1 / 3)
ERASE_ASPECT = 1 / 0.3
NOISE_OFFSETS = 1 << 16


@lru_cache(maxsize=2)
def _noise(seed: int, size: int, device: torch.device) -> Tensor:
    """Overlapping views [NOISE_OFFSETS, 3, size, size] of one normal sequence, the same on every rank."""
    values = ndtri(uniform(key(seed, "noise"), [0], NOISE_OFFSETS + 3 * size * size)[0].clip(1e-9))
    return send(values, device).as_strided((NOISE_OFFSETS, 3, size, size), (1, size * size, size, 1))


def erase(images: Tensor, draws: np.ndarray, chance: float, seed: int) -> None:
    """Random erasing (Zhong et al., 2020) with normal noise, in place."""
    members, size, device = np.flatnonzero(draws[:, 0] < chance), images.shape[2], images.device
    if not len(members):
        return
    _, area, aspect, y, x, offset = draws[members].T
    area = size * size * (ERASE_AREA[0] + area * (ERASE_AREA[1] - ERASE_AREA[0]))
    aspect = ERASE_ASPECT ** (2 * aspect - 1)
    extent = np.sqrt([area * aspect, area / aspect]).round().clip(1, size - 1)
    corner = np.floor([y, x] * (size - extent + 1))
    mask = inside(send(np.vstack([corner, corner + extent]).T, device), size, size)
    noise = _noise(seed, size, device).index_select(0, send((offset * NOISE_OFFSETS).astype(np.int64), device))
    put(images, members, torch.where(mask, noise, images.index_select(0, send(members, device))))


def mix(images: Tensor, draws: np.ndarray, mixup: float, cutmix: float, chance: float) -> np.ndarray:
    """Mixes each pair in place, from one row of `draws` a pair. Returns each image's share of its own label."""
    size, device = images.shape[2], images.device
    applies, kind, quantile, *centre = draws.T
    cuts = kind < (0.5 if mixup and cutmix else float(cutmix > 0))
    alpha = np.where(cuts, cutmix, mixup)
    share = np.where(applies < chance, betaincinv(alpha, alpha, quantile), 1.0)
    half = np.floor(size * np.sqrt(1 - share) / 2) * cuts
    middle = np.floor(np.array(centre) * size)
    boxes = np.vstack([middle - half, middle + half]).clip(0, size)

    # Each gives the other this much of itself: a constant for mixup, a box of ones for CutMix.
    given = send(np.where(cuts, 0, 1 - share), device).view(-1, 1, 1, 1)
    if cuts.any():
        given = given + inside(send(boxes.T, device), size, size)
    first, second = images[0 : 2 * len(draws) : 2], images[1 : 2 * len(draws) : 2]
    moved = (second - first).mul_(given)
    first.add_(moved)
    second.sub_(moved)
    share = np.where(cuts, 1 - (boxes[2] - boxes[0]) * (boxes[3] - boxes[1]) / size**2, share)
    return np.append(share.repeat(2), np.ones(len(images) % 2))


def augment(pixels: Tensor, out: Tensor, recipe: Recipe, step: int, positions: range, strength: float) -> np.ndarray:
    """From uint8 `pixels` to what the model is given, in `out`. Returns each image's share of its own label."""
    settings, seed = recipe.augment, recipe.train.seed

    def draws(purpose: str, count: int, of: range = positions) -> np.ndarray:
        return uniform(key(seed, purpose, step), np.arange(of.start, of.stop, of.step), count)

    if settings.randaugment:
        pixels, choices = pixels.clone(), draws("randaugment", settings.randaugment_ops * DRAWS_PER_OP)
        randaugment(pixels, choices, settings.randaugment * strength, settings.randaugment_policy, recipe.data.mean)
    images = normalize(pixels, recipe.data.mean, recipe.data.std, out)
    if settings.erase:
        erase(images, draws("erase", 6), settings.erase * strength, seed)
    if not recipe.mixes:
        return np.ones(len(images))
    return mix(images, draws("mix", 5, positions[:-1:2]), settings.mixup, settings.cutmix, strength)
