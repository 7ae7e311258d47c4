"""Whether two fingerprints show the same picture: align them, then ask whether their fine detail agrees all over.

Any two edges can be made to agree, and a horizon or an outline is little more. So in each of 16 blocks only the slopes
*along* its main direction are compared, which is texture that look-alikes do not share.
"""

import numpy as np

from swinvit.dedup.align import IDENTITY, INSIDE, MARGIN, VALUE, align, halved, inlined, kernel, resample, smoothed
from swinvit.dedup.search import Candidates
from swinvit.kernels.simd import LANES, Vector, full, load_some, sum_of

VERSION = 4  # of the search and this test together
THRESHOLD = 0.55  # a pair with this similarity is a copy; benchmarks/copies.py measures what that finds and mistakes

# Alignment goes from coarse to fine, so that most look-alikes cost only the first stage. Grids are in points a side.
COARSE_GRID = 12
COARSE_ROUNDS = 3
MIDDLE_GRID = 20
MIDDLE_ROUNDS = 3
FINE_GRID = 28
FINE_ROUNDS = 2
EDGE_GRID = 16
MIN_EDGE_CORRELATION = 0.72  # after the coarse stage; a pair whose edges agree less is not worth the finer ones

# What covers part of a picture is taken to fit one of these, in pixels of a halved fingerprint. Each is about a sixth.
COVER_SHAPES = ((9, 9), (7, 13), (13, 7), (4, 24), (24, 4))
# Nearly all the rest must then be the same, or different photos under one banner would pass.
UNLIKE_LEVELS = 16
MAX_SHARE_UNLIKE = 0.06

BLURRED_BELOW_AREA = 0.45  # a smaller part has finer detail than the whole can show of it
DETAIL_GRID = 32
BLOCKS = 4  # along each side of that grid
NOISE = 0.02  # squared grey levels a pixel; detail below this is no evidence
MAX_CORRELATION = 0.99  # Fisher's z has no bound, so one perfect block could otherwise outvote all the rest

LEVELS = 256
# A tone is a peak of the histogram with the levels around it: an eighth of a standard deviation, and 4 at most.
TONE_REACHES_A_DEVIATION = 8
MAX_TONE_REACH = 4
TWO_TONE_SHARE = 0.88  # of the pixels. Drawn shapes have 0.9 or more, and a bird in a plain sky about 0.85
MIN_FINENESS = 0.042  # about that of a picture of 20 pixels
RIM = 2  # pixels, where the blurs run off the picture

# Strokes and silhouettes, such as handwritten digits, resemble each other far more than photographs do. They need more
# evidence, by a handicap that grows with the share of their variance that two grey levels explain.
HANDICAP_FROM = 0.72
HANDICAP_RAMP = 0.12  # it is full at this much more
MAX_HANDICAP = 0.6  # in Fisher's z

FIRST, SECOND, CROSS = range(3)  # the rows of `_moments`
XX, XY, YY = range(3)  # and its columns


@inlined
def _slopes(image: np.ndarray, i: int, left: int, count: int) -> tuple[Vector, Vector]:
    """Returns the slopes along x and y of `count` squares of 2x2 pixels in row i, from their diagonals."""
    falling = load_some(image, i + 1, left + 1, count) - load_some(image, i, left, count)
    rising = load_some(image, i, left + 1, count) - load_some(image, i + 1, left, count)
    return falling + rising, falling - rising


@kernel
def _moments(first: np.ndarray, second: np.ndarray, inside: np.ndarray, top: int, left: int, size: int) -> np.ndarray:
    """Returns a block's structure tensors [3, 3]: the first picture's, the second's, and that of the two together."""
    count = min(size, len(first) - 1 - left)
    assert count <= LANES
    first_xx = first_xy = first_yy = second_xx = second_xy = second_yy = cross_xx = cross_xy = cross_yy = full(0)
    for i in range(top, min(len(first) - 1, top + size)):
        is_inside = load_some(inside, i, left, count) * load_some(inside, i + 1, left + 1, count)
        ax, ay = _slopes(first, i, left, count)
        bx, by = _slopes(second, i, left, count)
        ax, ay, bx, by = ax * is_inside, ay * is_inside, bx * is_inside, by * is_inside
        first_xx, first_xy, first_yy = first_xx + ax * ax, first_xy + ax * ay, first_yy + ay * ay
        second_xx, second_xy, second_yy = second_xx + bx * bx, second_xy + bx * by, second_yy + by * by
        cross_xx, cross_xy, cross_yy = cross_xx + ax * bx, cross_xy + (ax * by + ay * bx) * 0.5, cross_yy + ay * by
    of_first = sum_of(first_xx), sum_of(first_xy), sum_of(first_yy)
    of_second = sum_of(second_xx), sum_of(second_xy), sum_of(second_yy)
    of_both = sum_of(cross_xx), sum_of(cross_xy), sum_of(cross_yy)
    return np.array((of_first, of_second, of_both))


