"""Frozen weights that a student learns from. They are no part of an objective's state, and so are never saved."""

from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.errors import UserError
from swinvit.models.catalog import build
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, skim_card
from swinvit.recipe.schema import Recipe

FORWARD_SHARE = 1 / 3  # of the work of a training pass, by which an objective's cost is counted


class Teacher:
    """Until `load`, its model has shapes and no values, which is all that `plan` needs."""

    stored: Tensor  # its features of each of the corpus's rows, with distill.stored

    def __init__(self, recipe: Recipe) -> None:
        settings = recipe.distill
        if settings.teacher is None:
            raise UserError("Name the weights to learn from, as in distill.teacher=hf:facebook/dinov2-small.")
        self.weights = settings.teacher
        self.code = settings.teacher_model
        self.card = skim_card(self.weights)
        size = settings.teacher_size or self.card.preprocessing.size
        self.inputs = replace(self.card.preprocessing, size=size, value_range=recipe.data.value_range)
        self.student_inputs = recipe.data.mean, recipe.data.std
        with torch.device("meta"):
            self.model: Encoder = build(self.card.config.with_code(self.code, self.weights))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def load(self, device: torch.device) -> None:
        self.model = load_model(self.weights, model=self.code).requires_grad_(False).to(device)
        mean, std = torch.tensor(self.student_inputs, device=device).view(2, 3, 1, 1)
        own_mean, own_std = torch.tensor([self.inputs.mean, self.inputs.std], device=device).view(2, 3, 1, 1)
        self.scale = std / own_std
        self.shift = (mean - own_mean) / own_std

    def view_of(self, images: Tensor) -> Tensor:
        """The student's images, at the teacher's size and with its normalisation."""
        if images.shape[-1] != self.inputs.size:
            images = F.interpolate(images, self.inputs.size, mode="bicubic", antialias=True)
        return torch.addcmul(self.shift, images, self.scale)

    def macs(self) -> int:
        """Of one forward pass."""
        return self.model.macs(self.inputs.size)
