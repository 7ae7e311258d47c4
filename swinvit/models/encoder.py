"""What training and evaluation ask of an image model, be it ViT, Swin or a baseline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from swinvit.models.card import Card


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    num_classes: int = 1000
    image_size: int = 224
    dropout: float = 0.0
    attention_dropout: float = 0.0
    drop_path: float = 0.0


class Encoder(nn.Module):
    """`draws` [B, branches] are uniform numbers that decide drop-path; the model draws its own if given none."""

    config: Any
    card: "Card"  # classes and preprocessing, on a model that came from `load_model`
    feature_dim: int
    head_name = "head"
    branches = 0

    def tokens(self, images: Tensor, draws: Tensor | None = None, patches: Tensor | None = None) -> Tensor:
        """The normalised last layer, [B, N, feature_dim]. `patches` [B, kept] lists the only patches to look at."""
        raise NotImplementedError

    def features(self, images: Tensor, draws: Tensor | None = None, patches: Tensor | None = None) -> Tensor:
        """What the head reads, [B, feature_dim]."""
        return self.tokens(images, draws, patches).mean(1)

    def forward(self, images: Tensor, draws: Tensor | None = None, patches: Tensor | None = None) -> Tensor:
        return self.classifier(self.features(images, draws, patches))

    @property
    def classifier(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def path_factors(self, images: Tensor, draws: Tensor | None) -> list[Tensor | None]:
        """For each block, [2, B]: 0 where a branch is dropped and 1 / (1 - rate) where it is kept."""
        blocks = self.branches // 2
        if not (self.training and self.config.drop_path):
            return [None] * blocks
        if draws is None:
            draws = torch.rand(len(images), self.branches, device=images.device)
        rates = torch.linspace(0, self.config.drop_path, blocks, device=images.device).view(-1, 1, 1)
        factors = (draws.T.reshape(blocks, 2, -1) >= rates) / (1 - rates)
        return list(factors.contiguous())
