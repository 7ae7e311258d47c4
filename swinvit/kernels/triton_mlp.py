"""The two matrix products of an MLP that border on GELU, with GELU done before the result leaves the registers.

Matrices come as tensor descriptors, which read zeros and write nothing beyond their edges.
"""

import triton
import triton.language as tl

from swinvit.kernels.triton_places import LOG2_E

# The normal distribution function is the logistic of x (A + B x^2 + C x^4), which costs half of what erf does.
# These were fitted so that GELU is within 4e-5 and its slope within 1e-4, far below half precision's rounding.
A = tl.constexpr(1.5948453419)
B = tl.constexpr(0.0740091923)
C = tl.constexpr(-0.0006959560)
LARGEST_SQUARE = tl.constexpr(49.0)  # beyond which the polynomial would turn back


@triton.jit
def _gelu(x):
    """Its value and its slope."""
    square = tl.minimum(x * x, LARGEST_SQUARE)
    root = tl.rsqrt(1.0 + tl.exp2(x * (-A * LOG2_E + square * (-B * LOG2_E + square * (-C * LOG2_E)))))
    share = root * root  # cheaper than a division
    value = x * share
    return value, share + (value - value * share) * (A + square * (3 * B + square * (5 * C)))


@triton.jit
def _corner(tile, HIDDEN: tl.constexpr, TILE: tl.constexpr):
    across = tl.cdiv(HIDDEN, TILE)
    return tile // across * TILE, tile % across * TILE


@triton.jit
def _halves(values, TILE: tl.constexpr):
    """The left and the right. Finished one at a time, they leave registers for a second program beside this one."""
    return tl.split(tl.permute(tl.reshape(values, (TILE, 2, TILE // 2)), (0, 2, 1)))


@triton.jit
def _activate(product, bias, hidden, slopes, top, left, HIDDEN: tl.constexpr):
    columns = left + tl.arange(0, product.shape[1])
    value, slope = _gelu(product + tl.load(bias + columns, mask=columns < HIDDEN, other=0.0)[None, :])
    hidden.store([top, left], value.to(hidden.dtype))
    slopes.store([top, left], slope.to(slopes.dtype))


@triton.jit(do_not_specialize=["tiles"])
def gelu_forward(
    x, weight, bias, hidden, slopes, tiles,
    DIM: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """hidden = gelu(x @ weight.T + bias), and GELU's slope there."""
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        top, left = _corner(tile, HIDDEN, TILE)
        product = tl.zeros((TILE, TILE), tl.float32)
        for at in range(0, DIM, STEP):
            product = tl.dot(x.load([top, at]), weight.load([left, at]).T, product)
        first, second = _halves(product, TILE)
        _activate(first, bias, hidden, slopes, top, left, HIDDEN)
        _activate(second, bias, hidden, slopes, top, left + TILE // 2, HIDDEN)


@triton.jit
def _deactivate(product, slopes, d_hidden, d_bias, top, left, HIDDEN: tl.constexpr):
    gradient = product * slopes.load([top, left])
    d_hidden.store([top, left], gradient.to(d_hidden.dtype))
    columns = left + tl.arange(0, product.shape[1])
    tl.store(d_bias + top // product.shape[0] * HIDDEN + columns, tl.sum(gradient, 0), mask=columns < HIDDEN)


@triton.jit(do_not_specialize=["tiles"])
def gelu_backward(
    d_out, weight, slopes, d_hidden, d_bias, tiles,
    DIM: tl.constexpr, HIDDEN: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """d_hidden = (d_out @ weight) * slopes, and each tile's column sums, which add up to the bias gradient."""
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        top, left = _corner(tile, HIDDEN, TILE)
        product = tl.zeros((TILE, TILE), tl.float32)
        for at in range(0, DIM, STEP):
            product = tl.dot(d_out.load([top, at]), weight.load([at, left]), product)
        first, second = _halves(product, TILE)
        _deactivate(first, slopes, d_hidden, d_bias, top, left, HIDDEN)
        _deactivate(second, slopes, d_hidden, d_bias, top, left + TILE // 2, HIDDEN)
