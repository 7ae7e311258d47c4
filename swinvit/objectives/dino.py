"""DINOv2's self-distillation (Oquab et al., 2024): DINO's loss on whole views, iBOT's on hidden patches, and KoLeo."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.data.corpus import Corpus
from swinvit.data.loading.batches import Batch
from swinvit.data.needs import Targets, View
from swinvit.errors import Diverged, UserError
from swinvit.kernels.upload import send
from swinvit.models.cost import LOGIT_BYTES, Storage
from swinvit.models.encoder import Drops, Encoder, Hidden
from swinvit.models.layers import autocast_off, init_dense_layers
from swinvit.objectives.contract import Objective
from swinvit.objectives.masking import lowest, patching_of
from swinvit.objectives.teacher import FORWARD_SHARE
from swinvit.parallel.inference import Runner
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.schema import Dino, Recipe

GLOBAL_VIEWS = 2
STUDENT_TEMPERATURE = 0.1
CENTRE_MOMENTUM = 0.9
LEAST_PROBABILITY = 1e-12
MASKED_VIEWS = 0.5  # the share of the global views that have hidden patches
HIDDEN_SHARES = 0.1, 0.5  # of such a view's patches
BLOBS = 3  # in which they lie
KOLEO_EPS = 1e-8
MIN_INFORMATION = 0.01  # nats that the teacher's output tells of the image. Below this it has collapsed
GRACE = 0.2  # of a run, during which that may be low
PATIENCE = 1000  # steps, after which it must have risen


def _without_gradient(x: Tensor) -> Tensor:
    """It stays in the graph, since every rank must have a gradient for every weight."""
    return x.detach() + 0 * x


class Prototypes(nn.Linear):
    def forward(self, x: Tensor, is_frozen: bool = False) -> Tensor:
        """Cosines."""
        weight = _without_gradient(self.weight) if is_frozen else self.weight
        return F.linear(F.normalize(x.float(), dim=-1), F.normalize(weight, dim=-1))


class ProjectionHead(nn.Module):
    def __init__(self, dim: int, settings: Dino) -> None:
        super().__init__()
        hidden, bottleneck = settings.hidden_dim, settings.bottleneck_dim
        layers = nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        self.mlp = nn.Sequential(*layers)
        self.prototypes = Prototypes(bottleneck, settings.prototypes, bias=False)
        init_dense_layers(self, "normal")

    def forward(self, x: Tensor, is_frozen: bool = False) -> Tensor:
        return self.prototypes(self.mlp(x), is_frozen).float()


def view_losses(student_logits: Tensor, targets: Tensor) -> Tensor:
    """[views, B, K] and [global views, B, K] -> [B]: the mean cross-entropy over all pairs of different views."""
    log_p = (student_logits / STUDENT_TEMPERATURE).log_softmax(-1)
    all_pairs = (targets.sum(0) * log_p.sum(0)).sum(-1)
    same_view = (targets * log_p[: len(targets)]).sum((0, 2))
    return (same_view - all_pairs) / (len(targets) * (len(log_p) - 1))


def patch_losses(student_logits: Tensor, targets: Tensor) -> Tensor:
    """[patches, K] twice -> [patches]."""
    return -(targets * (student_logits / STUDENT_TEMPERATURE).log_softmax(-1)).sum(-1)


def koleo_losses(features: Tensor, group_size: int) -> Tensor:
    """[B, dim] -> [B]: minus the logarithm of the distance to the nearest other sample of the same group."""
    with autocast_off(features.device):
        x = F.normalize(features.float(), dim=-1, eps=KOLEO_EPS).unflatten(0, (-1, group_size))  # [groups, size, dim]
        cosines = x.detach() @ x.detach().mT - 3 * torch.eye(group_size, device=x.device)
        nearest = x.gather(1, cosines.argmax(-1, keepdim=True).expand_as(x))
        return -(F.pairwise_distance(x, nearest, eps=KOLEO_EPS) + KOLEO_EPS).log().flatten()


def _entropy(p: Tensor) -> Tensor:
    return torch.special.entr(p).sum(-1)


class Average(nn.Module):
    """A moving average of each step's mean of some rows, whatever the step's micro-batches and ranks."""

    value: Tensor
    total: Tensor
    count: Tensor

    def __init__(self, *shape: int, momentum: float = 0.0) -> None:
        super().__init__()
        self.momentum = momentum
        self.register_buffer("value", torch.zeros(shape), persistent=momentum > 0)
        self.register_buffer("total", torch.zeros(shape), persistent=False)
        self.register_buffer("count", torch.zeros(()), persistent=False)

    def add(self, total: Tensor, count: int) -> None:
        self.total += total
        self.count += count

    def finish_step(self, ranks: Ranks) -> None:
        """A step that had no rows, or some that were not finite, changes nothing."""
        mean = ranks.sum(self.total) / ranks.sum(self.count)
        self.value.lerp_(torch.where(mean.isfinite().all(), mean, self.value), 1 - self.momentum)
        self.total.zero_()
        self.count.zero_()


class SelfDistillation(Objective):
    """The run delivers the teacher, which is a moving average of the student `model`."""

    targets = Targets.NOTHING
    delivered = "average"
    most_information: Tensor

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.settings = settings = recipe.dino
        if settings.koleo_weight and recipe.train.group_size < 2:
            raise UserError(
                "KoLeo compares the samples of a group. Raise train.group_size, or set dino.koleo_weight=0."
            )
        if settings.ibot_weight:
            self.patching = patching_of(model, recipe)
            if model.feature_dim != model.token_dim:
                raise UserError("iBOT puts patches through the head of the features. Change model.pool.")
            self.mask_token = nn.Parameter(torch.zeros(self.patching.dim))
        self.head = ProjectionHead(model.feature_dim, settings)
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.average_head = copy.deepcopy(self.head).requires_grad_(False)

        prototypes, dim = settings.prototypes, model.feature_dim
        self.view_centre = Average(prototypes, momentum=CENTRE_MOMENTUM)
        self.patch_centre = Average(prototypes, momentum=CENTRE_MOMENTUM)
        # These show a collapse.
        self.mean_target = Average(prototypes)
        self.mean_entropy = Average()
        self.second_moment = Average(dim, dim)
        self.register_buffer("most_information", torch.zeros(()))
        self.done = 0

    @classmethod
    def views(cls, recipe: Recipe) -> list[View]:
        settings, augment = recipe.dino, recipe.augment
        first_blur, second_blur, local_blur = settings.blur
        least, most = settings.local_area
        first = augment.model_copy(update={"blur": first_blur})
        second = augment.model_copy(update={"blur": second_blur, "solarize": settings.solarize})
        local = augment.model_copy(update={"blur": local_blur, "crop_area": least, "max_crop_area": most})
        return [View(None, first), View(None, second), *[View(settings.local_size, local)] * settings.local_views]

    def begin(self, corpus: Corpus, runner: Runner) -> None:
        self.timeline = corpus.timeline

    def train(self, mode: bool = True) -> "SelfDistillation":
        super().train(mode)
        self.average.eval()
        return self

    # A step

    def _temperature(self, step: int) -> float:
        warmup = self.timeline.steps(self.settings.temperature_warmup)
        return float(np.interp(step, (0, warmup), self.settings.teacher_temperature))

    def _hidden_tokens(self, batch: Batch, view: int) -> np.ndarray:
        """[B, tokens]: those that lie nearest to some random points."""
        side = batch.images.shape[-1] // self.patching.token_pixels
        is_masked, share, *centres = batch.random.on_host(f"blobs of view {view}", 2 + 2 * BLOBS).T
        counts = np.where(is_masked < MASKED_VIEWS, np.ceil(side * side * np.interp(share, (0, 1), HIDDEN_SHARES)), 0)
        places = (np.indices((side, side)).reshape(2, 1, 1, -1) + 0.5) / side
        squares = (places - np.reshape(centres, (2, BLOBS, -1, 1))) ** 2  # [(y, x), blobs, B, tokens]
        return lowest(squares.sum(0).min(0), counts)

    def _joined_drops(self, batch: Batch, views: range) -> Drops:
        paths = [each for view in views if (each := self.drops(batch, view).paths) is not None]
        return Drops(np.concatenate(paths) if paths else None)

    def _targets(self, logits: Tensor, centre: Average, batch: Batch) -> Tensor:
        temperature = self._temperature(batch.step)
        if self.settings.centring == "logits":
            averaged, centred = logits, (logits - centre.value) / temperature
        else:
            averaged = (logits / temperature).softmax(-1)
            centred = logits / temperature - (centre.value + LEAST_PROBABILITY).log()
        if batch.counts:
            centre.add(averaged.sum(0), len(logits))
        return centred.softmax(-1)

    def _watch(self, features: Tensor, targets: Tensor) -> None:
        directions, count = F.normalize(features.float(), dim=-1), len(features)
        self.mean_target.add(targets.sum(0), count)
        self.mean_entropy.add(_entropy(targets).sum(), count)
        with autocast_off(features.device):
            self.second_moment.add(directions.T @ directions, count)

    def _through(self, model: Encoder, images: Tensor, drops: Drops, places: Tensor | None) -> tuple[Tensor, Tensor]:
        """The features, and the patches at those places of the flattened batch."""
        if places is None:
            features = model.features(images, drops)
            return features, features[:0]
        encoded = model.encode(images, drops)
        return encoded.features, encoded.patches.flatten(0, 1).index_select(0, places)

    def forward(self, batch: Batch) -> Tensor:
        settings, count, views = self.settings, len(batch), len(batch.views)
        images, drops = torch.cat(batch.views[:GLOBAL_VIEWS]), self._joined_drops(batch, range(GLOBAL_VIEWS))
        places = None
        if settings.ibot_weight:
            hidden = np.concatenate([self._hidden_tokens(batch, view) for view in range(GLOBAL_VIEWS)])
            places, mask = send(np.flatnonzero(hidden), images.device), send(hidden, images.device)
            drops = replace(drops, hidden=Hidden(mask.unflatten(1, (math.isqrt(mask.shape[1]), -1)), self.mask_token))

        with torch.no_grad():
            features, patches = self._through(self.average, images, Drops(), places)
            of_views, of_patches = self.average_head(torch.cat([features, patches])).tensor_split([len(features)])
            view_targets = self._targets(of_views, self.view_centre, batch)
            patch_targets = self._targets(of_patches, self.patch_centre, batch)
            if batch.counts:
                self._watch(features, view_targets)

        outputs = list(self._through(self.model, images, drops, places))
        if settings.local_views:
            local_drops = self._joined_drops(batch, range(GLOBAL_VIEWS, views))
            outputs.insert(1, self.model.features(torch.cat(batch.views[GLOBAL_VIEWS:]), local_drops))
        rows = torch.cat(outputs)
        if batch.step < self.timeline.steps(settings.head_warmup):
            rows = _without_gradient(rows)
        logits = self.head(rows, is_frozen=batch.step < self.timeline.steps(settings.frozen_prototypes))
        of_views, of_patches = logits.tensor_split([views * count])

        losses = view_losses(of_views.unflatten(0, (views, count)), view_targets.unflatten(0, (GLOBAL_VIEWS, count)))
        if places is not None:
            by_place = logits.new_zeros(mask.numel()).index_copy(0, places, patch_losses(of_patches, patch_targets))
            by_view = by_place.view_as(mask).sum(1) / mask.sum(1).clamp(min=1)
            losses = losses + settings.ibot_weight * by_view.view(GLOBAL_VIEWS, count).mean(0)
        if settings.koleo_weight:
            spread = koleo_losses(rows[: GLOBAL_VIEWS * count], self.recipe.train.group_size)
            losses = losses + settings.koleo_weight * spread.view(GLOBAL_VIEWS, count).sum(0)
        return losses

    def after_step(self, step: int, ranks: Ranks) -> None:
        self.done = step + 1
        rate = (1 - self.settings.momentum) * (1 + math.cos(math.pi * step / self.timeline.total)) / 2
        teacher: list[Tensor] = [*self.average.parameters(), *self.average_head.parameters()]
        student: list[Tensor] = [*self.model.parameters(), *self.head.parameters()]
        torch._foreach_lerp_(teacher, student, rate)
        for part in self.children():
            if isinstance(part, Average):
                part.finish_step(ranks)
        self.most_information.clamp_(min=self._information())

    # Watching it

    def _information(self) -> Tensor:
        """How many nats the teacher's output tells of the image. None is left if it is always even, or always alike."""
        return _entropy(self.mean_target.value) - self.mean_entropy.value

    def _has_collapsed(self) -> bool:
        """At first a random teacher tells little too."""
        has_had_time = self.done >= PATIENCE or self.most_information > 10 * MIN_INFORMATION
        return bool(self.done > GRACE * self.timeline.total and has_had_time and self._information() < MIN_INFORMATION)

    def _diagnosis(self) -> str:
        if self.mean_entropy.value > math.log(self.settings.prototypes) / 2:
            return "the teacher's output is even for every image. Train again with a lower dino.teacher_temperature"
        return (
            "the teacher gives every image the same few prototypes. Train again with dino.centring=probabilities, "
            "a higher dino.teacher_temperature"
        )

    def figures(self) -> dict[str, Tensor | float]:
        if self._has_collapsed():
            raise Diverged(f"The run has collapsed: {self._diagnosis()}, a lower optim.lr or a higher dino.momentum.")
        spectrum = torch.linalg.eigvalsh(self.second_moment.value.cpu().double()).clamp(min=0).sqrt()
        return {
            "effective_rank": _entropy(spectrum / spectrum.sum()).exp(),  # Roy and Vetterli (2007)
            "prototypes_used": _entropy(self.mean_target.value).exp(),
            "teacher_entropy": self.mean_entropy.value,
        }

    # Its cost

    def _head_rows(self, image_size: int) -> float:
        """Of the student's, for one sample."""
        tokens = (image_size // self.patching.token_pixels) ** 2 if self.settings.ibot_weight else 0
        return self.settings.local_views + GLOBAL_VIEWS * (1 + MASKED_VIEWS * sum(HIDDEN_SHARES) / 2 * tokens)

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        layers = [layer for layer in self.head.modules() if isinstance(layer, nn.Linear)]
        head, rows = sum(layer.in_features * layer.out_features for layer in layers), self._head_rows(image_size)
        teacher = GLOBAL_VIEWS * self.model.macs(image_size) + (rows - self.settings.local_views) * head
        return int(super().model_macs(image_size) + rows * head + FORWARD_SHARE * teacher)

    def activation_bytes(self, image_size: int, storage: Storage) -> int:
        logits = 2 * LOGIT_BYTES * self.settings.prototypes * self._head_rows(image_size)  # with the teacher's
        return super().activation_bytes(image_size, storage) + int(logits)
