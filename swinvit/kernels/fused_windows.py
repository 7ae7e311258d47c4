"""The Triton kernels as the operator `swinvit::window_attention`, so that autograd and torch.compile know them."""

from typing import Any

import torch
import triton
from torch import Tensor

from swinvit.kernels import triton_windows

MAX_PLACES = 256  # a window of 16
PROGRAMS = 1024  # about; enough to fill a GPU several times over
MIN_RUN = 4  # images a program, over which it spreads the cost of the bias


def constants(shape: torch.Size, heads: int, window: list[int], shift: list[int], backward: bool) -> dict[str, int]:
    head_dim, keys = shape[3] // 3 // heads, max(16, triton.next_power_of_2(window[0] * window[1]))
    geometry = dict(zip(("H", "W", "WH", "WW", "SH", "SW"), (*shape[1:3], *window, *shift)))
    tiles = {
        "QUERIES": 16 if backward and keys > 64 else min(keys, 64),
        "KEYS": keys,
        "CHANNELS": max(16, triton.next_power_of_2(head_dim)),
    }
    return geometry | {"HEADS": heads, "D": head_dim} | tiles


def launch_options(keys: int, dtype: torch.dtype) -> dict[str, int]:
    """Chosen so that a window of 7 spills no registers. Without `maxnreg`, ptxas spills a few to gain occupancy."""
    return {"num_warps": 8 if keys > 64 or dtype == torch.float32 else 4, "num_stages": 1, "maxnreg": 255}


def _grid(qkv: Tensor, heads: int, window: list[int]) -> tuple[int, int, int]:
    """Heads times windows, runs of images, and the images in a run."""
    units = heads * triton.cdiv(qkv.shape[1], window[0]) * triton.cdiv(qkv.shape[2], window[1])
    run = max(MIN_RUN, len(qkv) * units // PROGRAMS)
    return units, triton.cdiv(len(qkv), run), run


@torch.library.custom_op("swinvit::window_attention", mutates_args=())
def window_attention(
    qkv: Tensor, padding: Tensor, bias: Tensor, window: list[int], shift: list[int], scale: float
) -> Tensor:
    """[B, H, W, 3C] -> [B, H, W, C]. `padding` [3C] is the qkv of a padded place, and `bias` is fp32 [heads, N, N]."""
    sizes, (units, runs, run) = constants(qkv.shape, len(bias), window, shift, False), _grid(qkv, len(bias), window)
    out = qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)
    triton_windows.forward[units, runs, triton.cdiv(bias.shape[1], sizes["QUERIES"])](
        qkv.contiguous(), padding.contiguous(), bias.contiguous(), out, scale, len(qkv), run,
        **sizes, **launch_options(sizes["KEYS"], qkv.dtype),
    )  # fmt: skip
    return out


@torch.library.custom_op("swinvit::window_attention_backward", mutates_args=())
def window_attention_backward(
    d_out: Tensor, qkv: Tensor, padding: Tensor, bias: Tensor, window: list[int], shift: list[int], scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    sizes, (units, runs, run) = constants(qkv.shape, len(bias), window, shift, True), _grid(qkv, len(bias), window)
    slots = runs * units // len(bias)
    d_qkv, d_padding = qkv.new_empty(qkv.shape), bias.new_zeros(slots, len(bias), 3, sizes["D"])
    d_bias = (bias.new_empty if sizes["QUERIES"] >= bias.shape[1] else bias.new_zeros)(slots, *bias.shape)
    triton_windows.backward[units, runs](
        qkv.contiguous(), padding.contiguous(), bias.contiguous(), d_out.contiguous(), d_qkv, d_padding, d_bias,
        scale, len(qkv), run, **sizes, **launch_options(sizes["KEYS"], qkv.dtype),
    )  # fmt: skip
    return d_qkv, d_padding.sum(0).transpose(0, 1).flatten().to(padding.dtype), d_bias.sum(0)


@window_attention.register_fake
def _(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)


@window_attention_backward.register_fake
def _(d_out: Tensor, qkv: Tensor, padding: Tensor, bias: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), padding.new_empty(padding.shape), bias.new_empty(bias.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _gradients(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *window_attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), None, None, None


window_attention.register_autograd(_gradients, setup_context=_remember)
