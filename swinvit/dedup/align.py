"""Laying one small grey picture over another.

A warp is an affine map of six numbers. It takes a point (x, y) in the part to a point (u, v) in the whole, all of which
run from -1 to 1.
"""

import numpy as np

from swinvit.kernels.compiling import compiled
from swinvit.kernels.simd import (
    LANES,
    Vector,
    at_least,
    at_most,
    floor,
    full,
    is_within,
    lane_numbers,
    load,
    pairs_at,
    sqrt,
    store,
    sum_of,
)

kernel = compiled(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")
inlined = compiled(forceinline=True, error_model="numpy", _nrt=False)  # these allocate nothing
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
MARGIN = 0.94  # the share of the part's side that is looked at, since its rim may hold traces of a frame
DAMPING = 0.02  # for each grid point; it keeps the warp still in directions that the picture says little about
PHOTOMETRIC_DAMPING = 1e-3  # on gain and offset, only so that the system can be solved
VARIANCE_FLOOR = 1e-3  # in squared grey levels, so that a blank picture can be standardised
MIN_SQUARED_ERROR = 0.01  # so that a near-perfect fit does not make outliers of all its small errors
WARP_UNKNOWNS = 6
UNKNOWNS = 8  # the warp's, then gain and offset
GAIN, OFFSET, ERROR = range(WARP_UNKNOWNS, UNKNOWNS + 1)
VALUE, SLOPE_U, SLOPE_V, INSIDE = range(4)  # the planes that `resample` returns


@kernel
def smoothed(image: np.ndarray) -> np.ndarray:
    """Returns the picture under a 3x3 binomial blur."""
    side = image.shape[0]
    rows = np.empty_like(image)
    result = np.empty_like(image)
    for y in range(side):
        above = max(y - 1, 0)
        below = min(y + 1, side - 1)
        for x in range(side):
            rows[y, x] = image[above, x] + 2 * image[y, x] + image[below, x]
        result[y, 0] = (3 * rows[y, 0] + rows[y, 1]) / 16
        result[y, -1] = (3 * rows[y, -1] + rows[y, -2]) / 16
        for x in range(1, side - 1):
            result[y, x] = (rows[y, x - 1] + 2 * rows[y, x] + rows[y, x + 1]) / 16
    return result


@kernel
def halved(image: np.ndarray) -> np.ndarray:
    result = np.empty((image.shape[0] // 2, image.shape[0] // 2), np.float32)
    for y in range(len(result)):
        for x in range(len(result)):
            result[y, x] = (
                np.float32(image[2 * y, 2 * x])
                + image[2 * y, 2 * x + 1]
                + image[2 * y + 1, 2 * x]
                + image[2 * y + 1, 2 * x + 1]
            ) / 4
    return result


@kernel
def _solve(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Solves a small positive definite system, given by its upper triangle, in place. LAPACK's overhead is larger."""
    size = len(vector)
    for i in range(size):
        for j in range(i + 1, size):
            factor = matrix[i, j] / matrix[i, i]
            vector[j] -= factor * vector[i]
            for k in range(j, size):
                matrix[j, k] -= factor * matrix[i, k]
    for i in range(size - 1, -1, -1):
        for j in range(i + 1, size):
            vector[i] -= matrix[i, j] * vector[j]
        vector[i] /= matrix[i, i]


@inlined
def _grid_points(first: int, grid: int) -> tuple[Vector, Vector]:
    """Returns x and y of a vector of the grid's points, which are counted row by row."""
    numbers = lane_numbers() + first
    rows = floor((numbers + 0.5) * (1 / grid))
    columns = numbers - rows * grid
    return (2 * columns + (1 - grid)) * (MARGIN / grid), (2 * rows + (1 - grid)) * (MARGIN / grid)


@inlined
def _sample(image: np.ndarray, u: Vector, v: Vector) -> tuple[Vector, Vector, Vector]:
    """Returns the bilinear values at those points, and their slopes along u and v."""
    side = len(image)
    last = side - 1.001  # just short of the last pixel, so that there is always a next one
    column = at_most(at_least(u * (side / 2) + (side - 1) / 2, 0), last)
    row = at_most(at_least(v * (side / 2) + (side - 1) / 2, 0), last)
    across = column - floor(column)
    down = row - floor(row)
    corner = floor(row) * side + floor(column)
    top_left, top_right = pairs_at(image, corner)
    bottom_left, bottom_right = pairs_at(image, corner + side)
    along_top = top_right - top_left
    along_bottom = bottom_right - bottom_left
    top = top_left + across * along_top
    bottom = bottom_left + across * along_bottom
    slope_u = (along_top + down * (along_bottom - along_top)) * (side / 2)
    slope_v = (bottom - top) * (side / 2)
    return top + down * (bottom - top), slope_u, slope_v


@kernel
def _resample_flat(image: np.ndarray, warp: np.ndarray, grid: int) -> np.ndarray:
    assert grid * grid % LANES == 0
    planes = np.empty((4, grid * grid), np.float32)
    for first in range(0, grid * grid, LANES):
        x, y = _grid_points(first, grid)
        u = x * warp[0] + y * warp[1] + warp[2]
        v = x * warp[3] + y * warp[4] + warp[5]
        values, slope_u, slope_v = _sample(image, u, v)
        store(planes, VALUE, first, values)
        store(planes, SLOPE_U, first, slope_u)
        store(planes, SLOPE_V, first, slope_v)
        store(planes, INSIDE, first, is_within(u, 1) * is_within(v, 1))
    return planes


@kernel
def resample(image: np.ndarray, warp: np.ndarray, grid: int) -> np.ndarray:
    """Returns [4, grid, grid]: the warped picture, its two slopes, and 1 where the point lies within it."""
    return _resample_flat(image, warp, grid).reshape(4, grid, grid)


@kernel
def warped(pictures: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Returns each picture as it is seen through the warp, with its rim and at its own size."""
    to_the_rim = warp / np.array([MARGIN, MARGIN, 1, MARGIN, MARGIN, 1])
    result = np.empty(pictures.shape, np.float32)
    for n, picture in enumerate(pictures):
        result[n] = resample(picture.astype(np.float32), to_the_rim, len(picture))[VALUE]
    return result


@inlined
def _dot(terms: np.ndarray, first: int, second: int) -> np.float32:
    sums = full(0)
    for n in range(0, terms.shape[1], LANES):
        sums += load(terms, first, n) * load(terms, second, n)
    return sum_of(sums)


@inlined
def _mean_and_gain(planes: np.ndarray, weights: np.ndarray, total_weight: float) -> tuple[float, float]:
    """Returns what gives the values a weighted mean of 0 and variance of 1."""
    sums = squares = full(0)
    for n in range(0, planes.shape[1], LANES):
        sums += load(weights, 0, n) * load(planes, VALUE, n)
    mean = sum_of(sums) / total_weight
    for n in range(0, planes.shape[1], LANES):
        centred = load(planes, VALUE, n) - mean
        squares += load(weights, 0, n) * centred * centred
    return mean, 1 / np.sqrt(sum_of(squares) / total_weight + VARIANCE_FLOOR)


@inlined
def _linearise(given: np.ndarray, seen: np.ndarray, grid: int, weights: np.ndarray, terms: np.ndarray) -> None:
    """Fills `terms` with the weighted Jacobian's columns and then the errors, and renews the weights [1, points]."""
    count = grid * grid
    weight_sums = full(0)
    for n in range(0, count, LANES):
        store(weights, 0, n, load(weights, 0, n) * load(seen, INSIDE, n))
        weight_sums += load(weights, 0, n)
    total_weight = sum_of(weight_sums) + 1e-6
    given_mean, given_gain = _mean_and_gain(given, weights, total_weight)
    mean, gain = _mean_and_gain(seen, weights, total_weight)

    squared_errors = full(0)
    for n in range(0, count, LANES):
        errors = (load(given, VALUE, n) - given_mean) * given_gain - (load(seen, VALUE, n) - mean) * gain
        store(terms, ERROR, n, errors)
        squared_errors += load(weights, 0, n) * errors * errors
    cauchy_scale = 2 * max(sum_of(squared_errors) / total_weight, MIN_SQUARED_ERROR)

    for n in range(0, count, LANES):
        errors = load(terms, ERROR, n)
        store(weights, 0, n, cauchy_scale / (cauchy_scale + errors * errors))
        root = sqrt(load(weights, 0, n)) * load(seen, INSIDE, n)
        x, y = _grid_points(n, grid)
        for first_term, slope in ((0, SLOPE_U), (3, SLOPE_V)):  # the warp's two rows
            by_shift = load(seen, slope, n) * gain * root
            store(terms, first_term, n, by_shift * x)
            store(terms, first_term + 1, n, by_shift * y)
            store(terms, first_term + 2, n, by_shift)
        store(terms, GAIN, n, (load(seen, VALUE, n) - mean) * gain * root)
        store(terms, OFFSET, n, root)
        store(terms, ERROR, n, errors * root)


@kernel
def align(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, grid: int, rounds: int) -> None:
    """Refines `warp` by Gauss-Newton, with gain and offset free and outliers, such as added text, weighted down."""
    count = grid * grid
    given = _resample_flat(part, IDENTITY, grid)
    weights = np.ones((1, count), np.float32)
    terms = np.empty((UNKNOWNS + 1, count), np.float32)
    matrix = np.empty((UNKNOWNS, UNKNOWNS))
    step = np.empty(UNKNOWNS)
    for _ in range(rounds):
        _linearise(given, _resample_flat(whole, warp, grid), grid, weights, terms)

        # The normal equations.
        for i in range(UNKNOWNS):
            for j in range(i, UNKNOWNS):
                matrix[i, j] = _dot(terms, i, j)
            matrix[i, i] += DAMPING * count if i < WARP_UNKNOWNS else PHOTOMETRIC_DAMPING
            step[i] = _dot(terms, i, ERROR)
        _solve(matrix, step)
        if not np.abs(step[:WARP_UNKNOWNS]).max() < 1:  # a leap or NaN: the pictures give nothing to hold on to
            return
        warp += step[:WARP_UNKNOWNS]
