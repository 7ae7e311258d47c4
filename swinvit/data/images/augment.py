"""The device's share of preprocessing: RandAugment, normalisation, erasing, mixup and CutMix.

The host first draws all that will be done to a batch. Plain PyTorch then does it here, or `fused_augment.py` on a GPU.
Positions 2k and 2k+1 of a batch are mixed with each other, so any even share of it can be augmented alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy.special import betaincinv, ndtri
from torch import Tensor

from swinvit.data.images.normalization import normalize
from swinvit.data.images.randaugment import DRAWS_PER_OP, Round, apply_round, draw_rounds, inside, put
from swinvit.data.randomness import key, uniform
from swinvit.kernels.upload import send
from swinvit.recipe.schema import Recipe

ERASE_AREA = (0.02, 1 / 3)
ERASE_ASPECT = 1 / 0.3
NOISE_OFFSETS = 1 << 16


@dataclass(frozen=True)
class Erasing:
    members: np.ndarray  # the images that lose a box
    boxes: np.ndarray  # [members, 4]: top, left, bottom, right
    noise_offsets: np.ndarray


@dataclass(frozen=True)
class Mixing:
    """Each image of a pair gives the other a constant share of itself (mixup), or all of a box (CutMix)."""

    given: np.ndarray  # [pairs]
    boxes: np.ndarray  # [pairs, 4]
    own_share: np.ndarray  # [images]: what each keeps of its own label


@dataclass(frozen=True)
class Augmentation:
    """All that is to be done to one batch."""

    rounds: list[Round]
    fill: np.ndarray  # the colour that a warp uncovers
    bilinear: bool  # or warps take the nearest pixel
    mean: tuple[float, ...]
    std: tuple[float, ...]
    erasing: Erasing | None
    seed: int  # of erasing's noise
    mixing: Mixing | None


Apply = Callable[[Augmentation, Tensor, Tensor], None]


@lru_cache(maxsize=2)
def noise_for(seed: int, size: int, device: torch.device) -> Tensor:
    """Overlapping views [NOISE_OFFSETS, 3, size, size] of one normal sequence, the same on every rank."""
    values = ndtri(uniform(key(seed, "noise"), [0], NOISE_OFFSETS + 3 * size * size)[0].clip(1e-9))
    return send(values, device).as_strided((NOISE_OFFSETS, 3, size, size), (1, size * size, size, 1))


def draw_erasing(draws: np.ndarray, chance: float, size: int) -> Erasing:
    """Random erasing (Zhong et al., 2020), from six `draws` an image."""
    members = np.flatnonzero(draws[:, 0] < chance)
    _, area, aspect, y, x, offset = draws[members].T
    area = size * size * (ERASE_AREA[0] + area * (ERASE_AREA[1] - ERASE_AREA[0]))
    aspect = ERASE_ASPECT ** (2 * aspect - 1)
    extent = np.sqrt([area * aspect, area / aspect]).round().clip(1, size - 1)
    corner = np.floor([y, x] * (size - extent + 1))
    return Erasing(members, np.vstack([corner, corner + extent]).T, (offset * NOISE_OFFSETS).astype(np.int64))


def erase(images: Tensor, erasing: Erasing, seed: int) -> None:
    """Fills the boxes with normal noise, in place."""
    if not len(erasing.members):
        return
    size, device = images.shape[2], images.device
    mask = inside(send(erasing.boxes, device), size, size)
    noise = noise_for(seed, size, device).index_select(0, send(erasing.noise_offsets, device))
    put(images, erasing.members, torch.where(mask, noise, images.index_select(0, send(erasing.members, device))))


def draw_mixing(draws: np.ndarray, mixup: float, cutmix: float, chance: float, count: int, size: int) -> Mixing:
    """For `count` images, from five `draws` a pair."""
    applies, kind, quantile, *centre = draws.T
    cuts = kind < (0.5 if mixup and cutmix else float(cutmix > 0))
    alpha = np.where(cuts, cutmix, mixup)
    share = np.where(applies < chance, betaincinv(alpha, alpha, quantile), 1.0)
    half = np.floor(size * np.sqrt(1 - share) / 2) * cuts
    middle = np.floor(np.array(centre) * size)
    top, left, bottom, right = boxes = np.vstack([middle - half, middle + half]).clip(0, size)
    own_share = np.where(cuts, 1 - (bottom - top) * (right - left) / size**2, share)
    return Mixing(np.where(cuts, 0, 1 - share), boxes.T, np.append(own_share.repeat(2), np.ones(count % 2)))


def mix(images: Tensor, mixing: Mixing) -> None:
    """Mixes each pair in place."""
    size, device, paired = images.shape[2], images.device, 2 * len(mixing.given)
    given = send(mixing.given, device).view(-1, 1, 1, 1)
    if (mixing.boxes[:, 2] > mixing.boxes[:, 0]).any():
        given = given + inside(send(mixing.boxes, device), size, size)
    first, second = images[0:paired:2], images[1:paired:2]
    moved = (second - first).mul_(given)
    first.add_(moved)
    second.sub_(moved)


def draw_augmentation(recipe: Recipe, step: int, positions: range, strength: float, size: int) -> Augmentation:
    settings, seed = recipe.augment, recipe.train.seed

    def draws(purpose: str, count: int, of: range = positions) -> np.ndarray:
        return uniform(key(seed, purpose, step), np.arange(of.start, of.stop, of.step), count)

    rounds, erasing, mixing = [], None, None
    if settings.randaugment:
        choices = draws("randaugment", settings.randaugment_ops * DRAWS_PER_OP)
        rounds = draw_rounds(choices, settings.randaugment * strength, settings.randaugment_policy, size)
    if settings.erase:
        erasing = draw_erasing(draws("erase", 6), settings.erase * strength, size)
    if recipe.mixes:
        for_pairs = draws("mix", 5, positions[:-1:2])
        mixing = draw_mixing(for_pairs, settings.mixup, settings.cutmix, strength, len(positions), size)
    as_timm = settings.randaugment_policy == "timm"
    fill = np.round(255 * np.array(recipe.data.mean)) if as_timm else np.full(3, 128.0)
    return Augmentation(rounds, fill, as_timm, recipe.data.mean, recipe.data.std, erasing, seed, mixing)


def apply_plainly(drawn: Augmentation, pixels: Tensor, out: Tensor) -> None:
    if drawn.rounds:
        pixels = pixels.clone()
        fill = send(drawn.fill, pixels.device).view(3, 1, 1)
        for round_ in drawn.rounds:
            apply_round(pixels, round_, fill, "bilinear" if drawn.bilinear else "nearest")
    normalize(pixels, drawn.mean, drawn.std, out)
    if drawn.erasing:
        erase(out, drawn.erasing, drawn.seed)
    if drawn.mixing:
        mix(out, drawn.mixing)


def augment(
    pixels: Tensor,
    out: Tensor,
    recipe: Recipe,
    step: int,
    positions: range,
    strength: float,
    apply: Apply = apply_plainly,
) -> np.ndarray:
    """From uint8 `pixels` to what the model is given, in `out`. Returns each image's share of its own label."""
    drawn = draw_augmentation(recipe, step, positions, strength, pixels.shape[2])
    apply(drawn, pixels, out)
    return drawn.mixing.own_share if drawn.mixing else np.ones(len(out))
