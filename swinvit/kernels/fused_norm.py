"""What a pre-norm block does around its attention and MLP, with each residual addition fused into the next norm.

The additions also add the branch's last bias, since its gradient is a sum that their backward pass gets for nothing.
"""

from math import ceil
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from swinvit.kernels import triton_norm
from swinvit.kernels.occupancy import multiprocessors
from swinvit.kernels.triton_sums import sum_slots


class Launch(NamedTuple):
    elements: int  # of a tile
    warps: int
    resident: int = 0  # programs on each multiprocessor, where they stay and take tile after tile
    stages: int = 1


FORWARD = Launch(elements=2048, warps=4)
BACKWARD = Launch(elements=2048, warps=4, resident=3, stages=3)
BACKWARD_REGISTERS = 168  # the most that leaves room for three programs
D_WEIGHT, D_BIAS, D_CHANGE_BIAS = range(3)  # the rows of the backward pass's sums


class Sizes(NamedTuple):
    rows: int
    tokens: int  # the rows of one image
    dim: int
    tile_rows: int
    tile_columns: int

    @classmethod
    def of(cls, x: Tensor, launch: Launch) -> "Sizes":
        dim = x.shape[-1]
        rows = x.numel() // dim
        tile_columns = triton.next_power_of_2(dim)
        tile_rows = max(1, launch.elements // tile_columns)
        return cls(rows, rows // len(x), dim, tile_rows, tile_columns)

    @property
    def tiles(self) -> int:
        return ceil(self.rows / self.tile_rows)


def _new_if(needed: bool, like: Tensor, dtype: torch.dtype) -> Tensor:
    """An operator cannot return None, so an empty tensor stands for it."""
    return like.new_empty(like.shape if needed else 0, dtype=dtype)


def _for_kernel(*tensors: Tensor | None) -> list[Tensor | None]:
    """Makes each contiguous, and turns the empty ones back into None."""
    return [tensor.contiguous() if tensor is not None and tensor.numel() else None for tensor in tensors]


def _new_outputs(
    x: Tensor, change: Tensor | None, change_bias: Tensor | None, factors: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, eps: float, half: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    total = _new_if(change is not None, x, x.dtype)
    normed = _new_if(weight is not None, x, half)
    return total, normed


@torch.library.custom_op("swinvit::add_norm", mutates_args=())
def add_norm(
    x: Tensor, change: Tensor | None, change_bias: Tensor | None, factors: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, eps: float, half: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the sum in x's precision, and its norm in `half`."""
    inputs = x, change, change_bias, factors, weight, bias
    outputs = _new_outputs(*inputs, eps, half)
    sizes = Sizes.of(x, FORWARD)
    triton_norm.norm_forward[(sizes.tiles,)](*_for_kernel(*inputs, *outputs), eps, *sizes, num_warps=FORWARD.warps)
    return outputs


def _new_gradients(
    d_total: Tensor, d_normed: Tensor | None, total: Tensor | None, weight: Tensor | None, factors: Tensor | None,
    eps: float, change_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """x's gradient is d_total where nothing was normalised, and change's is x's unless it is scaled or rounded."""
    differs = change_dtype is not None and (factors is not None or change_dtype != d_total.dtype)
    d_x = _new_if(weight is not None, d_total, d_total.dtype)
    d_change = _new_if(differs, d_total, change_dtype or d_total.dtype)
    return d_x, d_change, d_total.new_empty(3, d_total.shape[-1], dtype=torch.float32)


@torch.library.custom_op("swinvit::add_norm_backward", mutates_args=())
def add_norm_backward(
    d_total: Tensor, d_normed: Tensor | None, total: Tensor | None, weight: Tensor | None, factors: Tensor | None,
    eps: float, change_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = d_total, d_normed, total, weight, factors
    sizes = Sizes.of(d_total, BACKWARD)
    d_x, d_change, sums = _new_gradients(*inputs, eps, change_dtype)
    programs = min(sizes.tiles, BACKWARD.resident * multiprocessors(d_total.device))
    shares = sums.new_empty(programs, *sums.shape)
    triton_norm.norm_backward[(programs,)](
        *_for_kernel(*inputs, d_x, d_change), shares, eps, *sizes, BACKWARD.stages,
        num_warps=BACKWARD.warps, maxnreg=BACKWARD_REGISTERS,
    )  # fmt: skip
    return d_x, d_change, sum_slots(shares)


add_norm.register_fake(_new_outputs)
add_norm_backward.register_fake(_new_gradients)


class _Norm(torch.autograd.Function):
    """Also hands x on, so that its gradient along the residual stream is added in the same pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, half: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        _, normed = add_norm(x, None, None, None, weight, bias, eps, half)
        return x.view_as(x), normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x, _, sums = add_norm_backward(d_total, d_normed, x, weight, None, ctx.eps, None)
        return d_x, sums[D_WEIGHT], sums[D_BIAS], None, None


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, change: Tensor, change_bias: Tensor, factors: Tensor | None,
        weight: Tensor, bias: Tensor, eps: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        total, normed = add_norm(x, change, change_bias, factors, weight, bias, eps, change.dtype)
        ctx.save_for_backward(total, weight, factors)
        ctx.eps = eps
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_normed: Tensor) -> tuple[Tensor | None, ...]:
        total, weight, factors = ctx.saved_tensors
        d_x, d_change, sums = add_norm_backward(d_total, d_normed, total, weight, factors, ctx.eps, d_normed.dtype)
        if not d_change.numel():
            d_change = d_x
        return d_x, d_change, sums[D_CHANGE_BIAS], None, sums[D_WEIGHT], sums[D_BIAS], None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Tensor, change_bias: Tensor, factors: Tensor | None) -> Tensor:
        ctx.save_for_backward(factors)
        ctx.half = change.dtype
        total, _ = add_norm(x, change, change_bias, factors, None, None, 0.0, change.dtype)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor | None, ...]:
        (factors,) = ctx.saved_tensors
        _, d_change, sums = add_norm_backward(d_total, None, None, None, factors, 0.0, ctx.half)
        if not d_change.numel():
            d_change = d_total
        return d_total, d_change, sums[D_CHANGE_BIAS], None


def block(x: Tensor, layers: Any, attention_factors: Tensor | None, mlp_factors: Tensor | None) -> Tensor:
    """`layers` is a `models.layers.Block`, and the factors are drop-path's, one for each image."""
    first: nn.LayerNorm = layers.norm1
    second: nn.LayerNorm = layers.norm2
    x, normed = _Norm.apply(x, first.weight, first.bias, first.eps, torch.get_autocast_dtype(x.device.type))
    change = layers.attn(normed, with_bias=False)
    x, normed = _AddNorm.apply(
        x, change, layers.attn.proj.bias, attention_factors, second.weight, second.bias, second.eps
    )
    change = layers.mlp(normed, with_bias=False)
    return _Add.apply(x, change, layers.mlp.fc2.bias, mlp_factors)
