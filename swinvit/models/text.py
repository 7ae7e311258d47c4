"""The rest of the Transformer (Vaswani et al., 2017): a decoder, and an encoder of tokens. Both are pre-norm."""

import torch
from torch import Tensor, nn

from swinvit.models.attention import Attention, Cache
from swinvit.models.layers import Block, Head, LayerNorm, Mlp, Region, init_dense_layers
from swinvit.models.positions import sinusoids

EPS = 1e-5


def _keys_allowed(valid: Tensor | None) -> Tensor | None:
    return None if valid is None else valid[:, None, None]


class TokenEmbedding(nn.Embedding):
    def forward(self, tokens: Tensor, start: int = 0) -> Tensor:
        positions = torch.arange(start, start + tokens.shape[1], device=tokens.device)
        return super().forward(tokens) + sinusoids(positions, self.embedding_dim)


class TokenEncoder(nn.Module):
    def __init__(self, vocabulary: int, dim: int, depth: int, heads: int, mlp_ratio: float = 4.0) -> None:
        super().__init__()
        self.embed = TokenEmbedding(vocabulary, dim)
        self.blocks = nn.ModuleList(Block(dim, Attention(dim, heads), mlp_ratio, 0.0, EPS) for _ in range(depth))
        self.norm = LayerNorm(dim, EPS)
        init_dense_layers(self, "xavier")

    def forward(self, tokens: Tensor, valid: Tensor | None = None) -> Tensor:
        """`valid` [B, N] is false at padding."""
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask=_keys_allowed(valid))
        return self.norm(x)


class DecoderBlock(Region):
    def __init__(self, dim: int, heads: int, mlp_ratio: float) -> None:
        super().__init__()
        self.norm1 = LayerNorm(dim, EPS)
        self.attn = Attention(dim, heads)
        self.norm2 = LayerNorm(dim, EPS)
        self.mlp = Mlp(dim, mlp_ratio)
        self.cross_norm = LayerNorm(dim, EPS)
        self.cross_attn = Attention(dim, heads, cross=True)

    def forward(
        self, x: Tensor, memory: Tensor, mask: Tensor, memory_mask: Tensor | None, cache: Cache | None
    ) -> Tensor:
        x = x + self.attn(self.norm1(x), mask=mask, cache=cache)
        x = x + self.cross_attn(self.cross_norm(x), memory, memory_mask, cache)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """Predicts each next token from those before it and from `memory`, the output of any encoder."""

    def __init__(self, vocabulary: int, dim: int, depth: int, heads: int, mlp_ratio: float = 4.0) -> None:
        super().__init__()
        self.embed = TokenEmbedding(vocabulary, dim)
        self.blocks = nn.ModuleList(DecoderBlock(dim, heads, mlp_ratio) for _ in range(depth))
        self.norm = LayerNorm(dim, EPS)
        self.head = Head(dim, vocabulary)
        init_dense_layers(self, "xavier")

    def forward(
        self,
        tokens: Tensor,
        memory: Tensor,
        valid: Tensor | None = None,
        memory_valid: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Logits [B, N, vocabulary]. With a `cache`, `tokens` are only those that it has not seen."""
        start = next(iter(cache.values()))[0].shape[2] if cache else 0
        length = tokens.shape[1]
        mask = torch.ones(length, start + length, dtype=torch.bool, device=tokens.device).tril(start)
        if valid is not None:
            mask = mask & valid[:, None, None]  # [B, 1, queries, keys]
        x = self.embed(tokens, start)
        for block in self.blocks:
            x = block(x, memory, mask, _keys_allowed(memory_valid), cache)
        return self.head(self.norm(x))

    @torch.no_grad()
    def greedy(self, memory: Tensor, start: int, end: int, length: int, memory_valid: Tensor | None = None) -> Tensor:
        """[B, up to length]. After its `end` token a row repeats it."""
        cache: Cache = {}
        tokens = [torch.full((len(memory), 1), start, device=memory.device)]
        ended = torch.zeros_like(tokens[0], dtype=torch.bool)
        while len(tokens) <= length and not ended.all():
            best = self(tokens[-1], memory, memory_valid=memory_valid, cache=cache).argmax(-1)
            tokens.append(best.masked_fill(ended, end))
            ended = tokens[-1] == end
        return torch.cat(tokens[1:], dim=1)
