"""The Triton attention kernels as the operator `swinvit::window_attention`, so that autograd and compile know them.

A ViT's tokens are a map of one row, in one window, with no bias. The launch settings were measured on an H100.
"""

from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swinvit.kernels import triton_large_windows, triton_windows
from swinvit.kernels.triton_places import Geometry, tile_side
from swinvit.kernels.triton_sums import sum_slots

MIN_RUN = 4  # images a program, over which it spreads the cost of the bias
# The backward pass has registers for all of a window up to Swin's 8 by 8.
MAX_TILE_PLACES = 64
MAX_TILE_HEAD_DIM = 32


class Launch(NamedTuple):
    warps: int
    stages: int
    programs: int = 0  # the most to start, where each takes a run of images
    own: int = 0  # a large window's places that a program owns
    step: int = 0  # and those that it visits at a time
    registers: int | None = None

    def options(self, dtype: torch.dtype) -> dict[str, int | None]:
        if dtype == torch.float32:  # with no tensor cores, a product holds its operands in registers
            return {"num_warps": 8, "num_stages": 1}
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def run_length(self, images: int, programs_a_run: int) -> int:
        runs = max(1, self.programs // programs_a_run)
        return max(MIN_RUN, ceil(images / runs))


FORWARD = Launch(warps=4, stages=3, programs=5280)
BACKWARD = Launch(warps=4, stages=3, programs=1056)
# Small tiles waste less of a window of 12, which has 144 places.
LARGE_FORWARD = Launch(warps=1, stages=3, own=32, step=16)
LARGE_BACKWARD = Launch(warps=1, stages=3, own=16, step=16)
LARGE_BIAS_BACKWARD = Launch(warps=4, stages=4, programs=2112, own=64, step=32)
UNBIASED_FORWARD = Launch(warps=4, stages=3, own=64, step=32)
UNBIASED_BACKWARD = Launch(warps=4, stages=3, own=64, step=32, registers=168)


class Inputs(NamedTuple):
    qkv: Tensor
    qkv_bias: Tensor
    bias: Tensor | None

    def contiguous(self) -> "Inputs":
        bias = None if self.bias is None else self.bias.contiguous()
        return Inputs(self.qkv.contiguous(), self.qkv_bias.contiguous(), bias)


class Gradients(NamedTuple):
    """Those of the biases come in slots along the first axis, one for each program that had a share."""

    qkv: Tensor
    qkv_bias: Tensor
    bias: Tensor


def geometry_of(qkv: Tensor, heads: int, window: list[int], shift: list[int]) -> Geometry:
    _, height, width, channels = qkv.shape
    head_dim = channels // 3 // heads
    return Geometry(height, width, window[0], window[1], shift[0], shift[1], heads, head_dim)


def _fits_one_tile(geometry: Geometry) -> bool:
    return geometry.places <= MAX_TILE_PLACES and geometry.head_dim <= MAX_TILE_HEAD_DIM


def _new_outputs(qkv: Tensor, geometry: Geometry) -> tuple[Tensor, Tensor]:
    queries = 0 if _fits_one_tile(geometry) else geometry.places
    log_sums = qkv.new_empty(len(qkv), geometry.windows, geometry.heads, queries, dtype=torch.float32)
    return qkv.new_empty(*qkv.shape[:3], geometry.dim), log_sums


def _new_gradients(inputs: Inputs, geometry: Geometry, qkv_bias_slots: int, bias_slots: int) -> Gradients:
    qkv = inputs.qkv
    places = 0 if inputs.bias is None else geometry.places
    return Gradients(
        qkv.new_empty(qkv.shape),
        qkv.new_empty(qkv_bias_slots, 3 * geometry.dim, dtype=torch.float32),
        qkv.new_empty(bias_slots, geometry.heads, places, places, dtype=torch.float32),
    )


@torch.library.custom_op("swinvit::window_attention", mutates_args=())
def window_attention(
    qkv: Tensor, qkv_bias: Tensor, bias: Tensor | None, heads: int, window: list[int], shift: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """[B, H, W, 3C] -> [B, H, W, C], and what the backward pass needs. `bias` is fp32 [heads, N, N].

    `qkv_bias` is the bias that the qkv layer has already added, and so the qkv of a padded place. It gets its whole
    gradient from here, which saves a pass over qkv's. The layer must therefore add it detached.
    """
    geometry = geometry_of(qkv, heads, window, shift)
    inputs = Inputs(qkv, qkv_bias, bias).contiguous()
    out, log_sums = _new_outputs(qkv, geometry)
    images = len(qkv)
    units = geometry.windows * heads  # a unit is one head in one window
    if _fits_one_tile(geometry):
        run = FORWARD.run_length(images, units)
        triton_windows.window_forward[units, ceil(images / run)](
            *inputs, out, scale, images, run, geometry, tile_side(geometry.places), **FORWARD.options(qkv.dtype)
        )
    else:
        launch = UNBIASED_FORWARD if bias is None else LARGE_FORWARD
        triton_large_windows.large_window_forward[units * ceil(geometry.places / launch.own), images](
            *inputs, out, log_sums, scale, geometry, launch.own, launch.step, **launch.options(qkv.dtype)
        )
    return out, log_sums


def _small_backward(inputs: Inputs, d_out: Tensor, geometry: Geometry, scale: float) -> Gradients:
    images = len(d_out)
    units = geometry.windows * geometry.heads
    run = BACKWARD.run_length(images, units)
    runs = ceil(images / run)
    gradients = _new_gradients(inputs, geometry, runs * geometry.windows, runs * geometry.windows)
    triton_windows.window_backward[units, runs](
        *inputs, d_out, *gradients, scale, images, run, geometry, tile_side(geometry.places),
        **BACKWARD.options(d_out.dtype),
    )  # fmt: skip
    return gradients


def _large_backward(
    inputs: Inputs, d_out: Tensor, out: Tensor, log_sums: Tensor, geometry: Geometry, scale: float
) -> Gradients:
    images = len(d_out)
    units = geometry.windows * geometry.heads
    launch = UNBIASED_BACKWARD if inputs.bias is None else LARGE_BACKWARD
    for_bias = LARGE_BIAS_BACKWARD
    tiles = ceil(geometry.places / launch.own)
    bias_rows = ceil(geometry.places / for_bias.own)
    bias_columns = ceil(geometry.places / for_bias.step)
    run = for_bias.run_length(images, units * bias_rows * bias_columns)
    runs = ceil(images / run)
    gradients = _new_gradients(inputs, geometry, images * geometry.windows * tiles, runs * geometry.windows)

    deltas = torch.empty_like(log_sums)
    triton_large_windows.delta[units * bias_rows, images](out, d_out, deltas, geometry, for_bias.own)
    triton_large_windows.large_window_backward[units * tiles, images](
        *inputs, d_out, log_sums, deltas, gradients.qkv, gradients.qkv_bias, scale, geometry, launch.own, launch.step,
        **launch.options(d_out.dtype),
    )  # fmt: skip
    if inputs.bias is not None:
        triton_large_windows.bias_backward[units * bias_rows, runs, bias_columns](
            *inputs, d_out, log_sums, deltas, gradients.bias, scale, images, run, geometry, for_bias.own, for_bias.step,
            **for_bias.options(d_out.dtype),
        )  # fmt: skip
    return gradients


@torch.library.custom_op("swinvit::window_attention_backward", mutates_args=())
def window_attention_backward(
    d_out: Tensor, qkv: Tensor, qkv_bias: Tensor, bias: Tensor | None, out: Tensor, log_sums: Tensor,
    heads: int, window: list[int], shift: list[int], scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    geometry = geometry_of(qkv, heads, window, shift)
    inputs = Inputs(qkv, qkv_bias, bias).contiguous()
    if _fits_one_tile(geometry):
        gradients = _small_backward(inputs, d_out.contiguous(), geometry, scale)
    else:
        gradients = _large_backward(inputs, d_out.contiguous(), out, log_sums, geometry, scale)
    return gradients.qkv, sum_slots(gradients.qkv_bias), sum_slots(gradients.bias)


@window_attention.register_fake
def _(
    qkv: Tensor, qkv_bias: Tensor, bias: Tensor | None, heads: int, window: list[int], shift: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    return _new_outputs(qkv, geometry_of(qkv, heads, window, shift))


@window_attention_backward.register_fake
def _(
    d_out: Tensor,
    qkv: Tensor,
    qkv_bias: Tensor,
    bias: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    heads: int,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    d_bias = log_sums.new_empty((heads, 0, 0) if bias is None else bias.shape)
    return qkv.new_empty(qkv.shape), log_sums.new_empty(qkv_bias.shape), d_bias


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    qkv, qkv_bias, bias, heads, window, shift, scale = inputs
    out, log_sums = output
    ctx.save_for_backward(qkv, qkv_bias, bias, out, log_sums)
    ctx.settings = heads, window, shift, scale
    ctx.mark_non_differentiable(log_sums)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
    qkv, qkv_bias, bias, out, log_sums = ctx.saved_tensors
    d_qkv, d_qkv_bias, d_bias = window_attention_backward(d_out, qkv, qkv_bias, bias, out, log_sums, *ctx.settings)
    if bias is None:
        d_bias = None
    return d_qkv, d_qkv_bias, d_bias, None, None, None, None


window_attention.register_autograd(_gradients, setup_context=_remember)
