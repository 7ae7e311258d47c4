"""Adding up the slots in which a kernel's programs left their shares of a gradient."""

from math import ceil

import triton
import triton.language as tl
from torch import Tensor

# Narrow tiles make many programs out of a small tensor, for which torch.sum starts too few.
ROWS = 512
COLUMNS = 8


@triton.jit(do_not_specialize=["slots"])
def column_sums(shares, sums, slots, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, slots, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        within = (rows < slots) & (columns[None, :] < width)
        total += tl.load(shares + rows.to(tl.int64) * width + columns[None, :], mask=within, other=0.0)
    tl.store(sums + columns, tl.sum(total, 0), mask=columns < width)


def sum_slots(shares: Tensor) -> Tensor:
    """shares.sum(0), in a fixed order."""
    sums = shares.new_empty(shares.shape[1:])
    if width := sums.numel():
        column_sums[(ceil(width / COLUMNS),)](shares, sums, len(shares), width, ROWS, COLUMNS, num_warps=8)
    return sums
