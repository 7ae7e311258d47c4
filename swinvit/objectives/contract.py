"""The contract of an objective. The training loop asks an objective nothing else."""

import inspect
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.data.corpus import Corpus
from swinvit.data.loading.batches import Batch
from swinvit.data.needs import Needs, Targets, View
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models.cost import Storage
from swinvit.models.encoder import Drops, Encoder
from swinvit.models.layers import autocast_off
from swinvit.objectives.neighbours import Neighbours
from swinvit.objectives.teacher import FORWARD_SHARE, Teacher
from swinvit.parallel.inference import Runner, accuracy_of
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.schema import Recipe
from swinvit.runs.log import Figures

OWN_PREFIX = "objective."  # of the names of the tensors that are not the image model's


class Objective(nn.Module):
    """Wraps the image model, and gives the loss of each sample. A subclass needs only `forward`.

    Its own weights are trained with the model's. They and its buffers go into every checkpoint.
    """

    targets = Targets.LABELS
    returns_terms = False  # whether `forward` gives [B, ...] to be summed. Otherwise that is taken for a slip
    delivered = "model"  # the attribute that holds the encoder which the run is for
    takes_teacher = False  # whether it follows distill.teacher
    frozen_teacher: Teacher | None = None

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe

    # What it needs

    @classmethod
    def views(cls, recipe: Recipe) -> list[View]:
        """The crops of each image that a batch is to have."""
        return [View()]

    @classmethod
    def needs(cls, recipe: Recipe) -> Needs:
        if not isinstance(cls.targets, Targets) or not inspect.ismethod(cls.views):
            raise UserError(f"{cls.__name__}.targets must be one of swinvit.Targets, and its `views` a @classmethod.")
        return Needs(cls.targets, tuple(cls.views(recipe)))

    @classmethod
    def files(cls, recipe: Recipe) -> dict[str, Path]:
        """Those that it reads, by what they are. A run does not continue after one of them has changed."""
        return {}

    # A step

    def begin(self, corpus: Corpus, runner: Runner) -> None:
        """Called on every rank at each start of a run, before anything is tried or restored."""
        if self.frozen_teacher:
            self.frozen_teacher.load(runner.ranks.device)

    def forward(self, batch: Batch) -> Tensor:
        """The loss of each sample, [B]. It must not depend on the batch's other samples."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, batch).")

    def drops(self, batch: Batch, view: int = 0) -> Drops:
        """The recipe's drop-path and patch dropping, for passing to the model with that view."""
        model, suffix = self.model, f" of view {view}" if view else ""
        paths = batch.random.on_host(f"drop path{suffix}", model.branches) if model.config.drop_path else None
        if not batch.patch_drop:
            return Drops(paths)
        size = batch.views[view].shape[-1]
        draws = batch.random.on_host(f"patches{suffix}", model.patches_to_keep(size) or 0)
        kept = np.argsort(draws)[:, : model.patches_to_keep(size, batch.patch_drop)]
        return Drops(paths, send(kept, batch.images.device))

    def after_step(self, step: int, ranks: Ranks) -> None:
        """Updates state of its own, the same way on every rank.

        Under ZeRO-3 a large weight is only this rank's part here, so weights may be combined only element by element.
        """

    # Watching it

    def figures(self) -> dict[str, Tensor | float]:
        """Numbers of its own for the log, by name. It is called on every rank, and rank 0's are kept."""
        return {}

    def can_assess(self, corpus: Corpus) -> bool:
        return bool(corpus.validation)

    def assess(self, corpus: Corpus, runner: Runner) -> Figures:
        """Figures that show how training is going. It is called on a copy, on every rank."""
        if not corpus.validation:
            return {}
        if not corpus.classes:
            return self._neighbour_accuracy(corpus, runner)
        by_split = [runner.validate(self.model, split, self.validation_losses) for split in corpus.validation]
        right, losses = zip(*by_split)
        return {**accuracy_of(np.concatenate(right)), "loss": float(np.concatenate(losses).mean(dtype=np.float64))}

    def validation_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy, without smoothing. `labels` are [B, most labels], padded with -1."""
        is_label = labels >= 0
        return -(logits.log_softmax(1).gather(1, labels.clamp(min=0)) * is_label).sum(1) / is_label.sum(1)

    def _neighbour_accuracy(self, corpus: Corpus, runner: Runner) -> Figures:
        """Each validation image is classified by the others, since those for training have no labels."""
        splits, device = corpus.validation, runner.ranks.device
        features = np.concatenate([runner.apply(self.result.features, split.reader, split.rows) for split in splits])
        most = max(split.labels.shape[1] for split in splits)
        padded = [F.pad(torch.from_numpy(each.labels), (0, most - each.labels.shape[1]), value=-1) for each in splits]
        labels = torch.cat(padded).to(device)
        with autocast_off(device):
            neighbours = Neighbours(torch.from_numpy(features).to(device), labels, int(labels.max()) + 1)
            is_right = (neighbours.each_by_the_others()[:, None] == labels).any(1)
        return {"n": len(labels), "knn_top1": is_right.float().mean().item()}

    # Its parts and its cost

    @property
    def result(self) -> Encoder:
        encoder: Encoder = getattr(self, self.delivered)
        return encoder

    def all_blocks(self) -> list[nn.Module]:
        """Those that are recomputed and given to Muon."""
        return self.model.all_blocks()

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        """The multiply-adds of one sample's forward pass."""
        return sum(self.model.macs(size, patch_drop) for size in self.needs(self.recipe).view_sizes(image_size))

    def macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        """With the teacher's, which count for a third since it has no backward pass."""
        teacher = None if self.recipe.distill.stored else self.frozen_teacher
        return self.model_macs(image_size, patch_drop) + (int(FORWARD_SHARE * teacher.macs()) if teacher else 0)

    def macs_before_training(self) -> int:
        """For each image of the corpus, counted in the same way."""
        teacher = self.frozen_teacher if self.recipe.distill.stored else None
        return int(FORWARD_SHARE * teacher.macs()) if teacher else 0

    def activation_bytes(self, image_size: int, storage: Storage) -> int:
        """For one sample."""
        sizes = self.needs(self.recipe).view_sizes(image_size)
        return sum(self.model.activation_bytes(size, storage) for size in sizes)

    def _tensors(self, with_timms_names: str) -> dict[str, Tensor]:
        prefix, tensors = f"{with_timms_names}.", {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            tensors[name.removeprefix(prefix) if name.startswith(prefix) else OWN_PREFIX + name] = tensor
        return tensors

    def stored_tensors(self) -> dict[str, Tensor]:
        """By the names that checkpoints use: timm's for the delivered encoder, and `objective.*` for the rest."""
        return self._tensors(self.delivered)

    def stored_weights(self) -> dict[str, nn.Parameter]:
        return _weights_among(self.stored_tensors())

    def weights_to_freeze(self) -> dict[str, nn.Parameter]:
        """By the names that `model.freeze` uses."""
        return _weights_among(self._tensors("model"))


def _weights_among(tensors: dict[str, Tensor]) -> dict[str, nn.Parameter]:
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
