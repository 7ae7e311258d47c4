"""Running a model over rows of a data set, each exactly once, on any number of ranks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from swinvit.console import Progress
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.data.loading.cropping import BadSample
from swinvit.data.loading.loader import default_workers, load_rows
from swinvit.data.sampling.order import split_evenly
from swinvit.data.sampling.splits import Split
from swinvit.data.shards.reader import Reader
from swinvit.errors import Diverged, Outage
from swinvit.kernels.onednn import dense_layers_by_onednn
from swinvit.kernels.upload import send
from swinvit.models.encoder import Encoder
from swinvit.parallel.ranks import Ranks
from swinvit.parallel.tf32 import products_in

BATCH_PIXELS = {"cpu": 1 << 19, "cuda": 1 << 23}
MAX_BATCH = 1024
TOP = 5
Loss = Callable[[Tensor, Tensor], Tensor]  # from logits and padded labels to the loss of each image


@dataclass(frozen=True)
class Predictions:
    top: np.ndarray  # [rows, up to 5] classes, the likeliest first
    scores: np.ndarray | None = None  # [rows, classes], for images that may have several labels

    @classmethod
    def of(cls, scores: np.ndarray) -> "Predictions":
        return cls(np.argsort(-scores, kind="stable")[:, :TOP], scores)

    def take(self, which: np.ndarray) -> "Predictions":
        return Predictions(self.top[which], None if self.scores is None else self.scores[which])


class OutageOnAllRanks(Outage):
    """Every rank raises it at the same point, so they can still save together."""


def _best_of(scores: Tensor) -> Tensor:
    """The likeliest classes, or -1 where the scores are not finite."""
    return torch.where(scores.isfinite().all(1, keepdim=True), scores.topk(min(TOP, scores.shape[1])).indices, -1)


def _require(is_finite: bool) -> None:
    if not is_finite:
        raise Diverged("The model's output is not finite, so it has no accuracy. Use an earlier checkpoint.")


@dataclass(frozen=True)
class Runner:
    inputs: Preprocessing
    ranks: Ranks
    workers: int | None = None
    on_batch: Callable[[], None] = lambda: None
    precision: str = "fp32"  # or tf32
    in_step: bool = False  # whether the model's passes send messages, so that all ranks must run as many
    on_bad: Callable[[BadSample], None] | None = None  # if set, a bad image is left black, and not refused

    @property
    def batch_size(self) -> int:
        return min(MAX_BATCH, max(1, BATCH_PIXELS[self.ranks.device.type] // self.inputs.size**2))

    def batch_by_batch(
        self, function: Callable[[Tensor], Tensor], reader: Reader, rows: np.ndarray
    ) -> Iterator[np.ndarray]:
        """`function`'s results for all these rows, on this rank alone."""
        device = self.ranks.device
        workers = default_workers(device, self.ranks.sharing_cores) if self.workers is None else self.workers
        with Progress(f"Reading {reader.dataset.name}", len(rows)) as progress:
            for images in load_rows(reader, rows, self.inputs, self.batch_size, workers, device, self.on_bad):
                with torch.no_grad(), products_in(self.precision), dense_layers_by_onednn(device):
                    result = function(images)
                yield (result.float() if result.is_floating_point() else result).cpu().numpy()
                progress.advance(len(images))
                self.on_batch()

    @torch.no_grad()
    def _keep_in_step(self, function: Callable[[Tensor], Tensor], passes: int) -> None:
        for _ in range(passes):
            function(torch.zeros(1, 3, self.inputs.size, self.inputs.size, device=self.ranks.device))
            self.on_batch()

    def _apply_to_share(
        self, function: Callable[[Tensor], Tensor], reader: Reader, rows: np.ndarray
    ) -> np.ndarray | Outage:
        shares = split_evenly(range(len(rows)), self.ranks.world)
        share = shares[self.ranks.rank]
        # One array takes all results. Small ones kept between the passes' large tensors would fragment the heap.
        results, done, outage = np.empty(0), 0, None
        try:
            for result in self.batch_by_batch(function, reader, rows[share.start : share.stop]):
                if not done:
                    results = np.empty((len(share), *result.shape[1:]), result.dtype)
                results[done : done + len(result)] = result
                done += len(result)
        except Outage as error:
            outage = error
        if self.in_step:
            most = max(map(len, shares))
            self._keep_in_step(function, math.ceil(most / self.batch_size) - math.ceil(done / self.batch_size))
        return outage or results

    def apply(self, function: Callable[[Tensor], Tensor], reader: Reader, rows: np.ndarray) -> np.ndarray:
        """`function`'s result for each row, in order, on every rank."""
        own = self._apply_to_share(function, reader, rows)
        results = []
        for of_rank in self.ranks.gather(own):
            if isinstance(of_rank, Outage):
                raise OutageOnAllRanks(str(of_rank))
            if len(of_rank):
                results.append(of_rank)
        return np.concatenate(results)

    def validate(self, model: Encoder, split: Split, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `hits` and the loss of each row."""
        share = split_evenly(range(len(split)), self.ranks.world)[self.ranks.rank]
        own_labels = send(split.labels[share.start : share.stop], self.ranks.device)
        upcoming = iter(own_labels.split(self.batch_size) if len(share) else ())

        def judged(images: Tensor) -> Tensor:
            logits = model(images).float()
            labels = next(upcoming, None)
            if labels is None or len(labels) != len(images):  # a pass that only keeps this rank in step
                return logits
            return torch.cat([_best_of(logits).float(), loss(logits, labels)[:, None]], dim=1)

        results = self.apply(judged, split.reader, split.rows)
        _require(bool((results[:, :-1] >= 0).all()))
        return hits(results[:, :-1], split.labels), results[:, -1]

    def predict(
        self, model: Encoder, split: Split, among: np.ndarray | None = None, with_scores: bool = False
    ) -> Predictions:
        """`among` are the only classes that may be predicted."""
        allowed = None if among is None else torch.from_numpy(among).to(self.ranks.device)

        def scores_of(images: Tensor) -> Tensor:
            logits = model(images)
            return logits if allowed is None else logits[:, allowed]

        if with_scores and among is None:
            scores = self.apply(scores_of, split.reader, split.rows)
            predictions, is_finite = Predictions.of(scores), np.isfinite(scores).all()
        else:
            top = self.apply(lambda images: _best_of(scores_of(images)), split.reader, split.rows)
            predictions, is_finite = Predictions(top if among is None else among[top]), (top >= 0).all()
        _require(bool(is_finite))
        return predictions


def hits(top: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[rows, k]: whether each prediction is among the row's labels."""
    return (top[:, :, None] == labels[:, None]).any(2)


def accuracy_of(right: np.ndarray) -> dict[str, float]:
    """Given the `hits`."""
    return {"n": len(right), "top1": float(right[:, 0].mean()), "top5": float(right.any(1).mean())}


def accuracy(top: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    return accuracy_of(hits(top, labels))
