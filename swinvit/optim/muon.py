"""Muon's orthogonalisation (Jordan et al., 2024), on whole matrices even where ranks hold only fragments of them.

Each matrix has one owner, the rank that orthogonalises it. Under DDP the owner has the whole matrix already, and every
rank needs the result. Under ZeRO the owner collects the pieces, and hands each back to the rank that holds it.
"""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.ranks import Ranks
from swinvit.parallel.summing import all_gather

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MIN_WIDTH_FOR_GRAM = 2  # times the height; a squarer matrix would save nothing
ITERATIONS_BEFORE_RESTART = 2  # rounding errors grow in the Gram matrix, so it is computed anew once
ADAMW_RMS = 0.2  # the usual size of AdamW's update (Liu et al., 2025)
# Results travel in bf16. They are rounded to it on one rank too, so that the layout does not change them.
RESULT_DTYPE = torch.bfloat16


def _iterate(x: Tensor, iterations: int) -> Tensor:
    a, b, c = COEFFICIENTS
    for _ in range(iterations):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram(x: Tensor, iterations: int) -> Tensor:
    """Does the same with only two wide products, since each iteration multiplies x by a polynomial of x @ x.T."""
    a, b, c = COEFFICIENTS

    def polynomial(gram: Tensor) -> Tensor:
        result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        result.diagonal(dim1=1, dim2=2).add_(a)
        return result

    gram = x @ x.mT
    factor = product = polynomial(gram)
    for _ in range(iterations - 1):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ x


def newton_schulz(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with singular values near 1, scaled to the size of an AdamW update."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = _iterate(x.bfloat16(), ITERATIONS)
    elif x.shape[2] < MIN_WIDTH_FOR_GRAM * x.shape[1]:
        x = _iterate(x, ITERATIONS)
    else:
        x = _iterate_on_gram(x, ITERATIONS_BEFORE_RESTART)
        x = _iterate_on_gram(x, ITERATIONS - ITERATIONS_BEFORE_RESTART)
    scaled = x * (ADAMW_RMS * max(x.shape[1:]) ** 0.5)
    return (scaled.mT if tall else scaled).to(RESULT_DTYPE)


def orthogonalizing_flop(shape: torch.Size) -> int:
    short, long = sorted([shape[0], shape[1:].numel()])
    return ITERATIONS * 2 * short**2 * (2 * long + short)


def assign_owners(shapes: dict[str, torch.Size], world: int) -> dict[str, int]:
    """Gives each matrix, the costliest first, to the rank that has the least work so far."""
    costs = {name: shape.numel() * min(shape) for name, shape in shapes.items()}
    loads, owners = [0] * min(world, len(shapes)), {}
    spacing = world // len(loads)  # where ranks outnumber matrices, the owners are spread over the nodes
    for name in sorted(costs, key=costs.__getitem__, reverse=True):
        idlest = loads.index(min(loads))
        owners[name] = idlest * spacing
        loads[idlest] += costs[name]
    return owners


def _overlap(first: range, second: range) -> int:
    return max(0, min(first.stop, second.stop) - max(first.start, second.start))


def _length(tensors: list[Tensor]) -> int:
    return sum(map(len, tensors))


class Orthogonalizer:
    def __init__(self, fragments: list[Fragment], shapes: dict[str, torch.Size], ranks: Ranks, sharded: bool) -> None:
        self.ranks, self.sharded = ranks, sharded and ranks.world > 1
        owners = assign_owners(shapes, ranks.world)
        held = [fragment for fragment in fragments if fragment.piece.name in shapes]
        self.held_by_owner = [[f for f in held if owners[f.piece.name] == rank] for rank in range(ranks.world)]
        self.owned_by_holder: list[list[Piece]] = [
            [piece for piece in pieces if owners[piece.name] == ranks.rank]
            for pieces in ranks.gather([fragment.piece for fragment in held])
        ]
        self.owned_by_shape: dict[torch.Size, list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            if owners[name] == ranks.rank:
                self.owned_by_shape[shape].append(name)

    def __call__(self, updates: dict[Tensor, Tensor]) -> None:
        """Replaces the updates in place. Each lies in a tensor like its holder."""
        rank, device = self.ranks.rank, self.ranks.device
        stacks = [torch.empty(len(names), *shape, device=device) for shape, names in self.owned_by_shape.items()]
        held = [[fragment.within(updates[fragment.holder]) for fragment in each] for each in self.held_by_owner]
        if self.sharded:
            self._exchange(held, self._pieces_by_holder(stacks), torch.float32)
        elif held[rank]:
            torch._foreach_copy_(self._pieces_by_holder(stacks)[rank], held[rank])

        results = self._pieces_by_holder([newton_schulz(stack).contiguous() for stack in stacks])
        if self.sharded:
            self._exchange(results, held, RESULT_DTYPE)
        elif self.ranks.world > 1:
            self._all_gather(results[rank], held)
        else:
            torch._foreach_copy_(held[rank], results[rank])

    def _pieces_by_holder(self, stacks: list[Tensor]) -> list[list[Tensor]]:
        """For each rank, views of what it holds of this rank's matrices. Under DDP only this rank's are listed."""
        matrices: dict[str, Tensor] = {}
        for names, stack in zip(self.owned_by_shape.values(), stacks):
            matrices.update(zip(names, stack.flatten(1)))
        return [
            [matrices[name][start : start + length] for name, start, length in pieces]
            if self.sharded or holder == self.ranks.rank
            else []
            for holder, pieces in enumerate(self.owned_by_holder)
        ]

    def _joined(self, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        nothing = torch.empty(0, dtype=dtype, device=self.ranks.device)  # a rank may own or hold no matrix
        return torch.cat([nothing, *(tensor.to(nothing) for tensor in tensors)])

    @staticmethod
    def _fill(targets_by_rank: list[list[Tensor]], values: Tensor) -> None:
        if targets := [target for targets in targets_by_rank for target in targets]:
            torch._foreach_copy_(targets, values[: _length(targets)].split(list(map(len, targets))))

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]], dtype: torch.dtype) -> None:
        """Sends `outgoing[r]` to rank r, and fills `incoming[r]` from it."""
        sent = self._joined([tensor for tensors in outgoing for tensor in tensors], dtype)
        received_sizes = list(map(_length, incoming))
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, list(map(_length, outgoing)))
        self._fill(incoming, received)

    def _all_gather(self, own: list[Tensor], incoming: list[list[Tensor]]) -> None:
        """Fills `incoming[r]`, on every rank, with what rank r gave as its `own`.

        An all-gather takes equal parts, and padding each to the largest would send several times as much where ranks
        outnumber matrices. So the results are first cut into equal parts, which moves each value once at most.
        """
        rank, world = self.ranks.rank, self.ranks.world
        starts = [0, *accumulate(map(_length, incoming))]
        owned = [range(start, stop) for start, stop in pairwise(starts)]
        size = math.ceil(starts[-1] / world)
        parts = [range(number * size, (number + 1) * size) for number in range(world)]

        sent = self._joined(own, RESULT_DTYPE)
        part, whole = sent.new_zeros(size), sent.new_empty(size * world)
        received_sizes = [_overlap(each, parts[rank]) for each in owned]
        sent_sizes = [_overlap(owned[rank], each) for each in parts]
        dist.all_to_all_single(part[: sum(received_sizes)], sent, received_sizes, sent_sizes)
        all_gather(whole, part)
        self._fill(incoming, whole)
