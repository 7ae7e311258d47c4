"""What the objectives that hide patches share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.images.draws import Draws
from swinvit.errors import UserError
from swinvit.models.encoder import Encoder, Patching
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Recipe

# Given images and their draws, it returns which pixels it has hidden, [B, 1, H, W], and its guess of the whole images.
Reconstruct = Callable[[Tensor, Draws], tuple[Tensor, Tensor]]


def patching_of(model: Encoder, recipe: Recipe) -> Patching:
    """Refuses a model or a recipe with which patches cannot be hidden."""
    name, patching = recipe.train.objective, model.patching
    if patching is None:
        raise UserError(f"{name} hides patches, which only swinvit's own ViT and Swin allow. Change model.name.")
    if any(stage.patch_drop for stage in recipe.ramp.stages):
        raise UserError(f"{name} hides patches by itself. Remove patch_drop from ramp.stages.")
    for size in (recipe.data.image_size, *recipe.stage_sizes):
        if size % patching.token_pixels:
            raise UserError(f"{name} needs image sizes that are multiples of {patching.token_pixels}, unlike {size}.")
    return patching


def refuse_learned_pooling(model: Encoder, recipe: Recipe) -> None:
    if model.has_learned_pooling:
        raise UserError(f"{recipe.train.objective} reads the tokens, so unset model.pre_logits and attention pooling.")


def lowest(scores: np.ndarray, counts: int | np.ndarray) -> np.ndarray:
    """Marks that many of each row's lowest scores."""
    return scores.argsort(1).argsort(1) < np.reshape(counts, (-1, 1))


def enlarged(mask: Tensor, factor: int) -> Tensor:
    """[B, H, W] -> [B, H * factor, W * factor]."""
    count, height, width = mask.shape
    return mask[:, :, None, :, None].expand(-1, -1, factor, -1, factor).reshape(count, height * factor, width * factor)


def reconstructions(reconstruct: Reconstruct, corpus: Corpus, runner: Runner) -> np.ndarray:
    """A picture [H, W, 3] of some training images, each above what the model sees and what it makes of that."""

    def columns(images: Tensor) -> Tensor:
        hidden, guess = reconstruct(images, Draws(0, 0, range(len(images)), images.device))
        return torch.cat([images, images * ~hidden, torch.where(hidden, guess.float(), images)], dim=2)

    picture = np.concatenate(runner.apply(columns, *corpus.samples_to_show()), axis=2).transpose(1, 2, 0)
    return (picture * runner.inputs.std + runner.inputs.mean).clip(0, 1)
