"""3-Augment (Touvron et al., 2022), colour jitter and DINO's distortions, as rounds like RandAugment's."""

import numpy as np

from swinvit.data.images.randaugment import Round
from swinvit.recipe.schema import Augment

THREE_AUGMENT_DRAWS = 2
JITTER_DRAWS = 9
DISTORTION_DRAWS = 4
BLUR_SIGMAS = 0.1, 2.0  # in pixels
SOLARIZE_FROM = 128
JITTERED = np.array(["brightness", "contrast", "colour", "hue"])
UNCHANGED = np.array([1, 1, 1, 0])  # the amount with which each of those does nothing


def _round(names: np.ndarray, amounts: np.ndarray) -> Round:
    return Round(names, amounts, matrices=np.zeros((len(names), 2, 3)), boxes=np.zeros((len(names), 4)))


def _sigmas(draws: np.ndarray) -> np.ndarray:
    least, most = BLUR_SIGMAS
    return least + (most - least) * draws


def draw_three_augment(draws: np.ndarray) -> list[Round]:
    """From `draws` [images, THREE_AUGMENT_DRAWS]. Grey is a saturation of 0, and a blur takes a round for each axis."""
    choice = (3 * draws[:, 0]).astype(int)
    sigmas = _sigmas(draws[:, 1])
    first = _round(np.array(["colour", "solarize", "blur_x"])[choice], np.choose(choice, [0, SOLARIZE_FROM, sigmas]))
    return [first, _round(np.array(["", "", "blur_y"])[choice], sigmas)]


def draw_jitter(draws: np.ndarray, settings: Augment, strength: float) -> list[Round]:
    """From `draws` [images, JITTER_DRAWS], as torchvision's ColorJitter does."""
    applies, for_order, for_amounts = np.hsplit(draws, [1, 1 + len(JITTERED)])
    saturation = settings.color_jitter if settings.saturation_jitter is None else settings.saturation_jitter
    ranges = strength * np.array([settings.color_jitter, settings.color_jitter, saturation, settings.hue_jitter])
    amounts = UNCHANGED + ranges * (2 * for_amounts - 1)
    order = for_order[:, : len(JITTERED) if settings.hue_jitter else -1].argsort()
    names = np.where(applies < settings.jitter_chance, JITTERED[order], "")
    return [_round(*each) for each in zip(names.T, np.take_along_axis(amounts, order, axis=1).T)]


def draw_distortions(draws: np.ndarray, settings: Augment) -> list[Round]:
    """From `draws` [images, DISTORTION_DRAWS]: grey, blur and solarisation, each by its own chance."""
    for_grey, for_blur, for_solarize, for_sigma = draws.T
    sigmas = _sigmas(for_sigma)
    steps = [
        ("colour", for_grey < settings.grey, np.zeros(len(draws))),
        ("blur_x", for_blur < settings.blur, sigmas),
        ("blur_y", for_blur < settings.blur, sigmas),
        ("solarize", for_solarize < settings.solarize, np.full(len(draws), SOLARIZE_FROM)),
    ]
    return [_round(np.where(applies, name, ""), amounts) for name, applies, amounts in steps if np.any(applies)]
