"""Attention on a CPU in fp32, straight from the map of q, k and v. It is called as the GPU's kernel is."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swinvit.kernels import cpu_attention_loops as loops
from swinvit.kernels.cpu_threads import as_rows, in_threads, share_count
from swinvit.kernels.windows import Windows, bias_by_window, lookup


def _problem(qkv: Tensor, bias: Tensor, tokens: Tensor, scale: float) -> loops.Problem:
    head_dim = qkv.shape[-1] // 3 // bias.shape[1]
    return loops.Problem(as_rows(qkv), tokens.numpy(), bias.detach().numpy(), head_dim, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, qkv_bias: Tensor, bias: Tensor, tokens: Tensor, scale: float) -> Tensor:
        """`qkv` [B, places, 3 * dim] already holds `qkv_bias`, which is passed only to get its gradient."""
        ctx.save_for_backward(qkv, bias, tokens)
        ctx.scale = scale
        problem = _problem(qkv, bias, tokens, scale)
        out = qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)
        out_rows = as_rows(out)
        in_threads(lambda _, first, stop: loops.forward(problem, out_rows, first, stop), len(qkv))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, bias, tokens = ctx.saved_tensors
        problem = _problem(qkv, bias, tokens, ctx.scale)
        d_qkv = qkv.new_empty(qkv.shape)
        d_bias_by_share = bias.new_zeros(share_count(len(qkv)), *bias.shape)
        arrays = as_rows(d_out), as_rows(d_qkv)

        def work(share: int, first: int, stop: int) -> None:
            loops.backward(problem, *arrays, d_bias_by_share[share].numpy(), first, stop)

        in_threads(work, len(qkv))
        return d_qkv, d_qkv.sum((0, 1)), d_bias_by_share.sum(0), None, None


def window_attention(
    qkv: Tensor,
    qkv_bias: Tensor,
    bias: Tensor | None,
    heads: int,
    window: tuple[int, int],
    shift: tuple[int, int],
    scale: float,
) -> tuple[Tensor, None]:
    """From [B, H, W, 3 * dim] to [B, H, W, dim]. `bias` is [heads, queries, keys]."""
    images, height, width, _ = qkv.shape
    places = lookup(Windows(height, width, window, shift, max(window)), qkv.device)
    tokens = places.gather.view(-1, window[0] * window[1])
    qkv = qkv.flatten(1, 2).contiguous()
    if padding := tokens.numel() - height * width:
        # Each padded place gets a token of its own, which holds what the projection makes of zeros.
        tokens = tokens.masked_scatter(tokens == height * width, torch.arange(height * width, tokens.numel()))
        qkv = torch.cat([qkv, qkv_bias.detach().expand(images, padding, -1)], dim=1)

    no_bias = qkv.new_empty(len(tokens), heads, 0, 0)
    by_window = no_bias if bias is None else bias_by_window(bias, places)
    out = _Attention.apply(qkv, qkv_bias, by_window.mT.contiguous(), tokens, scale)
    if padding:
        out = out[:, : height * width]
    return out.unflatten(1, (height, width)), None