@kernel
def _most_different_box(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns its top, left, bottom and right, as shares of the side. It has one of the COVER_SHAPES."""
    side = len(first)
    sums = np.zeros((side + 1, side + 1))  # of the squared differences above and to the left
    for i in range(side):
        for j in range(side):
            sums[i + 1, j + 1] = (first[i, j] - second[i, j]) ** 2 + sums[i, j + 1] + sums[i + 1, j] - sums[i, j]
    most = -1.0
    best = (0, 0, 0, 0)
    for height, width in COVER_SHAPES:
        for top in range(side - height + 1):
            for left in range(side - width + 1):
                bottom = top + height
                right = left + width
                inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
                if inside > most:
                    most = inside
                    best = (top, left, bottom, right)
    return np.array(best) / side


@kernel
def _share_unlike(first: np.ndarray, second: np.ndarray, hole: np.ndarray) -> float:
    """Returns the share of all pixels that lie outside the hole and clearly differ."""
    differs = np.abs(first - second) > UNLIKE_LEVELS
    top, left, bottom, right = np.rint(hole * len(first)).astype(np.int64)
    differs[top:bottom, left:right] = False
    return differs.mean()


@kernel
def _seen_but_for(hole: np.ndarray, whole: np.ndarray, warp: np.ndarray, grid: int) -> np.ndarray:
    """Returns what `resample` does, with the points in the hole, and those next to them, counted as outside."""
    seen = resample(whole, warp, grid)
    if hole.any():
        top, left, bottom, right = ((hole - 0.5) / MARGIN + 0.5) * grid
        seen[INSIDE, max(0, int(top - 0.5)) : int(bottom + 1.5), max(0, int(left - 0.5)) : int(right + 1.5)] = 0
    return seen


@kernel
def _edge_correlation(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, hole: np.ndarray) -> float:
    seen = _seen_but_for(hole, whole, warp, EDGE_GRID)
    given = resample(part, IDENTITY, EDGE_GRID)
    sums = _moments(given[VALUE], seen[VALUE], seen[INSIDE], 0, 0, EDGE_GRID)
    shared = sums[CROSS, XX] + sums[CROSS, YY]
    first_energy = sums[FIRST, XX] + sums[FIRST, YY]
    second_energy = sums[SECOND, XX] + sums[SECOND, YY]
    return shared / np.sqrt(first_energy * second_energy + 1e-6)


@kernel
def _detail(image: np.ndarray) -> np.ndarray:
    """Returns the difference of two blurs, which leaves out both the shading and the noise of single pixels."""
    once = smoothed(image)
    return once - smoothed(once)


@kernel
def _evidence(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, hole: np.ndarray) -> float:
    """Returns the mean over blocks of Fisher's z of the correlation along the block's main direction."""
    seen = _seen_but_for(hole, whole, warp, DETAIL_GRID)
    first = _detail(resample(part, IDENTITY, DETAIL_GRID)[VALUE])
    second = _detail(seen[VALUE])
    size = DETAIL_GRID // BLOCKS
    noise = NOISE * size**2
    total = 0.0
    for block in range(BLOCKS * BLOCKS):
        top = block // BLOCKS * size
        left = block % BLOCKS * size
        sums = _moments(first, second, seen[INSIDE], top, left, size)
        both = sums[FIRST] + sums[SECOND]
        angle = np.arctan2(2 * both[XY], both[XX] - both[YY]) / 2  # across the main edges
        along = sums[:, XX] * np.sin(angle) ** 2 - sums[:, XY] * np.sin(2 * angle) + sums[:, YY] * np.cos(angle) ** 2
        correlation = along[CROSS] / np.sqrt((along[FIRST] + noise) * (along[SECOND] + noise))
        total += np.arctanh(min(max(correlation, 0.0), MAX_CORRELATION))
    return total / BLOCKS**2


@kernel
def _tones(image: np.ndarray) -> tuple[float, float]:
    """Returns the share of the variance that two levels explain (Otsu, 1979), and of the pixels at two tones."""
    shares = np.bincount(image.ravel(), minlength=LEVELS) / image.size
    below = np.cumsum(shares)
    moment = np.cumsum(shares * np.arange(LEVELS))
    mean = moment[-1]
    variance = (shares * (np.arange(LEVELS) - mean) ** 2).sum()
    between_classes = (mean * below - moment) ** 2 / (below * (1 - below) + 1e-9)
    separability = between_classes.max() / (variance + 1e-9)

    reach = int(min(MAX_TONE_REACH, np.sqrt(variance) / TONE_REACHES_A_DEVIATION))
    two_tone_share = 0.0
    for _ in range(2):
        peak = shares.argmax()
        tone = shares[max(0, peak - reach) : peak + reach + 1]
        two_tone_share += tone.sum()
        tone[:] = 0
    return separability, two_tone_share


@kernel
def _fineness(image: np.ndarray) -> float:
    """Returns how much of its detail is fine: under 0.04 for a picture of 8 pixels, and 0.05 to 0.13 for one of 32."""
    detail = _detail(image)
    finest = detail - smoothed(detail)
    return (finest[RIM:-RIM, RIM:-RIM] ** 2).sum() / ((detail[RIM:-RIM, RIM:-RIM] ** 2).sum() + 1e-6)


@kernel
def _area_of(warp: np.ndarray) -> float:
    return abs(warp[0] * warp[4] - warp[1] * warp[3])


@kernel
def _handicap(separability: float) -> float:
    ramp = (separability - HANDICAP_FROM) / HANDICAP_RAMP
    return MAX_HANDICAP * min(max(ramp, 0.0), 1.0)


@kernel
def count_unverifiable(pictures: np.ndarray) -> int:
    """Counts those so flat or so coarse that `similarity` could not tell a copy of them from a look-alike."""
    count = 0
    for picture in pictures:
        _, two_tone_share = _tones(picture)
        if two_tone_share >= TWO_TONE_SHARE or _fineness(picture.astype(np.float32)) < MIN_FINENESS:
            count += 1
    return count


@kernel
def similarity(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, is_covered: bool) -> float:
    """Returns a score from 0 to 1. `warp` is a first guess at where `part` lies in `whole`, and is refined in place.

    With `is_covered`, the box where they differ most is left out. A cover would mislead alignment, so there is none.
    """
    small_part = halved(part)
    small_whole = halved(whole)
    hole = np.zeros(4)
    if is_covered:
        hole = _most_different_box(small_part, small_whole)
        if _share_unlike(small_part, small_whole, hole) > MAX_SHARE_UNLIKE:
            return 0.0
    else:
        align(smoothed(small_part), smoothed(small_whole), warp, COARSE_GRID, COARSE_ROUNDS)
    if not _edge_correlation(small_part, small_whole, warp, hole) >= MIN_EDGE_CORRELATION:  # NaN fails too
        return 0.0

    part_separability, part_two_tone = _tones(part)
    whole_separability, whole_two_tone = _tones(whole)
    if min(part_two_tone, whole_two_tone) >= TWO_TONE_SHARE:
        return 0.0  # blank or two-tone: the same shape does not make it the same picture
    if (part == whole).all():
        return 1.0

    full_part = part.astype(np.float32)
    full_whole = whole.astype(np.float32)
    matched_part = smoothed(full_part) if _area_of(warp) < BLURRED_BELOW_AREA else full_part
    if not is_covered:
        align(small_part, small_whole, warp, MIDDLE_GRID, MIDDLE_ROUNDS)
        align(matched_part, full_whole, warp, FINE_GRID, FINE_ROUNDS)
    handicap = _handicap(min(part_separability, whole_separability))
    score = np.tanh(max(_evidence(matched_part, full_whole, warp, hole) - handicap, 0.0))
    if score >= THRESHOLD and max(_fineness(full_part), _fineness(full_whole)) < MIN_FINENESS:
        return 0.0  # too few pixels in either to tell a copy from a look-alike
    return score


@kernel
def verify(
    corpus: np.ndarray, tests: np.ndarray, candidates: Candidates, patience: int, is_covered: bool
) -> np.ndarray:
    """Returns a score for each candidate. An image's are left at 0 once `patience` of them have been rejected."""
    scores = np.zeros(len(candidates.images), np.float32)
    rejected = np.zeros(len(corpus), np.int32)
    for n, image in enumerate(candidates.images):
        if rejected[image] >= patience:
            continue
        test = tests[candidates.tests[n]]
        part = corpus[image] if candidates.corpus_is_part[n] else test
        whole = test if candidates.corpus_is_part[n] else corpus[image]
        scores[n] = similarity(part, whole, candidates.warps[n].copy(), is_covered)
        if scores[n] < THRESHOLD:
            rejected[image] += 1
    return scores
