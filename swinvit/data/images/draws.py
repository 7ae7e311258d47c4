"""Random numbers for the samples of a micro-batch, which are the same on any layout and after any resume."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swinvit.data.randomness import key, uniform
from swinvit.kernels.upload import send

LARGEST_BELOW_ONE = 1 - 2.0**-24  # in fp32, to which a larger draw would round up


@dataclass(frozen=True)
class Draws:
    seed: int | None  # None for a trial, whose draws are all nearly 1, so that it drops nothing
    step: int
    positions: range  # in the global batch
    device: torch.device

    def on_host(self, purpose: str, count: int = 1) -> np.ndarray:
        """Returns [B, count], uniform in [0, 1). Each purpose has numbers of its own."""
        if self.seed is None:
            return np.full((len(self.positions), count), LARGEST_BELOW_ONE)
        return uniform(key(self.seed, purpose, self.step), self.positions, count)

    def uniform(self, purpose: str, count: int = 1) -> Tensor:
        """Returns the numbers of `on_host`, in fp32 on the batch's device."""
        return send(self.on_host(purpose, count).clip(max=LARGEST_BELOW_ONE), self.device)
