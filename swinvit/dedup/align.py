"""Laying one small grey picture over another.

A warp is six numbers that take a place in the part to a place in the whole, both from -1 to 1.
"""

import numpy as np

from swinvit.dedup.compiling import compiled

kernel = compiled(fastmath={"reassoc", "contract", "arcp", "nsz"}, error_model="numpy")
IDENTITY = np.array([1.0, 0, 0, 0, 1, 0])
MARGIN = 0.94  # of the part is looked at
DAMPING = 0.02


@kernel
def sample(image: np.ndarray, x: float, y: float) -> tuple[float, float, float]:
    """The value at a place, and its slopes along x and y."""
    side = image.shape[0]
    u, v = min(max((x + 1) * side / 2 - 0.5, 0.0), side - 1.001), min(max((y + 1) * side / 2 - 0.5, 0.0), side - 1.001)
    i, j = int(v), int(u)
    along_top, along_bottom = image[i, j + 1] - image[i, j], image[i + 1, j + 1] - image[i + 1, j]
    top, bottom = image[i, j] + (u - j) * along_top, image[i + 1, j] + (u - j) * along_bottom
    return (
        top + (v - i) * (bottom - top),
        (along_top + (v - i) * (along_bottom - along_top)) * side / 2,
        (bottom - top) * side / 2,
    )


@kernel
def smoothed(image: np.ndarray) -> np.ndarray:
    """A 3x3 binomial blur."""
    side = image.shape[0]
    rows, result = np.empty_like(image), np.empty_like(image)
    for y in range(side):
        above, below = max(y - 1, 0), min(y + 1, side - 1)
        for x in range(side):
            rows[y, x] = image[above, x] + 2 * image[y, x] + image[below, x]
        result[y, 0], result[y, -1] = (3 * rows[y, 0] + rows[y, 1]) / 16, (3 * rows[y, -1] + rows[y, -2]) / 16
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
    """In place, for a small positive definite system given by its upper triangle. LAPACK's overhead is larger."""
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
def _place(index: int, grid: int) -> float:
    return (2 * index + 1 - grid) * MARGIN / grid


@kernel
def resample(image: np.ndarray, warp: np.ndarray, grid: int) -> np.ndarray:
    """[4, grid, grid]: the warped picture, its two slopes, and 1 where the place lies within it."""
    result = np.empty((4, grid, grid), np.float32)
    for i in range(grid):
        for j in range(grid):
            x, y = _place(j, grid), _place(i, grid)
            u, v = warp[0] * x + warp[1] * y + warp[2], warp[3] * x + warp[4] * y + warp[5]
            result[0, i, j], result[1, i, j], result[2, i, j] = sample(image, u, v)
            result[3, i, j] = max(abs(u), abs(v)) <= 1
    return result


@kernel
def _dot(first: np.ndarray, second: np.ndarray) -> np.float32:
    total = np.float32(0)
    for n in range(len(first)):
        total += first[n] * second[n]
    return total


@kernel
def _standardised(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.float32]:
    total = weights.sum() + np.float32(1e-6)
    centred = values - _dot(values, weights) / total
    scale = np.float32(1 / np.sqrt(_dot(centred * weights, centred) / total + 1e-3))
    return centred * scale, scale


@kernel
def align(part: np.ndarray, whole: np.ndarray, warp: np.ndarray, grid: int, rounds: int) -> None:
    """Refines `warp` by Gauss-Newton, with gain and offset free and outliers, such as added text, weighted down."""
    count, given = grid * grid, resample(part, IDENTITY, grid)[0].ravel()
    x, y = np.empty((2, count), np.float32)
    for n in range(count):
        x[n], y[n] = _place(n % grid, grid), _place(n // grid, grid)
    weights, terms = np.ones(count, np.float32), np.empty((9, count), np.float32)
    matrix, step = np.empty((8, 8)), np.empty(8)
    for _ in range(rounds):
        seen = resample(whole, warp, grid).reshape(4, count)
        weights *= seen[3]
        (target, _), (values, gain) = _standardised(given, weights), _standardised(seen[0], weights)
        errors = target - values
        usual = np.float32(2 * max(_dot(errors * weights, errors) / (weights.sum() + 1e-6), 0.01))
        for n in range(count):
            weights[n] = usual / (usual + errors[n] * errors[n])
            root = np.sqrt(weights[n]) * seen[3, n]
            by_u, by_v = seen[1, n] * gain * root, seen[2, n] * gain * root
            terms[0, n], terms[1, n], terms[2, n] = by_u * x[n], by_u * y[n], by_u
            terms[3, n], terms[4, n], terms[5, n] = by_v * x[n], by_v * y[n], by_v
            terms[6, n], terms[7, n], terms[8, n] = values[n] * root, root, errors[n] * root
        for i in range(8):
            for j in range(i, 8):
                matrix[i, j] = _dot(terms[i], terms[j])
            matrix[i, i] += DAMPING * count if i < 6 else 1e-3
            step[i] = _dot(terms[i], terms[8])
        _solve(matrix, step)
        if not np.abs(step[:6]).max() < 1:  # nothing to hold on to
            return
        warp += step[:6]
