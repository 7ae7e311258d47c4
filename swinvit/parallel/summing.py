"""Summing gradients over the ranks in fp32, while they travel in half precision.

A ring would round the running sum at every hop. Here each rank sends its values straight to the rank that sums them,
first within its node and then across nodes. So a value is rounded at most twice, and a node's link carries no more
than a ring's would.
"""

import math
from collections.abc import Generator

import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.parallel.ranks import Ranks

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch has renamed it
# It yields while a message is under way. All ranks must advance their exchanges in the same order.
Exchange = Generator[None, None, Tensor]


def _while_under_way(work: dist.Work | None) -> Generator[None, None, None]:
    assert work
    yield
    work.wait()  # on a GPU only the stream waits


def _by_member(values: Tensor, lengths: list[int], members: int) -> Tensor:
    """Each member of a circle is sent the stretches of the ranks at its place in every node."""
    if len(lengths) == members:
        return values
    stretches = values.split(lengths)
    return torch.cat([stretch for member in range(members) for stretch in stretches[member::members]])


def _sum_of_rows(rows: Tensor) -> Tensor:
    """In fp32. A CPU's `sum` would first convert them all."""
    if not rows.is_cpu:
        return rows.sum(0, dtype=torch.float32)
    total = rows[0].float()
    for row in rows[1:]:
        total += row
    return total


def padded_to(values: Tensor, length: int) -> Tensor:
    return values if len(values) == length else torch.nn.functional.pad(values, (0, length - len(values)))


def summing_to_owners(values: Tensor, lengths: list[int], dtype: torch.dtype, ranks: Ranks) -> Exchange:
    """`values` has one stretch for each rank, of those lengths. The result is the sum of this rank's stretch."""
    for circle in ranks.circles:
        sent = _by_member(values.to(dtype), lengths, circle.size)
        sent_lengths = [sum(lengths[member :: circle.size]) for member in range(circle.size)]
        lengths = lengths[circle.place :: circle.size]
        received = sent.new_empty(circle.size, sum(lengths))
        yield from _while_under_way(
            dist.all_to_all_single(
                received.view(-1), sent, [sum(lengths)] * circle.size, sent_lengths, circle.group, async_op=True
            )
        )
        values = _sum_of_rows(received)
    return values


def averaging(values: Tensor, dtype: torch.dtype, ranks: Ranks) -> Exchange:
    """Replaces `values` on every rank with their mean over the ranks."""
    length = math.ceil(len(values) / ranks.world)
    padded = padded_to(values.to(dtype), length * ranks.world)
    own_sum = yield from summing_to_owners(padded, [length] * ranks.world, dtype, ranks)
    own_mean = own_sum.div_(ranks.world).to(dtype)
    yield from _while_under_way(all_gather(padded, own_mean, async_op=True))
    return values.copy_(padded[: len(values)])


def completed(exchange: Exchange) -> Tensor:
    while True:
        try:
            next(exchange)
        except StopIteration as end:
            return end.value
