"""SimMIM (Xie et al., 2022): a learned token replaces some cells of the image, and one layer predicts their pixels."""

import math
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
from swinvit.models.encoder import NO_DROPS, Drops, Encoder, Hidden
from swinvit.models.layers import INIT_STD
from swinvit.objectives.contract import Objective
from swinvit.objectives.masking import enlarged, lowest, patching_of, reconstructions, refuse_learned_pooling
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Recipe
from swinvit.runs.log import Figures


class SimMIM(Objective):
    targets = Targets.NOTHING

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.settings = recipe.simmim
        self.patching = patching = patching_of(model, recipe)
        refuse_learned_pooling(model, recipe)
        cell, sizes = self.settings.cell, (recipe.data.image_size, *recipe.stage_sizes)
        if cell % patching.pixels or any(size % cell or size == cell for size in sizes):
            raise UserError(
                f"simmim.cell={cell} must be a multiple of the {patching.pixels} px patch, and cut the image into "
                "several whole cells."
            )
        self.mask_token = nn.Parameter(torch.randn(patching.dim) * INIT_STD)
        self.decoder = nn.Linear(model.token_dim, 3 * patching.token_pixels**2)

    def _reconstruct(self, images: Tensor, draws: Draws, drops: Drops = NO_DROPS) -> tuple[Tensor, Tensor]:
        size, cell, stride = images.shape[-1], self.settings.cell, self.patching.token_pixels
        cells = (size // cell) ** 2
        count = min(cells - 1, math.ceil(self.settings.mask_ratio * cells))
        mask = send(lowest(draws.on_host("hidden cells", cells), count), images.device).unflatten(1, (size // cell, -1))
        tokens = self.model.tokens(images, replace(drops, hidden=Hidden(mask, self.mask_token)))
        pixels = self.decoder(tokens[:, self.model.prefix :]).mT.unflatten(2, (size // stride, -1))
        return enlarged(mask, cell)[:, None], F.pixel_shuffle(pixels, stride)

    def forward(self, batch: Batch) -> Tensor:
        hidden, guess = self._reconstruct(batch.images, batch.random, self.drops(batch))
        errors = (guess.float() - batch.images).abs().mean(1, keepdim=True)
        return (errors * hidden).sum((1, 2, 3)) / hidden.sum((1, 2, 3))

    def can_assess(self, corpus: Corpus) -> bool:
        return True

    def assess(self, corpus: Corpus, runner: Runner) -> Figures:
        return super().assess(corpus, runner) | {"reconstructions": reconstructions(self._reconstruct, corpus, runner)}

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        return super().model_macs(image_size) + 3 * image_size**2 * self.model.token_dim
