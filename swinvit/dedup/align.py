"""Laying one small grey picture over another.

A warp is an affine map of six numbers. It takes a point (x, y) in the part to a point (u, v) in the whole, all of which
run from -1 to 1.
"""

import numpy as np

from swinvit.kernels.compiling import compiled

kernel = compiled(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
MARGIN = 0.94  # the share of the part's side that is looked at, since its rim may hold traces of a frame
DAMPING = 0.02  # for each grid point; it keeps the warp still in directions that the picture says little about
PHOTOMETRIC_DAMPING = 1e-3  # on gain and offset, only so that the system can be solved
VARIANCE_FLOOR = 1e-3  # in squared grey levels, so that a blank picture can be standardised
MIN_SQUARED_ERROR = 0.01  # so that a near-perfect fit does not make outliers of all its small errors
WARP_UNKNOWNS = 6
UNKNOWNS = 8  # the warp's, then gain and offset
VALUE, SLOPE_U, SLOPE_V, INSIDE = range(4)  # the planes that `resample` returns


@compiled(inline="always")
def sample(image: np.ndarray, x: np.float32, y: np.float32) -> tuple[np.float32, np.float32, np.float32]:
    """Returns the bilinear value at a point, and its slopes along x and y. All is fp32 and unsigned, to vectorise."""
    half_side = np.float32(image.shape[0] / 2)
    middle = np.float32(image.shape[0] / 2 - 0.5)
    last = np.float32(image.shape[0] - 1.001)  # just short of the last pixel, so that there is always a next one
    column = min(last, max(np.float32(0), x * half_side + middle))
    row = min(last, max(np.float32(0), y * half_side + middle))
    i, below = np.uint32(row), np.uint32(np.uint32(row) + 1)
    j, beside = np.uint32(column), np.uint32(np.uint32(column) + 1)
    down = row - np.float32(i)
    across = column - np.float32(j)
    along_top = image[i, beside] - image[i, j]
    along_bottom = image[below, beside] - image[below, j]
    top = image[i, j] + across * along_top
    bottom = image[below, j] + across * along_bottom
    slope_x = (along_top + down * (along_bottom - along_top)) * half_side
    slope_y = (bottom - top) * half_side
    return top + down * (bottom - top), slope_x, slope_y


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


@kernel
def _coordinate(index: int, grid: int) -> float:
    return (2 * index + 1 - grid) * MARGIN / grid


@kernel
def resample(image: np.ndarray, warp: np.ndarray, grid: int) -> np.ndarray:
    """Returns [4, grid, grid]: the warped picture, its two slopes, and 1 where the point lies within it."""
    result = np.empty((4, grid, grid), np.float32)
    first = _coordinate(0, grid)
    spacing = _coordinate(1, grid) - first
    u_step = np.float32(warp[0] * spacing)
    v_step = np.float32(warp[3] * spacing)
    for i in range(grid):
        first_u = np.float32(warp[0] * first + warp[1] * (first + i * spacing) + warp[2])
        first_v = np.float32(warp[3] * first + warp[4] * (first + i * spacing) + warp[5])
        for j in range(grid):
            u = first_u + np.float32(j) * u_step
            v = first_v + np.float32(j) * v_step
            result[VALUE, i, j], result[SLOPE_U, i, j], result[SLOPE_V, i, j] = sample(image, u, v)
            result[INSIDE, i, j] = max(abs(u), abs(v)) <= 1
    return result


@kernel
def warped(pictures: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Returns each picture as it is seen through the warp, with its rim and at its own size."""
    to_the_rim = warp / np.array([MARGIN, MARGIN, 1, MARGIN, MARGIN, 1])
    result = np.empty(pictures.shape, np.float32)
    for n, picture in enumerate(pictures):
        result[n] = resample(picture.astype(np.float32), to_the_rim, len(picture))[VALUE]
    return result


@kernel
def _dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for n in range(len(first)):
        total += first[n] * second[n]
    return total


@kernel
def _standardised(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.float32]:
    """Returns the values with a weighted mean of 0 and variance of 1, and the gain that this took."""
    total = weights.sum() + np.float32(1e-6)
    centred = values - _dot(values, weights) / total
    variance = _dot(centred * weights, centred) / total
    gain = np.float32(1 / np.sqrt(variance + VARIANCE_FLOOR))
    return centred * gain, gain


@kernel
def align(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, grid: int, rounds: int) -> None:
    """Refines `warp` by Gauss-Newton, with gain and offset free and outliers, such as added text, weighted down."""
    count = grid * grid
    given = resample(part, IDENTITY, grid)[VALUE].ravel()
    x, y = np.empty((2, count), np.float32)
    for i in range(grid):
        for j in range(grid):
            x[i * grid + j] = _coordinate(j, grid)
            y[i * grid + j] = _coordinate(i, grid)
    weights = np.ones(count, np.float32)
    terms = np.empty((UNKNOWNS + 1, count), np.float32)  # the weighted Jacobian's columns, and then the errors
    matrix = np.empty((UNKNOWNS, UNKNOWNS))
    step = np.empty(UNKNOWNS)
    for _ in range(rounds):
        seen = resample(whole, warp, grid).reshape(4, count)  # [4, grid, grid] -> [4, count]
        weights *= seen[INSIDE]
        target = _standardised(given, weights)[0]
        values, gain = _standardised(seen[VALUE], weights)
        errors = target - values
        mean_squared_error = _dot(errors * weights, errors) / (weights.sum() + 1e-6)
        cauchy_scale = np.float32(2 * max(mean_squared_error, MIN_SQUARED_ERROR))
        for n in range(count):
            weights[n] = cauchy_scale / (cauchy_scale + errors[n] * errors[n])
            root = np.sqrt(weights[n]) * seen[INSIDE, n]
            by_u = seen[SLOPE_U, n] * gain * root
            by_v = seen[SLOPE_V, n] * gain * root
            # The warp's row for u, its row for v, and then gain, offset and error.
            terms[0, n], terms[1, n], terms[2, n] = by_u * x[n], by_u * y[n], by_u
            terms[3, n], terms[4, n], terms[5, n] = by_v * x[n], by_v * y[n], by_v
            terms[6, n], terms[7, n], terms[8, n] = values[n] * root, root, errors[n] * root

        # The normal equations.
        for i in range(UNKNOWNS):
            for j in range(i, UNKNOWNS):
                matrix[i, j] = _dot(terms[i], terms[j])
            matrix[i, i] += DAMPING * count if i < WARP_UNKNOWNS else PHOTOMETRIC_DAMPING
            step[i] = _dot(terms[i], terms[UNKNOWNS])
        _solve(matrix, step)
        if not np.abs(step[:WARP_UNKNOWNS]).max() < 1:  # a leap or NaN: the pictures give nothing to hold on to
            return
        warp += step[:WARP_UNKNOWNS]
