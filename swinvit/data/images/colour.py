"""3-Augment (Touvron et al., 2022) and colour jitter, drawn as rounds of the operations in `randaugment.py`."""

import numpy as np

from swinvit.data.images.randaugment import Round

THREE_AUGMENT_DRAWS = 2
JITTER_DRAWS = 6
BLUR_SIGMAS = 0.1, 2.0  # in pixels
SOLARIZE_FROM = 128
JITTERED = np.array(["brightness", "contrast", "colour"])


def _round(names: np.ndarray, amounts: np.ndarray) -> Round:
    return Round(names, amounts, matrices=np.zeros((len(names), 2, 3)), boxes=np.zeros((len(names), 4)))


def draw_three_augment(draws: np.ndarray) -> list[Round]:
    """From `draws` [images, THREE_AUGMENT_DRAWS]. Grey is a saturation of 0, and a blur takes a round for each axis."""
    choice = (3 * draws[:, 0]).astype(int)
    sigmas = np.interp(draws[:, 1], (0, 1), BLUR_SIGMAS)
    first = _round(np.array(["colour", "solarize", "blur_x"])[choice], np.choose(choice, [0, SOLARIZE_FROM, sigmas]))
    return [first, _round(np.array(["", "", "blur_y"])[choice], sigmas)]


def draw_jitter(draws: np.ndarray, strength: float) -> list[Round]:
    """From `draws` [images, JITTER_DRAWS], as torchvision's ColorJitter does."""
    for_order, for_factors = np.hsplit(draws, 2)
    factors = 1 + strength * (2 * for_factors - 1)
    return [_round(*each) for each in zip(JITTERED[for_order.argsort()].T, factors.T)]
