"""Captioning pretraining (Tschannen et al., 2023): a decoder predicts each image's caption from its tokens."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor

from swinvit.data.batches import Batch
from swinvit.data.corpus import Corpus
from swinvit.data.decode import decodes
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models.cost import block_shapes
from swinvit.models.encoder import Encoder
from swinvit.models.text import Decoder
from swinvit.models.weights import download
from swinvit.recipe.schema import Recipe
from swinvit.train.inference import Runner
from swinvit.train.objectives import Objective

SAMPLES_SHOWN = 8
LENGTH_STEP = 8  # lengths are rounded up to this, so that compiled blocks see few shapes


def tokenizer_file(address: str) -> Path:
    path = Path(address).expanduser()
    if address.startswith("hf:"):
        path = download(address.removeprefix("hf:"), ["tokenizer.json"])
    return path / "tokenizer.json" if path.is_dir() else path


def load_tokenizer(address: str) -> Tokenizer:
    path = tokenizer_file(address)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise UserError(
            f"caption.tokenizer={address} is not a tokenizer.json or an hf:<repo> with one: {error}"
        ) from None
    tokenizer.no_padding()
    return tokenizer


class Captioning(Objective):
    """A sample's loss is the mean over its own tokens, so it does not depend on what else is in its micro-batch."""

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model)
        config, caption = model.config, recipe.caption
        if not model.branches or getattr(config, "pre_logits", False) or getattr(config, "pool", "") == "attention":
            raise UserError(
                "Captioning trains a ViT or Swin with no pre-logits layer or attention pooling. Unset those."
            )
        if model.feature_dim % caption.heads:
            raise UserError(f"caption.heads={caption.heads} must divide the encoder's width of {model.feature_dim}.")
        self.tokenizer, self.max_tokens = load_tokenizer(caption.tokenizer), caption.max_tokens
        self.smoothing = recipe.train.label_smoothing
        self.end = self.tokenizer.get_vocab_size()  # our own token, which also starts and pads
        self.decoder = Decoder(self.end + 1, model.feature_dim, caption.depth, caption.heads)

    def targets(self, corpus: Corpus, batch: Batch) -> tuple[Tensor, Tensor]:
        texts = list(map(corpus.mixture.caption, batch.rows.tolist()))
        captions = [self.tokenizer.encode(text, add_special_tokens=False).ids[: self.max_tokens - 1] for text in texts]
        length = min(self.max_tokens, (max(map(len, captions)) // LENGTH_STEP + 1) * LENGTH_STEP)
        tokens, weights = np.full((len(captions), length), self.end), np.zeros((len(captions), length))
        for i, caption in enumerate(captions):
            tokens[i, : len(caption)], weights[i, : len(caption) + 1] = caption, 1 / (len(caption) + 1)
        return send(tokens, batch.images.device), send(weights, batch.images.device)

    def largest_inputs(self, count: int, image_size: int, device: torch.device, width: int = 1) -> tuple[Any, ...]:
        return super().largest_inputs(count, image_size, device, self.max_tokens)

    def forward(self, images: Tensor, draws: np.ndarray | None, patches: Tensor | None, *targets: Tensor) -> Tensor:
        tokens, weights = targets
        before = F.pad(tokens[:, :-1], (1, 0), value=self.end)
        logits = self.decoder(before, self.model.tokens(images, draws, patches), valid=weights > 0)
        losses = F.cross_entropy(
            logits.flatten(0, 1).float(), tokens.flatten(), reduction="none", label_smoothing=self.smoothing
        )
        return (losses * weights.flatten()).sum()

    def macs(self, image_size: int) -> int:
        """At the longest caption."""
        dim, memory = self.model.feature_dim, block_shapes(self.model.config, image_size)[-1].tokens
        block = self.max_tokens * (14 * dim + 2 * self.max_tokens + 2 * memory) * dim + 2 * memory * dim**2
        return len(self.decoder.blocks) * block + self.max_tokens * dim * (self.end + 1)

    def assess(self, corpus: Corpus, runner: Runner) -> dict[str, float | str]:
        def caption(images: Tensor) -> Tensor:
            tokens = self.decoder.greedy(self.model.tokens(images), self.end, self.end, self.max_tokens)
            return F.pad(tokens, (0, self.max_tokens - tokens.shape[1]), value=self.end)

        reader, rows = corpus.first_samples()
        rows, given = rows[:SAMPLES_SHOWN], reader.dataset.captions
        assert given
        rows = rows[[decodes(data) for data in reader.read(rows)]]
        lines = [
            f"{self.tokenizer.decode(tokens[tokens != self.end].tolist())}  (given: {given[row]})"
            for row, tokens in zip(rows.tolist(), runner.apply(caption, reader, rows))
        ]
        return {"captions": "\n".join(lines)}
