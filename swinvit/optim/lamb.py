"""LAMB's trust ratios, from the norms of whole weights even where ranks hold only fragments of them."""

import numpy as np
import torch
from torch import Tensor

from swinvit.kernels.upload import send
from swinvit.parallel.backend import Backend


class TrustRatios:
    def __init__(self, names: list[str], backend: Backend) -> None:
        places = {name: place for place, name in enumerate(names)}
        self.count = len(names)
        self.ranks = backend.ranks
        self.is_sharded = backend.is_sharded
        self.fragments = [fragment for fragment in backend.fragments if fragment.piece.name in places]
        own_places = np.array([places[fragment.piece.name] for fragment in self.fragments], np.int64)
        self.places = send(own_places, self.ranks.device)

    def _whole_norms(self, parts: list[Tensor]) -> Tensor:
        """Of the weights that this rank has a part of. All ranks must call it together."""
        squares = torch.zeros(2, self.count, device=self.ranks.device)
        if parts:
            own = torch.stack(torch._foreach_norm(parts)).view(2, -1).to(squares.device)
            squares.index_copy_(1, self.places, own.square())
        if self.is_sharded:
            self.ranks.sum(squares)
        return squares.index_select(1, self.places).sqrt()

    def scale(self, updates: dict[Tensor, Tensor], lr: Tensor) -> None:
        """Makes each weight's update `lr` times as long as the weight. `updates` are by their holders."""
        weights = [fragment.within(fragment.holder.detach()) for fragment in self.fragments]
        parts = [fragment.within(updates[fragment.holder]) for fragment in self.fragments]
        weight_norms, update_norms = self._whole_norms(weights + parts).to(lr.device)
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        if parts:
            torch._foreach_mul_(parts, (lr * ratios).unbind())
