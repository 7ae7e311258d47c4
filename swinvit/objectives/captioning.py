"""Captioning pretraining (Tschannen et al., 2023): a decoder predicts each image's caption from its tokens."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from swinvit.data.corpus import Corpus
from swinvit.data.loading.batches import Batch
from swinvit.data.needs import Targets
from swinvit.errors import UserError
from swinvit.kernels.upload import send
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import download
from swinvit.models.text import Decoder
from swinvit.objectives.contract import Objective
from swinvit.objectives.masking import refuse_learned_pooling
from swinvit.parallel.inference import Runner
from swinvit.recipe.schema import Recipe
from swinvit.runs.log import Figures

DENSE_LAYERS_A_BLOCK = 14  # in squares of the width: 4 for self-attention, 2 for cross-attention and 8 for the MLP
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

    targets = Targets.TEXT
    returns_terms = True

    def __init__(self, model: Encoder, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        caption = recipe.caption
        refuse_learned_pooling(model, recipe)
        if model.token_dim % caption.heads:
            raise UserError(f"caption.heads={caption.heads} must divide the encoder's width of {model.token_dim}.")
        self.tokenizer = load_tokenizer(caption.tokenizer)
        self.max_tokens = caption.max_tokens
        self.end = self.tokenizer.get_vocab_size()  # our own token, which also starts and pads
        self.decoder = Decoder(self.end + 1, model.token_dim, caption.depth, caption.heads)

    @classmethod
    def files(cls, recipe: Recipe) -> dict[str, Path]:
        return {"tokenizer": tokenizer_file(recipe.caption.tokenizer)}

    def tokenize(self, captions: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """The tokens to predict and their weights, both [B, length]. A caption's weights sum to 1."""
        encoded = [
            self.tokenizer.encode(text, add_special_tokens=False).ids[: self.max_tokens - 1] for text in captions
        ]
        longest = max(map(len, encoded))
        length = min(self.max_tokens, (longest // LENGTH_STEP + 1) * LENGTH_STEP)
        tokens = np.full((len(encoded), length), self.end)
        weights = np.zeros((len(encoded), length))
        for sample, own in enumerate(encoded):
            tokens[sample, : len(own)] = own
            weights[sample, : len(own) + 1] = 1 / (len(own) + 1)  # the end token counts too
        return send(tokens, device), send(weights, device)

    def forward(self, batch: Batch) -> Tensor:
        assert batch.captions
        tokens, weights = self.tokenize(batch.captions, batch.images.device)
        before = F.pad(tokens[:, :-1], (1, 0), value=self.end)
        memory = self.model.tokens(batch.images, self.drops(batch))
        logits = self.decoder(before, memory, valid=weights > 0).flatten(0, 1).float()  # [B * length, vocabulary]
        smoothing = self.recipe.train.label_smoothing
        losses = F.cross_entropy(logits, tokens.flatten(), reduction="none", label_smoothing=smoothing)
        return losses.view_as(weights) * weights

    def all_blocks(self) -> list[nn.Module]:
        return [*super().all_blocks(), *self.decoder.blocks]

    def model_macs(self, image_size: int, patch_drop: float = 0.0) -> int:
        """At the longest caption."""
        dim, length, shapes = self.model.token_dim, self.max_tokens, self.model.block_shapes(image_size)
        memory = shapes[-1].tokens if shapes else 0
        for_each_token = (DENSE_LAYERS_A_BLOCK * dim + 2 * length + 2 * memory) * dim
        block = length * for_each_token + 2 * memory * dim**2  # and the keys and values of the image's tokens
        head = length * dim * (self.end + 1)
        return super().model_macs(image_size, patch_drop) + len(self.decoder.blocks) * block + head

    def _caption(self, images: Tensor) -> Tensor:
        tokens = self.decoder.greedy(self.model.tokens(images), self.end, self.end, self.max_tokens)
        return F.pad(tokens, (0, self.max_tokens - tokens.shape[1]), value=self.end)

    def can_assess(self, corpus: Corpus) -> bool:
        return True

    def assess(self, corpus: Corpus, runner: Runner) -> Figures:
        reader, rows = corpus.samples_to_show()
        given = reader.dataset.captions
        assert given
        lines = []
        for row, tokens in zip(rows.tolist(), runner.apply(self._caption, reader, rows)):
            text = self.tokenizer.decode(tokens[tokens != self.end].tolist())
            lines.append(f"{text}  (given: {given[row]})")
        return {"captions": "\n".join(lines)}
