"""Masked autoencoding (He et al., 2022): the encoder sees a few patches, and a decoder predicts the others' pixels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.data.corpus import Corpus
from swinvit.data.images.draws import Draws
from swinvit.data.loading.batches import Batch
from swinvit.data.needs import Targets
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models import cost
from swinvit.models.attention import Attention
from swinvit.models.encoder import Drops, Encoder
from swinvit.models.layers import INIT_STD, Block, LayerNorm, init_dense_layers
from swinvit.models.positions import crossed, sinusoids
from swinvit.objectives.contract import Objective
from swinvit.objectives.masking import enlarged, patching_of, reconstructions, refuse_learned_pooling
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Mae, Recipe
from swinvit.runs.log import Figures

VARIANCE_EPS = 1e-6


def _along(places: Tensor, dim: int) -> Tensor:
    return places[..., None].expand(-1, -1, dim)


class Decoder(nn.Module):
    def __init__(self, encoder_dim: int, patch_values: int, settings: Mae) -> None:
        super().__init__()
        dim, heads = settings.decoder_dim, settings.decoder_heads
        if dim % heads or dim % 4:
            raise UserError(f"mae.decoder_dim={dim} must be a multiple of 4 and of mae.decoder_heads={heads}.")
        self.embed = nn.Linear(encoder_dim, dim)
        self.mask_token = nn.Parameter(torch.randn(dim) * INIT_STD)
        self.blocks = nn.ModuleList(Block(dim, Attention(dim, heads)) for _ in range(settings.decoder_depth))
        self.norm = LayerNorm(dim, 1e-6)
        self.predict = nn.Linear(dim, patch_values)
        init_dense_layers(self, "xavier")

    def forward(self, tokens: Tensor, seen: Tensor, hidden: Tensor, side: int) -> Tensor:
        """`seen` and `hidden` are places in the grid. Returns the pixels of the hidden ones, [B, hidden, values].

        Attention is blind to order, so the mask tokens simply follow the others, each with its own position.
        """
        x = self.embed(tokens)
        waves = sinusoids(torch.arange(side, device=x.device), x.shape[-1] // 2)
        positions = crossed(waves, waves).flatten(0, 1)
        prefix = tokens.shape[1] - seen.shape[1]
        of_seen = F.pad(F.embedding(seen, positions), (0, 0, prefix, 0))
        x = torch.cat([x + of_seen, self.mask_token + F.embedding(hidden, positions)], dim=1)
        for block in self.blocks:
            x = block(x)
        return self.predict(self.norm(x[:, tokens.shape[1] :]))


class MaskedAutoencoding(Objective):
    targets = Targets.NOTHING

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.settings = recipe.mae
        self.patch = patching_of(model, recipe).pixels
        refuse_learned_pooling(model, recipe)
        if model.patches_to_keep(recipe.data.image_size) is None:
            raise UserError("mae leaves patches out, which only a ViT allows. Use train.objective=simmim.")
        if min(recipe.data.image_size, *recipe.stage_sizes, 2 * self.patch) == self.patch:
            raise UserError("mae needs images of more than one patch. Raise their size.")
        self.decoder = Decoder(model.token_dim, 3 * self.patch**2, self.settings)

    def _seen_count(self, size: int) -> int:
        return max(1, int((size // self.patch) ** 2 * (1 - self.settings.mask_ratio)))

    def _places(self, draws: Draws, size: int) -> tuple[Tensor, Tensor]:
        """Of the patches that the encoder sees, and of the others."""
        order = send(draws.on_host("hidden patches", (size // self.patch) ** 2).argsort(1), draws.device)
        return order[:, : self._seen_count(size)], order[:, self._seen_count(size) :]

    def _pixels(self, images: Tensor, places: Tensor) -> Tensor:
        """[B, places, patch * patch * 3]."""
        cut = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))  # [B, 3, H, patch, W, patch]
        patches = cut.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        return patches.gather(1, _along(places, patches.shape[-1]))

    def _mean_and_std(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if not self.settings.normalize_targets:
            return 0.0, 1.0
        mean = pixels.mean(-1, keepdim=True)
        variance = (pixels - mean).norm(dim=-1, keepdim=True).square() / (pixels.shape[-1] - 1)  # `var` is slow
        return mean, (variance + VARIANCE_EPS).sqrt()

    def _guess(self, images: Tensor, seen: Tensor, hidden: Tensor, drops: Drops) -> Tensor:
        tokens = self.model.tokens(images, replace(drops, patches=seen))
        return self.decoder(tokens, seen, hidden, images.shape[-1] // self.patch).float()

    def forward(self, batch: Batch) -> Tensor:
        seen, hidden = self._places(batch.random, batch.images.shape[-1])
        pixels = self._pixels(batch.images, hidden)
        mean, std = self._mean_and_std(pixels)
        guess = self._guess(batch.images, seen, hidden, self.drops(batch))
        return F.mse_loss(guess, (pixels - mean) / std, reduction="none").mean((1, 2))

    def _reconstruct(self, images: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Each patch is shown with its true mean and contrast, where the model has not been asked for those."""
        count, side = len(images), images.shape[-1] // self.patch
        seen, hidden = self._places(draws, images.shape[-1])
        mean, std = self._mean_and_std(self._pixels(images, hidden))
        guess = self._guess(images, seen, hidden, Drops()) * std + mean
        patches = guess.new_zeros(count, side * side, guess.shape[-1]).scatter(
            1, _along(hidden, guess.shape[-1]), guess
        )
        whole = patches.view(count, side, side, self.patch, self.patch, 3).permute(0, 5, 1, 3, 2, 4)
        mask = hidden.new_zeros(count, side * side, dtype=torch.bool).scatter(1, hidden, True)
        return enlarged(mask.view(count, side, side), self.patch)[:, None], whole.reshape(images.shape)

    def can_assess(self, corpus: Corpus) -> bool:
        return True

    def assess(self, corpus: Corpus, runner: Runner) -> Figures:
        return super().assess(corpus, runner) | {"reconstructions": reconstructions(self._reconstruct, corpus, runner)}

    def all_blocks(self) -> list[nn.Module]:
        return [*super().all_blocks(), *self.decoder.blocks]

    def _decoder_shapes(self, image_size: int) -> list[cost.BlockShape]:
        settings, tokens = self.settings, self.model.prefix + (image_size // self.patch) ** 2
        shape = cost.BlockShape((tokens,), settings.decoder_dim, settings.decoder_heads, 4.0, tokens)
        return [shape] * settings.decoder_depth

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        pixels = 3 * image_size**2 * self.settings.decoder_dim
        decoder = cost.block_macs(self._decoder_shapes(image_size)) + int(self.settings.mask_ratio * pixels)
        return self.model.macs(image_size, self.settings.mask_ratio) + decoder

    def activation_bytes(self, image_size: int, storage: cost.Storage) -> int:
        encoder = self.model.block_shapes(image_size, self.settings.mask_ratio)
        shapes = [replace(shape, passes_one_token=False) for shape in encoder] + self._decoder_shapes(image_size)
        return cost.activation_bytes(shapes, image_size, 3 * image_size**2, storage)  # a pixel costs what a logit does
