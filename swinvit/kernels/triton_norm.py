"""Adding a branch to the residual stream and normalising the sum, in one pass over rows of DIM values.

    total = x + factor * (change + change_bias)        normed = layer_norm(total)

Either half may be left out, by passing None for its tensors. One factor serves TOKENS rows, which make an image.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(number, rows, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The tile's rows, its offsets into a matrix, and which of those exist."""
    own = tl.cast(number, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return own, own * DIM + columns, (own < rows) & (columns < DIM)


@triton.jit
def _load(pointers, within):
    return tl.load(pointers, mask=within, other=0.0).to(tl.float32)


@triton.jit
def _vector(start, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Loaded into every row of a tile. Given one row, Triton would lay all tiles out as suits that row."""
    columns = tl.broadcast_to(tl.arange(0, COLUMNS)[None, :], (ROWS, COLUMNS))
    return _load(start + columns, columns < DIM)


@triton.jit
def _standardised(values, within, eps, DIM: tl.constexpr):
    """Each row at zero mean and unit variance, and one over its deviation."""
    centred = tl.where(within, values - tl.sum(values, 1, keep_dims=True) / DIM, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / DIM + eps)
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["rows"])
def norm_forward(
    x, change, change_bias, factors, weight, bias, total, normed, eps, rows,
    TOKENS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    own, at, within = _tile(tl.program_id(0), rows, DIM, ROWS, COLUMNS)
    values = _load(x + at, within)
    if change is not None:
        added = _load(change + at, within) + _vector(change_bias, DIM, ROWS, COLUMNS)
        if factors is not None:
            added *= _load(factors + own.to(tl.int32) // TOKENS, own < rows)
        rounded = (values + added).to(total.dtype.element_ty)
        tl.store(total + at, rounded, mask=within)
        values = rounded.to(tl.float32)  # as the backward pass will see them
    if weight is not None:
        standard, _ = _standardised(values, within, eps, DIM)
        result = standard * _vector(weight, DIM, ROWS, COLUMNS) + _vector(bias, DIM, ROWS, COLUMNS)
        tl.store(normed + at, result.to(normed.dtype.element_ty), mask=within)


@triton.jit(do_not_specialize=["rows"])
def norm_backward(
    d_total, d_normed, total, weight, factors, d_x, d_change, sums, eps, rows,
    TOKENS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`sums` [programs, 3, DIM] gets each program's share of the gradients of weight, bias and change_bias."""
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_change_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    if weight is not None:
        scale = _vector(weight, DIM, ROWS, COLUMNS)
    for number in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        own, at, within = _tile(number, rows, DIM, ROWS, COLUMNS)
        gradient = _load(d_total + at, within)
        if weight is not None:
            standard, inverse = _standardised(_load(total + at, within), within, eps, DIM)
            incoming = _load(d_normed + at, within)
            d_weight += incoming * standard
            d_bias += incoming
            d_standard = incoming * scale
            along = tl.sum(d_standard * standard, 1, keep_dims=True) / DIM
            mean = tl.sum(d_standard, 1, keep_dims=True) / DIM
            gradient += (d_standard - standard * along - mean) * inverse
            tl.store(d_x + at, gradient.to(d_x.dtype.element_ty), mask=within)
        if factors is not None:
            gradient *= _load(factors + own.to(tl.int32) // TOKENS, own < rows)
        if d_change is not None:
            tl.store(d_change + at, gradient.to(d_change.dtype.element_ty), mask=within)
        d_change_bias += gradient

    columns = tl.arange(0, COLUMNS)
    slot = sums + tl.program_id(0) * 3 * DIM + columns
    tl.store(slot, tl.sum(d_weight, 0), mask=columns < DIM)
    tl.store(slot + DIM, tl.sum(d_bias, 0), mask=columns < DIM)
    tl.store(slot + 2 * DIM, tl.sum(d_change_bias, 0), mask=columns < DIM)
