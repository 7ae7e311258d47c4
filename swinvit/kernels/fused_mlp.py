"""A Transformer's MLP in half precision, with GELU fused into the matrix products beside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swinvit.kernels import triton_mlp
from swinvit.kernels.occupancy import multiprocessors
from swinvit.kernels.triton_sums import sum_slots

TILE = 128
RESIDENT = 2  # programs on each multiprocessor, so that one multiplies while the other finishes a tile
REGISTERS_OF_8_WARPS = 128  # the most that leaves room for two programs


class Launch(NamedTuple):
    step: int  # of the inner dimension
    warps: int
    stages: int
    persistent: bool  # a program takes many tiles, and loads for the next while it finishes one

    def __call__(
        self, kernel: triton.JITFunction, arguments: Sequence[Tensor | TensorDescriptor], like: Tensor, hidden: int
    ) -> None:
        rows, dim = like.shape
        tiles = triton.cdiv(rows, TILE) * triton.cdiv(hidden, TILE)
        programs = min(tiles, RESIDENT * multiprocessors(like.device)) if self.persistent else tiles
        registers = REGISTERS_OF_8_WARPS if self.warps == 8 else None
        kernel[(programs,)](
            *arguments, tiles, dim, hidden, TILE, self.step, self.persistent,
            num_warps=self.warps, num_stages=self.stages, maxnreg=registers,
        )  # fmt: skip


def forward_launch(dim: int) -> Launch:
    if dim <= 512:
        return Launch(step=32, warps=8, stages=5, persistent=True)
    return Launch(step=64, warps=8, stages=3, persistent=False)


def backward_launch(dim: int) -> Launch:
    if dim < 512:
        return Launch(step=32, warps=8, stages=5, persistent=True)
    return Launch(step=64, warps=4, stages=3, persistent=False)


def _in_tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(matrix.contiguous(), [rows, columns])


def _new_hidden(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight))


@torch.library.custom_op("swinvit::linear_gelu", mutates_args=())
def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns gelu(x @ weight.T + bias) for x [rows, dim], and GELU's slope there."""
    launch = forward_launch(x.shape[1])
    hidden, slopes = _new_hidden(x, weight, bias)
    inputs = [_in_tiles(x, TILE, launch.step), _in_tiles(weight, TILE, launch.step), bias]
    outputs = [_in_tiles(hidden, TILE, TILE // 2), _in_tiles(slopes, TILE, TILE // 2)]
    launch(triton_mlp.gelu_forward, inputs + outputs, x, len(weight))
    return hidden, slopes


@torch.library.custom_op("swinvit::linear_gelu_backward", mutates_args=())
def linear_gelu_backward(d_out: Tensor, out_weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Takes the gradient after the second layer, and returns those of the first layer's output and bias."""
    rows, dim = d_out.shape
    launch = backward_launch(dim)
    d_hidden = slopes.new_empty(slopes.shape)
    d_bias = slopes.new_empty(triton.cdiv(rows, TILE), slopes.shape[1], dtype=torch.float32)
    inputs = [_in_tiles(d_out, TILE, launch.step), _in_tiles(out_weight, launch.step, TILE)]
    halves = [_in_tiles(slopes, TILE, TILE // 2), _in_tiles(d_hidden, TILE, TILE // 2)]
    launch(triton_mlp.gelu_backward, [*inputs, *halves, d_bias], d_out, slopes.shape[1])
    return d_hidden, sum_slots(d_bias)


linear_gelu.register_fake(_new_hidden)


@linear_gelu_backward.register_fake
def _(d_out: Tensor, out_weight: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    return slopes.new_empty(slopes.shape), slopes.new_empty(slopes.shape[1], dtype=torch.float32)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, out_weight: Tensor) -> Tensor:
        hidden, slopes = linear_gelu(x, weight, bias)
        ctx.save_for_backward(x, weight, out_weight, hidden, slopes)
        return F.linear(hidden, out_weight)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        x, weight, out_weight, hidden, slopes = ctx.saved_tensors
        d_hidden, d_bias = linear_gelu_backward(d_out, out_weight, slopes)
        d_x = d_hidden @ weight
        d_weight = d_hidden.T @ x
        d_out_weight = d_out.T @ hidden
        return d_x, d_weight, d_bias, d_out_weight


def mlp(x: Tensor, weight: Tensor, bias: Tensor, out_weight: Tensor, out_bias: Tensor | None) -> Tensor:
    """Applies both layers with GELU between them, in autocast's precision."""
    half = torch.get_autocast_dtype(x.device.type)
    rows = x.flatten(0, -2).to(half)  # [..., dim] -> [rows, dim]
    out = _Mlp.apply(rows, weight.to(half), bias, out_weight.to(half)).view(x.shape)
    return out if out_bias is None else out + out_bias.to(half)
