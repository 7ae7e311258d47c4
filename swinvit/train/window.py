"""The losses and gradient norms of all steps since the last logged line. They stay on the device until then."""

import math

import numpy as np
import torch
from torch import Tensor

from swinvit.optim.groups import MODEL
from swinvit.parallel.ranks import Ranks
from swinvit.train.engine import Engine, StepResult

Unlogged = list[tuple[float | None, float | None]]  # as a checkpoint keeps them, with None for what is not finite


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _squared_weight_norm(engine: Engine) -> Tensor:
    """This rank's part, of the weights that are trained."""
    ranks = engine.ranks
    pieces = [values.detach() for _, values in engine.trained_pieces(MODEL)]
    if not pieces or not (engine.backend.is_sharded or ranks.leads):
        return torch.zeros((), device=ranks.device)
    return torch.stack(torch._foreach_norm(pieces)).square().sum().to(ranks.device)


class Window:
    """Every rank has one, and all call it at the same steps."""

    def __init__(self, ranks: Ranks, unlogged: Unlogged) -> None:
        self.ranks = ranks
        self.on_host = np.array(unlogged, float).reshape(-1, 2)  # [steps, (loss, gradient norm)]
        self.on_device: list[Tensor] = []

    def add(self, result: StepResult) -> None:
        self.on_device.append(torch.stack([result.loss, result.gradient_norm]))

    def _fetch(self, other: Tensor | None = None) -> float:
        """One read-back, which also brings the sum of another number over the ranks."""
        last = torch.zeros(2, device=self.ranks.device) if other is None else other.expand(2)
        by_rank = np.array(self.ranks.gather(torch.stack([*self.on_device, last]).tolist()))
        steps = np.stack([by_rank[:, :-1, 0].sum(0), by_rank[0, :-1, 1]], axis=1)  # each rank has a part of the loss
        self.on_host, self.on_device = np.concatenate([self.on_host, steps]), []
        return float(by_rank[:, -1, 0].sum())

    def unlogged(self) -> Unlogged:
        self._fetch()
        return [(_if_finite(loss), _if_finite(norm)) for loss, norm in self.on_host.tolist()]

    def close(self, engine: Engine) -> dict[str, float]:
        """Returns its figures, and starts anew. Steps that were not finite are counted elsewhere, as skipped."""
        values = {"weight_norm": math.sqrt(self._fetch(_squared_weight_norm(engine)))}
        for name, of_steps in zip(("loss", "grad_norm"), self.on_host.T):
            finite = of_steps[np.isfinite(of_steps)] if np.isfinite(of_steps).any() else of_steps
            values |= {
                name: float(of_steps[-1]),
                f"{name}_mean": float(finite.mean()),
                f"{name}_max": float(finite.max()),
            }
        self.on_host = self.on_host[:0]
        return values
