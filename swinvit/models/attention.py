"""Multi-head attention (Vaswani et al., 2017): self, cross and masked."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from swinvit.models.positions import rotate

# Keys and values that each attention layer has already computed, for decoding one token at a time.
Cache = dict[nn.Module, tuple[Tensor, Tensor]]


class Projections(nn.Module):
    """The weights of an attention layer and the steps that every kind of it takes."""

    changes_qk = False  # whether its queries and keys are more than projections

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
        key_bias: bool = True,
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
            self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias and key_bias)
        self.has_separate_biases = qkv_bias and not key_bias
        if self.has_separate_biases:
            self.q_bias = nn.Parameter(torch.zeros(dim))
            self.v_bias = nn.Parameter(torch.zeros(dim))
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(dropout)
        self.kernel: Callable[..., tuple[Tensor, Tensor]] | None = None  # set from outside, where it has been checked

    def qkv_bias(self) -> Tensor | None:
        if self.has_separate_biases:
            return torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        return self.qkv.bias

    def project_qkv(self, x: Tensor) -> Tensor:
        """[..., dim] -> [..., 3 * dim]."""
        return F.linear(x, self.qkv.weight, self.qkv_bias()) if self.has_separate_biases else self.qkv(x)

    def by_kernel(self, x: Tensor, bias: Tensor | None, window: tuple[int, int], shift: tuple[int, int]) -> Tensor:
        """Self-attention within the windows of a map [B, H, W, dim], up to the output projection."""
        assert self.kernel is not None
        weight = self.qkv.weight
        if self.changes_qk or self.qkv.bias is None:
            qkv_bias = weight.new_zeros(len(weight))
            qkv = self.project_qkv(x)
        else:
            qkv_bias = self.qkv.bias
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
    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        qk_norm: Callable[[int], nn.Module] | None = None,
        rotary: bool = False,
        **options: Any,
    ) -> None:
        """`qk_norm` makes a norm of a head's width. Keys that are to be rotated have no bias, as in DINOv3."""
        super().__init__(dim, heads, key_bias=not rotary, **options)
        self.changes_qk = rotary or qk_norm is not None
        self.q_norm = qk_norm(self.head_dim) if qk_norm else nn.Identity()
        self.k_norm = qk_norm(self.head_dim) if qk_norm else nn.Identity()

    def _first_query_and_all_keys(self, x: Tensor) -> list[Tensor]:
        sizes = [self.proj.in_features, 2 * self.proj.in_features]
        q_weight, kv_weight = self.qkv.weight.split(sizes)
        bias = self.qkv_bias()
        q_bias, kv_bias = (None, None) if bias is None else bias.split(sizes)
        query = self.split_heads(F.linear(x[:, :1], q_weight, q_bias))
        return query + self.split_heads(F.linear(x, kv_weight, kv_bias))

    def _changed(self, x: Tensor, norm: nn.Module, rotation: Tensor | None) -> Tensor:
        normed = norm(x)
        return (normed if rotation is None else rotate(normed, rotation)).to(x.dtype)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        first_only: bool = False,
        with_bias: bool = True,
        rotation: Tensor | None = None,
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
            q, k, v = self.split_heads(self.project_qkv(x))
            if past:
                k = torch.cat([past[0], k], dim=-2)
                v = torch.cat([past[1], v], dim=-2)
        else:
            (q,) = self.split_heads(self.q(x))
            k, v = past or self.split_heads(self.kv(context))
        if cache is not None:
            cache[self] = k, v
        if self.changes_qk or rotation is not None:
            q = self._changed(q, self.q_norm, rotation)
            k = self._changed(k, self.k_norm, rotation)
        return self.project(self.attend(q, k, v, mask, like=x), with_bias)
