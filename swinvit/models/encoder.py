"""What training and evaluation ask of an image model, be it ViT, Swin or a baseline."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from swinvit.kernels.upload import send
from swinvit.models.layers import Path, Paths

if TYPE_CHECKING:
    from swinvit.models.card import Card

WORTH_SKIPPING = 0.1  # below this drop-path rate, picking out the kept samples costs about what it saves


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
    residual_dtype: torch.dtype | None = None  # of what passes from block to block; that of the weights if unset
    skips_dropped = True  # turned off for compiled blocks, which want one batch size

    def tokens(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        """The normalised last layer, [B, N, feature_dim]. `patches` [B, kept] lists the only patches to look at."""
        raise NotImplementedError

    def features(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        """What the head reads, [B, feature_dim]."""
        return self.tokens(images, draws, patches).mean(1)

    def forward(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        return self.classifier(self.features(images, draws, patches))

    @property
    def classifier(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def paths(self, images: Tensor, draws: np.ndarray | None) -> list[Paths]:
        """For each block. They are worked out on the host, which is what lets a dropped sample's work be skipped."""
        if not (self.training and self.config.drop_path):
            return [(None, None)] * (self.branches // 2)
        draws = torch.rand(len(images), self.branches).numpy() if draws is None else draws
        rates = np.linspace(0, self.config.drop_path, self.branches // 2).repeat(2)
        factors = (rates[:, None] <= draws.T) / (1 - rates[:, None])
        kept_first = np.argsort(factors == 0, kind="stable")
        sent_factors, sent_order, paths = send(factors, images.device), send(kept_first, images.device), []
        for branch, rate in enumerate(rates):
            if self.skips_dropped and rate >= WORTH_SKIPPING:
                # At least one, so that every weight has a gradient on every rank.
                samples = sent_order[branch, : max(1, np.count_nonzero(factors[branch]))]
                paths.append(Path(sent_factors[branch].index_select(0, samples), samples))
            else:
                paths.append(Path(sent_factors[branch]))
        return list(zip(paths[::2], paths[1::2]))
