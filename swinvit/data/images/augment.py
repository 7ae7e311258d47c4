"""The device's share of preprocessing: RandAugment, colour, normalisation, erasing, mixup and CutMix.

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

from swinvit.data.images import colour
from swinvit.data.images.normalization import normalize
from swinvit.data.images.randaugment import DRAWS_PER_OP, GREY, Round, apply_round, draw_rounds, inside, put
from swinvit.data.randomness import key, uniform
from swinvit.kernels.upload import send
from swinvit.recipe.schema import Recipe

# The limits of an erased box are those of timm's RandomErasing.
MIN_ERASE_AREA = 0.02
MAX_ERASE_AREA = 1 / 3
ERASE_ASPECT = 1 / 0.3
ERASE_DRAWS = 6  # for each image
MIX_DRAWS = 5  # for each pair
NOISE_OFFSETS = 1 << 16
SMALLEST_QUANTILE = 1e-9  # a draw of exactly 0 would give infinite noise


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
    """Returns overlapping views [NOISE_OFFSETS, 3, size, size] of one normal sequence, the same on every rank."""
    (quantiles,) = uniform(key(seed, "noise"), [0], NOISE_OFFSETS + 3 * size * size)
    values = ndtri(quantiles.clip(SMALLEST_QUANTILE))
    return send(values, device).as_strided((NOISE_OFFSETS, 3, size, size), (1, size * size, size, 1))


def draw_erasing(draws: np.ndarray, chance: float, size: int) -> Erasing:
    """Draws random erasing (Zhong et al., 2020) from `draws` [images, ERASE_DRAWS]."""
    members = np.flatnonzero(draws[:, 0] < chance)
    _, area_draw, aspect_draw, y, x, offset_draw = draws[members].T
    area = size * size * (MIN_ERASE_AREA + area_draw * (MAX_ERASE_AREA - MIN_ERASE_AREA))
    aspect = ERASE_ASPECT ** (2 * aspect_draw - 1)
    extent = np.sqrt([area * aspect, area / aspect]).round().clip(1, size - 1)  # [(height, width), members]
    corner = np.floor([y, x] * (size - extent + 1))  # [(top, left), members]
    boxes = np.vstack([corner, corner + extent]).T
    noise_offsets = (offset_draw * NOISE_OFFSETS).astype(np.int64)
    return Erasing(members, boxes, noise_offsets)


def erase(images: Tensor, erasing: Erasing, seed: int) -> None:
    """Fills the boxes with normal noise, in place."""
    if not len(erasing.members):
        return
    size = images.shape[2]
    device = images.device
    mask = inside(send(erasing.boxes, device), size, size)
    noise = noise_for(seed, size, device).index_select(0, send(erasing.noise_offsets, device))
    chosen = images.index_select(0, send(erasing.members, device))
    put(images, erasing.members, torch.where(mask, noise, chosen))


def _cutmix_chance(mixup: float, cutmix: float) -> float:
    if not cutmix:
        return 0.0
    return 0.5 if mixup else 1.0


def draw_mixing(draws: np.ndarray, mixup: float, cutmix: float, chance: float, count: int, size: int) -> Mixing:
    """Draws mixup and CutMix for `count` images from `draws` [pairs, MIX_DRAWS]."""
    applies, kind, quantile, *centre = draws.T
    is_cutmix = kind < _cutmix_chance(mixup, cutmix)
    alpha = np.where(is_cutmix, cutmix, mixup)
    share = np.where(applies < chance, betaincinv(alpha, alpha, quantile), 1.0)  # the papers' lambda

    half_side = np.where(is_cutmix, np.floor(size * np.sqrt(1 - share) / 2), 0)
    middle = np.floor(np.array(centre) * size)  # [(y, x), pairs]
    boxes = np.vstack([middle - half_side, middle + half_side]).clip(0, size)  # [4, pairs]
    top, left, bottom, right = boxes
    box_share = (bottom - top) * (right - left) / size**2

    given = np.where(is_cutmix, 0, 1 - share)
    own_share = np.where(is_cutmix, 1 - box_share, share).repeat(2)
    unpaired = np.ones(count % 2)
    return Mixing(given, boxes.T, np.append(own_share, unpaired))


def mix(images: Tensor, mixing: Mixing) -> None:
    """Mixes each pair in place."""
    size = images.shape[2]
    device = images.device
    given = send(mixing.given, device).view(-1, 1, 1, 1)  # [pairs, 1, 1, 1]
    top, _, bottom, _ = mixing.boxes.T
    if (bottom > top).any():
        # Adding the mask gives 1 inside a box in one pass, since a pair that has a box gives nothing else.
        given = given + inside(send(mixing.boxes, device), size, size)
    paired = 2 * len(mixing.given)
    first = images[0:paired:2]
    second = images[1:paired:2]
    moved = (second - first).mul_(given)
    first.add_(moved)
    second.sub_(moved)


def draw_augmentation(recipe: Recipe, step: int, positions: range, strength: float, size: int) -> Augmentation:
    settings = recipe.augment
    seed = recipe.train.seed

    def draws(purpose: str, count: int, of: range = positions) -> np.ndarray:
        return uniform(key(seed, purpose, step), np.arange(of.start, of.stop, of.step), count)

    rounds = []
    if settings.randaugment:
        choices = draws("randaugment", settings.randaugment_ops * DRAWS_PER_OP)
        rounds = draw_rounds(choices, settings.randaugment * strength, settings.randaugment_policy, size)
    if settings.three_augment:
        rounds += colour.draw_three_augment(draws("three augment", colour.THREE_AUGMENT_DRAWS))
    if settings.color_jitter:
        rounds += colour.draw_jitter(draws("jitter", colour.JITTER_DRAWS), settings, strength)
    if settings.grey or settings.blur or settings.solarize:
        rounds += colour.draw_distortions(draws("distortions", colour.DISTORTION_DRAWS), settings)
    erasing = None
    if settings.erase:
        erasing = draw_erasing(draws("erase", ERASE_DRAWS), settings.erase * strength, size)
    mixing = None
    if recipe.mixes:
        for_pairs = draws("mix", MIX_DRAWS, of=positions[:-1:2])
        mixing = draw_mixing(for_pairs, settings.mixup, settings.cutmix, strength, len(positions), size)
    as_timm = settings.randaugment_policy == "timm"
    return Augmentation(
        rounds=rounds,
        fill=np.round(255 * np.array(recipe.data.mean)) if as_timm else np.full(3, float(GREY)),
        bilinear=as_timm,
        mean=recipe.data.mean,
        std=recipe.data.std,
        erasing=erasing,
        seed=seed,
        mixing=mixing,
    )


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
    """Writes the model's input for uint8 `pixels` to `out`, and returns each image's share of its own label."""
    drawn = draw_augmentation(recipe, step, positions, strength, pixels.shape[2])
    apply(drawn, pixels, out)
    return drawn.mixing.own_share if drawn.mixing else np.ones(len(out))
