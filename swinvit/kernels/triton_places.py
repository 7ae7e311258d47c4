"""What the attention kernels share: finding a window's tokens in the feature map, and the bias of their logits.

A *place* is a position within a window, counted row by row. Logits are kept in base 2, for the GPU's `exp2`.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from swinvit.kernels import windows

MASKED = tl.constexpr(windows.MASKED)
LOG2_E = tl.constexpr(1.4426950408889634)


@dataclass(frozen=True)
class Geometry:
    """The sizes that a kernel is compiled for. The kernels call it G."""

    height: int
    width: int
    window_height: int
    window_width: int
    shift_down: int
    shift_right: int
    heads: int
    head_dim: int

    @property
    def places(self) -> int:
        return self.window_height * self.window_width

    @property
    def windows_down(self) -> int:
        return math.ceil(self.height / self.window_height)

    @property
    def windows_across(self) -> int:
        return math.ceil(self.width / self.window_width)

    @property
    def windows(self) -> int:
        return self.windows_down * self.windows_across

    @property
    def padded(self) -> bool:
        return self.windows * self.places > self.height * self.width

    @property
    def dim(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """A head's width, rounded up to one that a tile can have."""
        return tile_side(self.head_dim)


def tile_side(length: int) -> int:
    return max(16, triton.next_power_of_2(length))


@triton.jit
def locate(places, window, G: tl.constexpr):
    """For places in a window: their token in the map, whether they are real and not padding, and their mask region."""
    y = window // G.windows_across * G.window_height + places // G.window_width
    x = window % G.windows_across * G.window_width + places % G.window_width
    real = places < G.places
    if G.padded:
        real = real & (y < G.height) & (x < G.width)
    if G.shift_down + G.shift_right > 0:
        wraps_down = y >= G.windows_down * G.window_height - G.shift_down
        wraps_right = x >= G.windows_across * G.window_width - G.shift_right
        regions = 2 * wraps_down.to(tl.int32) + wraps_right.to(tl.int32)
        y = (y + G.shift_down) % G.height
        x = (x + G.shift_right) % G.width
    else:
        regions = tl.zeros_like(places)
    tokens = places if G.windows == 1 else y * G.width + x
    return tokens, real, regions


@triton.jit
def logit_bias(bias, head, queries, keys, query_regions, key_regions, G: tl.constexpr):
    """What is added to the logits. One of `queries` and `keys` is a column, and the other a row."""
    added = tl.where(keys < G.places, 0.0, float("-inf"))
    if bias is not None:
        within = (queries < G.places) & (keys < G.places)
        added += tl.load(bias + (head * G.places + queries) * G.places + keys, mask=within, other=0.0) * LOG2_E
    if G.shift_down + G.shift_right > 0:
        added += tl.where(query_regions == key_regions, 0.0, MASKED * LOG2_E)
    return added


@triton.jit
def head_start(image, head, PARTS: tl.constexpr, G: tl.constexpr):
    """Where a head of an image begins, in a map whose tokens hold PARTS vectors: 3 for qkv, and 1 for the output."""
    return tl.cast(image, tl.int64) * (G.height * G.width * G.dim * PARTS) + head * G.head_dim


@triton.jit
def zero_rows(ROWS: tl.constexpr, G: tl.constexpr):
    CHANNELS: tl.constexpr = G.channels
    return tl.zeros((ROWS, CHANNELS), tl.float32)


@triton.jit
def _rows(start, tokens, real, PARTS: tl.constexpr, G: tl.constexpr):
    channels = tl.arange(0, G.channels)[None, :]
    return start + (tokens[:, None] * (PARTS * G.dim) + channels), real[:, None] & (channels < G.head_dim)


@triton.jit
def load_rows(start, tokens, real, PARTS: tl.constexpr, G: tl.constexpr):
    pointers, mask = _rows(start, tokens, real, PARTS, G)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(start, values, tokens, real, PARTS: tl.constexpr, G: tl.constexpr):
    pointers, mask = _rows(start, tokens, real, PARTS, G)
    tl.store(pointers, values.to(start.dtype.element_ty), mask=mask)


@triton.jit
def _load_keys(start, layer_bias, tokens, real, G: tl.constexpr):
    """Keys or values. Padding is zero before the qkv layer, so here it is that layer's bias."""
    values = load_rows(start, tokens, real, 3, G)
    if G.padded:
        channels = tl.arange(0, G.channels)
        padding = tl.load(layer_bias + channels, mask=channels < G.head_dim, other=0.0)
        values = tl.where(real[:, None], values, padding.to(values.dtype)[None, :])
    return values


@triton.jit
def load_keys_and_values(qkv, qkv_bias, image, head, tokens, real, G: tl.constexpr):
    start = qkv + head_start(image, head, 3, G)
    own_bias = qkv_bias + head * G.head_dim
    k = _load_keys(start + G.dim, own_bias + G.dim, tokens, real, G)
    v = _load_keys(start + 2 * G.dim, own_bias + 2 * G.dim, tokens, real, G)
    return k, v


@triton.jit
def store_layer_bias_gradient(slot, head, dq, dv, G: tl.constexpr):
    """A program's share of the qkv layer's bias gradient. That of the keys is zero: softmax ignores a constant."""
    channels = tl.arange(0, G.channels)
    pointers = slot + head * G.head_dim + channels
    tl.store(pointers, tl.sum(dq, 0), mask=channels < G.head_dim)
    tl.store(pointers + G.dim, 0.0, mask=channels < G.head_dim)
    tl.store(pointers + 2 * G.dim, tl.sum(dv, 0), mask=channels < G.head_dim)


@triton.jit
def dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")
