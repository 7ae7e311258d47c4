"""Muon's orthogonalisation (Jordan et al., 2024), on whole matrices even where ranks hold only fragments of them."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.train.fragments import Fragment, Piece
from swinvit.train.ranks import Ranks

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def newton_schulz(matrices: Tensor) -> Tensor:
    """[n, rows, columns] with singular values near 1, scaled to the size of an AdamW update (Liu et al., 2025)."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else x
    a, b, c = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).float() * (0.2 * max(x.shape[1:]) ** 0.5)


class Orthogonalizer:
    """Each matrix has one rank that collects it, does the work, and hands the pieces back."""

    def __init__(self, fragments: list[Fragment], shapes: dict[str, torch.Size], ranks: Ranks, sharded: bool) -> None:
        self.shapes, self.ranks, self.sharded = shapes, ranks, sharded and ranks.world > 1
        load, owner = [0] * ranks.world, {}
        for name, shape in sorted(shapes.items(), key=lambda item: -item[1].numel() * min(item[1])):
            owner[name] = load.index(min(load))
            load[owner[name]] += shape.numel() * min(shape)
        held = [fragment for fragment in fragments if fragment.piece.name in shapes]
        self.by_owner = [[f for f in held if owner[f.piece.name] == rank] for rank in range(ranks.world)]
        self.owned_by_holder: list[list[Piece]] = [
            [piece for piece in pieces if owner[piece.name] == ranks.rank]
            for pieces in ranks.gather([fragment.piece for fragment in held])
        ]
        self.owned: dict[torch.Size, list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            if owner[name] == ranks.rank:
                self.owned[shape].append(name)

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Sends `outgoing[r]` to rank r, and fills `incoming[r]` from it."""
        device, targets = self.ranks.device, [tensor for tensors in incoming for tensor in tensors]
        sent = torch.cat([torch.empty(0, device=device)] + [t.to(device) for tensors in outgoing for t in tensors])
        received = sent.new_empty(sum(map(len, targets)))
        received_sizes, sent_sizes = ([sum(map(len, tensors)) for tensors in side] for side in (incoming, outgoing))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
        for target, values in zip(targets, received.split([len(target) for target in targets])):
            target.copy_(values)

    def __call__(self, updates: dict[Tensor, Tensor]) -> None:
        """In place, on a tensor like each holder."""
        rank = self.ranks.rank
        stacks = {
            shape: torch.empty(len(names), *shape, device=self.ranks.device) for shape, names in self.owned.items()
        }
        flat = {
            name: matrix.view(-1) for shape, names in self.owned.items() for name, matrix in zip(names, stacks[shape])
        }
        here = [[fragment.within(updates[fragment.holder]) for fragment in held] for held in self.by_owner]
        whole = [[flat[p.name][p.start : p.start + p.length] for p in pieces] for pieces in self.owned_by_holder]
        if self.sharded:
            self._exchange(here, whole)
        elif here[rank]:
            torch._foreach_copy_(whole[rank], here[rank])
        for stack in stacks.values():
            stack.copy_(newton_schulz(stack))
        if self.ranks.world > 1:
            self._exchange(whole, here)
        else:
            torch._foreach_copy_(here[0], whole[0])
