"""Running a model over rows of a data set, each exactly once, on any number of ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swinvit.console import Progress
from swinvit.data.corpus import Split
from swinvit.data.loader import default_workers, load_rows
from swinvit.data.order import split_evenly
from swinvit.data.reader import Reader
from swinvit.errors import Diverged, Outage
from swinvit.models.encoder import Encoder
from swinvit.recipe.preprocessing import Preprocessing
from swinvit.train.ranks import Ranks
from swinvit.train.tf32 import products_in

BATCH_PIXELS = {"cpu": 1 << 19, "cuda": 1 << 23}


class OutageOnAllRanks(Outage):
    """Every rank raises it at the same point, so they can still save together."""


@dataclass(frozen=True)
class Runner:
    inputs: Preprocessing
    ranks: Ranks
    workers: int | None = None
    on_batch: Callable[[], None] = lambda: None
    precision: str = "fp32"  # or tf32

    def _apply_to_share(
        self, function: Callable[[Tensor], Tensor], reader: Reader, rows: np.ndarray
    ) -> list[np.ndarray]:
        device = self.ranks.device
        workers = default_workers(device, self.ranks.sharing_cores) if self.workers is None else self.workers
        batch_size = min(1024, max(1, BATCH_PIXELS[device.type] // self.inputs.size**2))
        results = []
        progress = Progress(f"Reading {reader.dataset.name}", len(rows))
        with progress, torch.no_grad(), products_in(self.precision):
            for images in load_rows(reader, rows, self.inputs, batch_size, workers, device):
                result = function(images)
                results.append((result.float() if result.is_floating_point() else result).cpu().numpy())
                progress.advance(len(images))
                self.on_batch()
        return results

    def apply(self, function: Callable[[Tensor], Tensor], reader: Reader, rows: np.ndarray) -> np.ndarray:
        """`function`'s result for each row, in order, on every rank."""
        share = split_evenly(range(len(rows)), self.ranks.world)[self.ranks.rank]
        own: list[np.ndarray] | Outage
        try:
            own = self._apply_to_share(function, reader, rows[share.start : share.stop])
        except Outage as outage:
            own = outage
        results = []
        for of_rank in self.ranks.gather(own):
            if isinstance(of_rank, Outage):
                raise OutageOnAllRanks(str(of_rank))
            results += of_rank
        return np.concatenate(results)

    def top_classes(self, model: Encoder, split: Split) -> np.ndarray:
        """[rows, up to 5], the likeliest first."""

        def best(images: Tensor) -> Tensor:
            logits = model(images)
            return torch.where(logits.isfinite().all(1, keepdim=True), logits.topk(min(5, logits.shape[1])).indices, -1)

        top = self.apply(best, split.reader, split.rows)
        if (top < 0).any():
            raise Diverged("The model's output is not finite, so it has no accuracy. Use an earlier checkpoint.")
        return top


def hits(top: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[rows, k]: whether each prediction is among the row's labels."""
    return (top[:, :, None] == labels[:, None]).any(2)


def accuracy(top: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    right = hits(top, labels)
    return {"n": len(right), "top1": float(right[:, 0].mean()), "top5": float(right.any(1).mean())}
