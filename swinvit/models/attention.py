"""Multi-head attention (Vaswani et al., 2017): self, cross and masked."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Keys and values that each attention layer has already computed, for decoding one token at a time.
Cache = dict[nn.Module, tuple[Tensor, Tensor]]


class Projections(nn.Module):
    """The weights of an attention layer and the steps that every kind of it takes."""

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        cross: bool = False,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attention_dropout: float = 0.0,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.heads = heads
        self.head_dim = dim // heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.attention_dropout = attention_dropout
        if cross:
            self.q = nn.Linear(dim, dim, bias=qkv_bias)
            self.kv = nn.Linear(dim, 2 * dim, bias=qkv_bias)
        else:
            self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(dropout)
        self.kernel: Callable[..., tuple[Tensor, Tensor]] | None = None  # set from outside, where it has been checked

    def by_kernel(self, x: Tensor, bias: Tensor | None, window: tuple[int, int], shift: tuple[int, int]) -> Tensor:
        """Self-attention within the windows of a map [B, H, W, dim], up to the output projection."""
        assert self.kernel is not None
        weight = self.qkv.weight
        qkv_bias = weight.new_zeros(len(weight)) if self.qkv.bias is None else self.qkv.bias
        qkv = F.linear(x, weight, qkv_bias.detach())  # the kernel supplies that gradient
        out, _ = self.kernel(qkv, qkv_bias, bias, self.heads, window, shift, self.scale)
        return out

    def project(self, x: Tensor, with_bias: bool) -> Tensor:
        return self.proj_drop(self.proj(x) if with_bias else F.linear(x, self.proj.weight))

    def split_heads(self, x: Tensor) -> list[Tensor]:
        """[B, ..., N, parts * dim] -> parts x [B, ... * heads, N, head_dim]. Fused attention wants four axes."""
        parts = x.unflatten(-1, (-1, self.heads, self.head_dim)).unbind(-3)
        return [part.transpose(-3, -2).flatten(1, -3) for part in parts]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, like: Tensor) -> Tensor:
        """From what `split_heads` made of `like`, back to [B, ..., queries, dim]."""
        dropout = self.attention_dropout if self.training else 0.0
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout, scale=self.scale)
        out = out.unflatten(1, (*like.shape[1:-2], self.heads))  # [B, ..., heads, queries, head_dim]
        return out.transpose(-3, -2).flatten(-2)


class Attention(Projections):
    def _first_query_and_all_keys(self, x: Tensor) -> list[Tensor]:
        sizes = [self.proj.in_features, 2 * self.proj.in_features]
        q_weight, kv_weight = self.qkv.weight.split(sizes)
        q_bias, kv_bias = (None, None) if self.qkv.bias is None else self.qkv.bias.split(sizes)
        return self.split_heads(F.linear(x[:, :1], q_weight, q_bias)) + self.split_heads(
            F.linear(x, kv_weight, kv_bias)
        )

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        first_only: bool = False,
        with_bias: bool = True,
    ) -> Tensor:
        """`x` attends to `context`, or to itself. `mask` is added to the logits or, if boolean, allows pairs.

        With `first_only` just the first token asks, and the result has one token. Without `with_bias`, the caller adds
        the output projection's bias.
        """
        if self.kernel is not None and not first_only:
            one_row = self.by_kernel(x.unsqueeze(1), None, (1, x.shape[1]), (0, 0))
            return self.project(one_row.squeeze(1), with_bias)
        past = None if cache is None else cache.get(self)
        if first_only:
            q, k, v = self._first_query_and_all_keys(x)
        elif context is None:
            q, k, v = self.split_heads(self.qkv(x))
            if past:
                k = torch.cat([past[0], k], dim=-2)
                v = torch.cat([past[1], v], dim=-2)
        else:
            (q,) = self.split_heads(self.q(x))
            k, v = past or self.split_heads(self.kv(context))
        if cache is not None:
            cache[self] = k, v
        return self.project(self.attend(q, k, v, mask, like=x), with_bias)
