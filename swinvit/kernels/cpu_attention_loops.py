"""Attention within windows on a CPU, one head of one window at a time, so that all of it stays in the cache.

Scores are held as [keys, queries], so that the softmax adds whole vectors. Every buffer's sides are multiples of LANES.
The backward pass computes the probabilities again, which is quicker than fetching them from memory.
"""

from typing import NamedTuple

import numpy as np

from swinvit.kernels.compiling import compiled
from swinvit.kernels.simd import LANES, at_least, exp, full, load, load_some, prefetch, store, store_some

ROWS = 4  # of a product that are summed at once, each in a vector of its own
Q, K, V = range(3)

step = compiled(_nrt=False)  # these allocate nothing, and counting references to their arrays would be slow


class Problem(NamedTuple):
    qkv: np.ndarray  # [images * tokens, 3 * heads * head_dim]
    tokens: np.ndarray  # [windows, N], the token at each place
    bias: np.ndarray  # [windows, heads, keys, queries], or without any keys
    head_dim: int
    scale: float


@compiled()
def _buffer(rows: int, columns: int) -> np.ndarray:
    """Returns zeros that start on a cache line, so that no vector lies across two."""
    rows += -rows % LANES
    columns += -columns % LANES
    room = np.zeros(rows * columns + LANES, np.float32)
    start = -(np.int64(room.ctypes.data) // room.itemsize) % LANES
    return room[start : start + rows * columns].reshape(rows, columns)


@step
def _gather(source: np.ndarray, rows: np.ndarray, start: int, width: int, out: np.ndarray) -> None:
    """Copies a head's columns of those rows. The processor cannot foresee that it will want the next window's too."""
    for n in range(len(rows)):
        for column in range(0, width, LANES):
            prefetch(source, rows[n] + len(rows), start + column)
            store(out, n, column, load_some(source, rows[n], start + column, width - column))


@step
def _scatter(source: np.ndarray, scale: float, rows: np.ndarray, start: int, width: int, out: np.ndarray) -> None:
    for n in range(len(rows)):
        for column in range(0, width, LANES):
            prefetch(out, rows[n] + len(rows), start + column)
            store_some(out, rows[n], start + column, width - column, load(source, n, column) * scale)


@step
def _transpose(source: np.ndarray, out: np.ndarray) -> None:
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            out[column, row] = source[row, column]


@step
def _multiply(left: np.ndarray, right: np.ndarray, rows: int, inner: int, out: np.ndarray) -> None:
    """Sets `out` to left @ right, leaving out the padding beyond that many rows and inner terms."""
    for row in range(0, rows, ROWS):
        for column in range(0, out.shape[1], LANES):
            first = second = third = fourth = full(0)
            for term in range(inner):
                values = load(right, term, column)
                first += values * left[row, term]
                second += values * left[row + 1, term]
                third += values * left[row + 2, term]
                fourth += values * left[row + 3, term]
            store(out, row, column, first)
            store(out, row + 1, column, second)
            store(out, row + 2, column, third)
            store(out, row + 3, column, fourth)


@step
def _softmax(scores: np.ndarray, scale: float, bias: np.ndarray, count: int) -> None:
    """Turns the scores of `count` tokens into probabilities, in place."""
    for query in range(0, count, LANES):
        largest = full(-np.inf)
        for key in range(count):
            logits = load(scores, key, query) * scale
            if len(bias):
                logits += load_some(bias, key, query, count - query)
            store(scores, key, query, logits)
            largest = at_least(logits, largest)
        total = full(0)
        for key in range(count):
            weights = exp(load(scores, key, query) - largest)
            store(scores, key, query, weights)
            total += weights
        share = 1 / total
        for key in range(count):
            store(scores, key, query, load(scores, key, query) * share)


@step
def _softmax_backward(probabilities: np.ndarray, gradients: np.ndarray, d_bias: np.ndarray, count: int) -> None:
    """Turns the probabilities' gradients into the logits', in place, and adds those to the bias's."""
    for query in range(0, count, LANES):
        mean = full(0)
        for key in range(count):
            mean += load(probabilities, key, query) * load(gradients, key, query)
        for key in range(count):
            d_logits = load(probabilities, key, query) * (load(gradients, key, query) - mean)
            store(gradients, key, query, d_logits)
            if len(d_bias):
                store_some(d_bias, key, query, count - query, load_some(d_bias, key, query, count - query) + d_logits)


class _Head(NamedTuple):
    """The buffers for one head of one window."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    transposed: np.ndarray
    probabilities: np.ndarray
    result: np.ndarray


@compiled()
def _new_head(count: int, dim: int) -> _Head:
    return _Head(
        q=_buffer(count, dim),
        k=_buffer(count, dim),
        v=_buffer(count, dim),
        transposed=_buffer(dim, count),
        probabilities=_buffer(count, count),
        result=_buffer(count, dim),
    )


@step
def _attend(problem: Problem, rows: np.ndarray, window: int, number: int, head: _Head) -> None:
    """Fills in the head's q, k, v and probabilities."""
    dim = problem.head_dim
    width = problem.qkv.shape[1] // 3
    _gather(problem.qkv, rows, Q * width + number * dim, dim, head.q)
    _gather(problem.qkv, rows, K * width + number * dim, dim, head.k)
    _gather(problem.qkv, rows, V * width + number * dim, dim, head.v)
    _transpose(head.q, head.transposed)
    _multiply(head.k, head.transposed, len(rows), dim, head.probabilities)
    _softmax(head.probabilities, problem.scale, problem.bias[window, number], len(rows))


@compiled(nogil=True)
def forward(problem: Problem, out: np.ndarray, first_image: int, stop_image: int) -> None:
    windows, count = problem.tokens.shape
    dim = problem.head_dim
    head = _new_head(count, dim)
    for image in range(first_image, stop_image):
        for window in range(windows):
            rows = problem.tokens[window] + image * windows * count
            for number in range(out.shape[1] // dim):
                _attend(problem, rows, window, number, head)
                _multiply(head.probabilities.T, head.v, count, count, head.result)
                _scatter(head.result, 1.0, rows, number * dim, dim, out)


@compiled(nogil=True)
def backward(
    problem: Problem, d_out: np.ndarray, d_qkv: np.ndarray, d_bias: np.ndarray, first_image: int, stop_image: int
) -> None:
    """Fills those images' rows of `d_qkv`, and adds to `d_bias`."""
    windows, count = problem.tokens.shape
    dim = problem.head_dim
    width = d_out.shape[1]
    head = _new_head(count, dim)
    d_head = _buffer(count, dim)
    d_scores = _buffer(count, count)
    for image in range(first_image, stop_image):
        for window in range(windows):
            rows = problem.tokens[window] + image * windows * count
            for number in range(width // dim):
                _attend(problem, rows, window, number, head)
                _gather(d_out, rows, number * dim, dim, d_head)
                _multiply(head.probabilities, d_head, count, count, head.result)
                _scatter(head.result, 1.0, rows, V * width + number * dim, dim, d_qkv)

                _transpose(d_head, head.transposed)
                _multiply(head.v, head.transposed, count, dim, d_scores)
                _softmax_backward(head.probabilities, d_scores, d_bias[window, number], count)
                _multiply(d_scores, head.q, count, count, head.result)
                _scatter(head.result, problem.scale, rows, K * width + number * dim, dim, d_qkv)
                _multiply(d_scores.T, head.k, count, count, head.result)
                _scatter(head.result, problem.scale, rows, Q * width + number * dim, dim, d_qkv)
