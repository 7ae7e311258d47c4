"""The contract of an image model. Training, transfer, `plan` and `inspect` ask a model nothing else."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models import cost
from swinvit.models.card import Card
from swinvit.models.config import EncoderConfig
from swinvit.models.cost import BlockShape, Storage
from swinvit.models.insides import Insides
from swinvit.models.layers import Block, DropPath, DropPaths

State = dict[str, Tensor]
WORTH_SKIPPING = 0.1  # below this drop-path rate, picking out the kept samples costs about what it saves
_HOLDS_BLOCKS = re.compile(r"blocks|layers?\d*|stages")


@dataclass(frozen=True)
class Hidden:
    """Parts of the images whose patches a token replaces."""

    mask: Tensor  # [B, rows, columns] of cells, each of which covers a whole number of patches
    token: Tensor  # [dim]

    def apply(self, patches: Tensor) -> Tensor:
        """To their embeddings, [B, H, W, dim]."""
        _, rows, columns = self.mask.shape
        by_cell = patches.unflatten(2, (columns, -1)).unflatten(1, (rows, -1))
        return torch.where(self.mask[:, :, None, :, None, None], self.token.to(patches.dtype), by_cell).view_as(patches)


@dataclass(frozen=True)
class Patching:
    """How a model that can hide patches cuts an image up."""

    pixels: int  # along the side of a patch
    dim: int  # of its embedding
    token_pixels: int  # along the side of what a token of the last layer stands for


class Encoded(NamedTuple):
    features: Tensor  # [B, feature_dim]
    patches: Tensor  # [B, N, token_dim]: the tokens that lie at a place, row by row


@dataclass(frozen=True)
class Drops:
    """What a training pass leaves out. It is drawn outside the model, so that it is the same on any layout."""

    paths: np.ndarray | None = None  # [B, branches], uniform. The model draws its own if there are none
    patches: Tensor | None = None  # [B, kept], the only patches to look at
    hidden: Hidden | None = None


NO_DROPS = Drops()


@dataclass(frozen=True)
class Adaptation:
    """How weights are carried over to a new task."""

    state: State
    settings: dict[str, Any] = field(default_factory=dict)  # those that have to change for it


def _has_layers_with_weights(module: nn.Module) -> bool:
    return any(True for child in module.children() for _ in child.parameters())


def _repeated_parts(module: nn.Module) -> list[nn.Module]:
    """The members of the innermost lists that have a name such as `blocks` or `layer1`."""
    found = []
    for name, child in module.named_children():
        is_a_list = isinstance(child, nn.ModuleList | nn.Sequential)
        if not (is_a_list and (_HOLDS_BLOCKS.fullmatch(name) or name.isdecimal())):
            found += _repeated_parts(child)
            continue
        for member in child.children():
            inner = list(member) if isinstance(member, nn.Sequential) else _repeated_parts(member) or [member]
            blocks = list(filter(_has_layers_with_weights, inner))
            found += blocks or filter(_has_layers_with_weights, [member])
    return found


class Encoder(nn.Module):
    """A subclass needs `feature_dim`, a `head` and `tokens`. All else has a default that works from those."""

    config: EncoderConfig = EncoderConfig()
    made_by: EncoderConfig | None = None  # the user's code, where that has made it
    card: Card  # its classes, preprocessing and origin, if it came from `load_model`
    feature_dim: int
    head_name = "head"
    prefix = 0  # how many tokens come before the patches
    branches = 0  # how many residual branches take drop-path
    residual_dtype: torch.dtype | None = None  # of what passes from block to block; that of the weights if unset
    skips_dropped = True  # turned off for compiled blocks, which want one batch size

    # What it computes

    def tokens(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        """The normalised last layer, [B, N, token_dim]."""
        raise NotImplementedError(f"{type(self).__name__} must define tokens(self, images, drops).")

    def features(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        """What the head reads, [B, feature_dim]."""
        tokens = self.tokens(images, drops)
        if tokens.ndim != 3:
            raise UserError(f"{type(self).__name__}.tokens returned {list(tokens.shape)}. Return [B, N, feature_dim].")
        return tokens.mean(1)

    def encode(self, images: Tensor, drops: Drops = NO_DROPS) -> Encoded:
        tokens = self.tokens(images, drops)
        pools_by_mean = type(self).features is Encoder.features
        return Encoded(tokens.mean(1) if pools_by_mean else self.features(images, drops), tokens[:, self.prefix :])

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Maps [B, C, H, W] at several depths, the shallowest first, for detection and segmentation."""
        raise NotImplementedError(f"{type(self).__name__} does not define feature_maps.")

    def forward(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        """Logits, [B, classes]."""
        return self.classifier(self.features(images, drops))

    def drop_paths(self, images: Tensor, drops: Drops, may_skip: bool = True) -> list[DropPaths]:
        """For each block. They are worked out on the host, which is what lets a dropped sample's work be skipped."""
        blocks = self.branches // 2
        if not (self.training and self.config.drop_path):
            return [(None, None)] * blocks
        draws = torch.rand(len(images), self.branches).numpy() if drops.paths is None else drops.paths
        first_rate = self.config.drop_path if self.config.uniform_drop_path else 0
        rates = np.linspace(first_rate, self.config.drop_path, blocks).repeat(2)
        factors = (rates[:, None] <= draws.T) / (1 - rates[:, None])  # [branches, B]
        sent_factors = send(factors, images.device)
        kept_first = send(np.argsort(factors == 0, kind="stable"), images.device)
        paths = []
        for branch, rate in enumerate(rates):
            if may_skip and self.skips_dropped and rate >= WORTH_SKIPPING:
                count = max(1, np.count_nonzero(factors[branch]))  # so that every weight has a gradient on every rank
                samples = kept_first[branch, :count]
                paths.append(DropPath(sent_factors[branch].index_select(0, samples), samples))
            else:
                paths.append(DropPath(sent_factors[branch]))
        return list(zip(paths[::2], paths[1::2]))

    # Its parts

    @property
    def architecture(self) -> EncoderConfig:
        """What builds this model again."""
        return self.made_by or self.config

    @property
    def patching(self) -> Patching | None:
        """None unless it follows `Drops.hidden`."""
        return None

    @property
    def token_dim(self) -> int:
        return self.feature_dim

    @property
    def classifier(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    @property
    def last_layer_name(self) -> str:
        """Of the part of the head that has a row for each class."""
        layers = self.classifier.named_modules(prefix=self.head_name)
        with_weights = [name for name, layer in layers if list(layer.parameters(recurse=False))]
        return with_weights[-1] if with_weights else self.head_name

    @property
    def has_learned_pooling(self) -> bool:
        """Whether `features` has weights that `tokens` does not use."""
        return False

    def all_blocks(self) -> list[nn.Module]:
        """From the input to the output. They are what is compiled, recomputed and given to Muon."""
        own: list[nn.Module] = [part for part in self.modules() if isinstance(part, Block)]
        return own or _repeated_parts(self)

    def depths(self) -> dict[Tensor, int]:
        """For each weight: 0 before the first block, n in the n-th, and one more after the last."""
        blocks = self.all_blocks()
        in_blocks = {weight: depth for depth, block in enumerate(blocks, 1) for weight in block.parameters()}
        depths: dict[Tensor, int] = {}
        passed = 0
        for weight in self.parameters():
            passed = in_blocks.get(weight, passed)
            outside = passed + 1 if passed else 0
            depths[weight] = in_blocks.get(weight, outside)
        return depths

    def batch_norms(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]

    def train(self, mode: bool = True) -> "Encoder":
        # Batch statistics would make a sample's loss depend on the layout, so they stay as they were loaded.
        super().train(mode)
        for layer in self.batch_norms():
            layer.eval()
        return self

    def insides(self, image_size: int) -> Insides | None:
        """What `inspect` draws, if it can draw this model."""
        return None

    # Its cost

    def block_shapes(self, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
        """One for each of `all_blocks`, or none if they are not Transformer blocks."""
        return []

    def macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        """The multiply-adds of one image's forward pass."""
        shapes = self.block_shapes(image_size, patch_drop)
        if not shapes:
            return cost.counted_macs(self, image_size)
        return cost.macs(shapes, image_size, self.config.num_classes)

    def activation_bytes(self, image_size: int, storage: Storage) -> int:
        """The most that one image's activations and their gradients take at any point of a step."""
        shapes = self.block_shapes(image_size)
        if not shapes:
            return self.macs(image_size) // cost.MACS_AN_ACTIVATION * storage.value_bytes
        return cost.activation_bytes(shapes, image_size, self.config.num_classes, storage)

    # Other sizes

    def patches_to_keep(self, image_size: int, patch_drop: float = 0.0) -> int | None:
        """How many remain when that share is dropped. None if it has to see them all."""
        return None

    def size_fault(self, image_size: int) -> str | None:
        """Why it should not be trained at that size, if it should not."""
        return None

    def adaptation(self, keeps_head: bool) -> Adaptation:
        return Adaptation(dict(self.state_dict()))

    def resized(self, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        """One of its tensors, for a model of another image size or window in which that has this shape."""
        raise UserError(
            f"{name} cannot be resized from {list(tensor.shape)} to {list(shape)}. "
            f"Keep the weights' size, as with data.image_size={self.architecture.image_size}."
        )
