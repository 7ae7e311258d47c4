"""Whether two fingerprints show the same picture: align them, then ask whether their fine detail agrees all over.

Any two edges can be made to agree, and a horizon or an outline is little more. So in each of 16 blocks only the slopes
*along* its main direction are compared, which is texture that look-alikes do not share.
"""

import numpy as np

from swinvit.dedup.align import IDENTITY, align, halved, kernel, resample, smoothed
from swinvit.dedup.views import WARPS

VERSION = 3  # of the search and this test together
THRESHOLD = 0.55
GRID, BLOCKS = 32, 4
NOISE = 0.02  # squared grey levels a pixel; detail below this is no evidence
MIN_EDGE_CORRELATION = 0.72
TWO_TONE_SHARE = 0.88  # of the pixels. Drawn shapes have 0.9 or more, and a bird in a plain sky about 0.85
MIN_FINENESS = 0.042  # about that of a picture of 20 pixels
PATIENCE = 4  # rejected candidates after which an image's less likely ones are left


@kernel
def _slopes(image: np.ndarray, i: int, j: int) -> tuple[float, float]:
    falling, rising = image[i + 1, j + 1] - image[i, j], image[i, j + 1] - image[i + 1, j]
    return falling + rising, falling - rising


@kernel
def _add(sums: np.ndarray, row: int, xx: float, xy: float, yy: float) -> None:
    sums[row, 0], sums[row, 1], sums[row, 2] = sums[row, 0] + xx, sums[row, 1] + xy, sums[row, 2] + yy


@kernel
def _moments(first: np.ndarray, second: np.ndarray, inside: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    """Sums of xx, xy and yy of the slopes in a block: the first's, the second's, and of the two together."""
    sums = np.zeros((3, 3))
    for i in range(top, min(len(first) - 1, top + size)):
        for j in range(left, min(len(first) - 1, left + size)):
            if inside[i, j] and inside[i + 1, j + 1]:
                (ax, ay), (bx, by) = _slopes(first, i, j), _slopes(second, i, j)
                _add(sums, 0, ax * ax, ax * ay, ay * ay)
                _add(sums, 1, bx * bx, bx * by, by * by)
                _add(sums, 2, ax * bx, (ax * by + ay * bx) / 2, ay * by)
    return sums


@kernel
def _edge_correlation(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, grid: int) -> float:
    seen = resample(whole, warp, grid)
    sums = _moments(resample(part, IDENTITY, grid)[0], seen[0], seen[3], 0, 0, grid)
    return (sums[2, 0] + sums[2, 2]) / np.sqrt((sums[0, 0] + sums[0, 2]) * (sums[1, 0] + sums[1, 2]) + 1e-6)


@kernel
def _evidence(part: np.ndarray, whole: np.ndarray, warp: np.ndarray) -> float:
    """The mean over blocks of Fisher's z of the correlation."""
    seen, size, total = resample(whole, warp, GRID), GRID // BLOCKS, 0.0
    first, second = smoothed(resample(part, IDENTITY, GRID)[0]), smoothed(seen[0])
    first, second = first - smoothed(first), second - smoothed(second)
    for block in range(BLOCKS * BLOCKS):
        sums = _moments(first, second, seen[3], block // BLOCKS * size, block % BLOCKS * size, size)
        both = sums[0] + sums[1]
        angle = np.arctan2(2 * both[1], both[0] - both[2]) / 2
        along = sums[:, 0] * np.sin(angle) ** 2 - sums[:, 1] * np.sin(2 * angle) + sums[:, 2] * np.cos(angle) ** 2
        correlation = along[2] / np.sqrt((along[0] + NOISE * size**2) * (along[1] + NOISE * size**2))
        total += np.arctanh(min(max(correlation, 0.0), 0.99))
    return total / BLOCKS**2


@kernel
def _tones(image: np.ndarray) -> tuple[float, float]:
    """The share of the variance that two grey levels explain (Otsu, 1979), and of the pixels that are at two levels."""
    shares = np.bincount(image.ravel(), minlength=256) / image.size
    below, moment = np.cumsum(shares), np.cumsum(shares * np.arange(256))
    variance = (shares * (np.arange(256) - moment[-1]) ** 2).sum()
    between = (moment[-1] * below - moment) ** 2 / (below * (1 - below) + 1e-9)
    flat, reach = 0.0, int(min(4, np.sqrt(variance) / 8))
    for _ in range(2):
        peak = shares.argmax()
        flat += shares[max(0, peak - reach) : peak + reach + 1].sum()
        shares[max(0, peak - reach) : peak + reach + 1] = 0
    return between.max() / (variance + 1e-9), flat


@kernel
def _fineness(image: np.ndarray) -> float:
    """How much of its detail is fine: under 0.04 for a picture of 8 pixels, and 0.05 to 0.13 for one of 32."""
    once = smoothed(image)
    detail = once - smoothed(once)
    return ((detail - smoothed(detail))[2:-2, 2:-2] ** 2).sum() / ((detail[2:-2, 2:-2] ** 2).sum() + 1e-6)


@kernel
def count_unverifiable(pictures: np.ndarray) -> int:
    """How many are so flat or so coarse that `similarity` could not tell a copy of them from a look-alike."""
    count = 0
    for picture in pictures:
        count += _tones(picture)[1] >= TWO_TONE_SHARE or _fineness(picture.astype(np.float32)) < MIN_FINENESS
    return count


@kernel
def similarity(part: np.ndarray, whole: np.ndarray, warp: np.ndarray) -> float:
    """From 0 to 1. `warp` is a first guess at where `part` lies in `whole`."""
    first, second = halved(part), halved(whole)
    align(smoothed(first), smoothed(second), warp, 12, 3)
    if not _edge_correlation(first, second, warp, 16) >= MIN_EDGE_CORRELATION:
        return 0.0
    (contrast, flat), (other_contrast, other_flat) = _tones(part), _tones(whole)
    if min(flat, other_flat) >= TWO_TONE_SHARE:
        return 0.0  # blank or two-tone: the same shape does not make it the same picture
    if (part == whole).all():
        return 1.0
    align(first, second, warp, 20, 3)
    first, second = part.astype(np.float32), whole.astype(np.float32)
    if max(_fineness(first), _fineness(second)) < MIN_FINENESS:
        return 0.0  # too few pixels in either to tell a copy from a look-alike
    align(first, second, warp, 28, 2)
    # Strokes and silhouettes, such as handwritten digits, resemble each other far more than photographs do.
    handicap = 0.6 * min(max((min(contrast, other_contrast) - 0.72) / 0.12, 0.0), 1.0)
    return np.tanh(max(_evidence(first, second, warp) - handicap, 0.0))


@kernel
def verify(corpus: np.ndarray, tests: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """A score for each row of `Searcher.candidates`."""
    scores, rejected = np.zeros(len(candidates), np.float32), np.zeros(len(corpus), np.int32)
    for n in range(len(candidates)):
        image, test, mirrored, view, corpus_is_part = candidates[n]
        if rejected[image] < PATIENCE:
            part, whole = (corpus[image], tests[test]) if corpus_is_part else (tests[test], corpus[image])
            scores[n] = similarity(np.ascontiguousarray(part[:, ::-1]) if mirrored else part, whole, WARPS[view].copy())
            rejected[image] += scores[n] < THRESHOLD
    return scores
