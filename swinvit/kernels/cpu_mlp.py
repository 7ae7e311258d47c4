"""The MLP on a CPU in fp32, with a GELU that takes a single exponential in each pass."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swinvit.kernels.compiling import compiled
from swinvit.kernels.cpu_threads import as_rows, in_threads
from swinvit.kernels.simd import LANES, Vector, exp, load_some, prefetch, store_some, with_sign_of

AHEAD = 1024  # values that are fetched before they are needed
# The normal distribution's tail, to within 8e-8 (Abramowitz and Stegun, 26.2.17).
P = 0.2316419
B1, B2, B3, B4, B5 = 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429


@compiled(forceinline=True)
def _normal(x: Vector) -> tuple[Vector, Vector]:
    """Returns the standard normal density at x, and the probability below it."""
    density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    t = 1 / (1 + P * with_sign_of(x, 1))
    tail = density * t * (B1 + t * (B2 + t * (B3 + t * (B4 + t * B5))))
    return density, 0.5 + with_sign_of(0.5 - tail, x)


@compiled(nogil=True)
def _forward(inputs: np.ndarray, out: np.ndarray, first: int, stop: int) -> None:
    width = inputs.shape[1]
    for row in range(first, stop):
        for column in range(0, width, LANES):
            x = load_some(inputs, row, column, width - column)
            prefetch(inputs, row, column + AHEAD)
            prefetch(out, row, column + AHEAD)
            _, below = _normal(x)
            store_some(out, row, column, width - column, x * below)


@compiled(nogil=True)
def _backward(inputs: np.ndarray, d_out: np.ndarray, d_inputs: np.ndarray, first: int, stop: int) -> None:
    width = inputs.shape[1]
    for row in range(first, stop):
        for column in range(0, width, LANES):
            x = load_some(inputs, row, column, width - column)
            prefetch(inputs, row, column + AHEAD)
            prefetch(d_out, row, column + AHEAD)
            prefetch(d_inputs, row, column + AHEAD)
            density, below = _normal(x)
            gradient = load_some(d_out, row, column, width - column) * (below + x * density)
            store_some(d_inputs, row, column, width - column, gradient)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        out = x.new_empty(x.shape)
        arrays = as_rows(x), as_rows(out)
        in_threads(lambda _, first, stop: _forward(*arrays, first, stop), len(arrays[0]))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        d_x = x.new_empty(x.shape)
        arrays = as_rows(x), as_rows(d_out), as_rows(d_x)
        in_threads(lambda _, first, stop: _backward(*arrays, first, stop), len(arrays[0]))
        return d_x


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor | None) -> Tensor:
    return F.linear(_Gelu.apply(F.linear(x, weight1, bias1)), weight2, bias2)
