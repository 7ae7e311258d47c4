"""Shifted-window attention, forward and backward, reading q, k and v where they lie in the feature map.

A program owns one head of one window, for a run of images. It holds all of the window's keys at once, so softmax
needs no running maximum and the backward pass nothing but qkv. The bias gradient is summed over the program's images
into a slot of its own, and the slots are added afterwards: no atomics, and the same bits every time.
"""

import triton
import triton.language as tl

MASKED = tl.constexpr(-100.0)


@triton.jit
def _locate(places, window, H, W, WH, WW, SH, SW):
    """For places in a window: their token in the map, whether they are padding, and their region of the mask."""
    across = tl.cdiv(W, WW)
    y = window // across * WH + places // WW
    x = window % across * WW + places % WW
    real = (places < WH * WW) & (y < H) & (x < W)
    region = 2 * (y >= tl.cdiv(H, WH) * WH - SH).to(tl.int32) + (x >= across * WW - SW).to(tl.int32)
    return (y + SH) % H * W + (x + SW) % W, real, region


@triton.jit
def _logit_bias(bias, queries, keys, query_regions, key_regions, N):
    within = (queries[:, None] < N) & (keys[None, :] < N)
    values = tl.load(bias + queries[:, None] * N + keys[None, :], mask=within, other=0.0)
    values += tl.where(query_regions[:, None] == key_regions[None, :], 0.0, MASKED)
    return tl.where(keys[None, :] < N, values, float("-inf"))


@triton.jit
def _rows(image, tokens, real, stride, channels, D):
    return image + tokens[:, None] * stride + channels[None, :], real[:, None] & (channels[None, :] < D)


@triton.jit
def _load_keys(image, padding, tokens, real, C, channels, D, PADDED: tl.constexpr):
    """Keys or values. Padding is zero before the qkv layer, so here it is that layer's bias."""
    pointers, mask = _rows(image, tokens, real, 3 * C, channels, D)
    values = tl.load(pointers, mask=mask, other=0.0)
    if PADDED:
        values = tl.where(real[:, None], values, tl.load(padding + channels, mask=channels < D, other=0.0)[None, :])
    return values


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _softmax(logits):
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights * (1.0 / tl.sum(weights, 1))[:, None]


@triton.jit
def forward(
    qkv, padding, bias, out, scale, B, RUN,
    H: tl.constexpr, W: tl.constexpr, WH: tl.constexpr, WW: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = WH * WW
    C: tl.constexpr = HEADS * D
    PADDED: tl.constexpr = H % WH + W % WW > 0
    head, window = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    keys, queries, channels = (
        tl.arange(0, KEYS),
        tl.program_id(2) * QUERIES + tl.arange(0, QUERIES),
        tl.arange(0, CHANNELS),
    )
    key_tokens, key_real, key_regions = _locate(keys, window, H, W, WH, WW, SH, SW)
    tokens, real, regions = _locate(queries, window, H, W, WH, WW, SH, SW)
    added = _logit_bias(bias + head * N * N, queries, keys, regions, key_regions, N)
    for number in range(tl.program_id(1) * RUN, tl.minimum(B, (tl.program_id(1) + 1) * RUN)):
        start = tl.cast(number, tl.int64) * (H * W * C)
        image = qkv + 3 * start + head * D
        pointers, mask = _rows(image, tokens, real, 3 * C, channels, D)
        q = tl.load(pointers, mask=mask, other=0.0)
        k = _load_keys(image + C, padding + C + head * D, key_tokens, key_real, C, channels, D, PADDED)
        v = _load_keys(image + 2 * C, padding + 2 * C + head * D, key_tokens, key_real, C, channels, D, PADDED)
        weights = _softmax(_dot(q, tl.trans(k)) * scale + added)
        pointers, mask = _rows(out + start + head * D, tokens, real, C, channels, D)
        tl.store(pointers, _dot(weights.to(v.dtype), v).to(v.dtype), mask=mask)


@triton.jit
def backward(
    qkv, padding, bias, d_out, d_qkv, d_padding, d_bias, scale, B, RUN,
    H: tl.constexpr, W: tl.constexpr, WH: tl.constexpr, WW: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr,
    HEADS: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    N: tl.constexpr = WH * WW
    C: tl.constexpr = HEADS * D
    PADDED: tl.constexpr = H % WH + W % WW > 0
    ONE_TILE: tl.constexpr = QUERIES >= N  # then the bias and its gradient stay in registers
    head, window = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS
    slot = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    keys, channels = tl.arange(0, KEYS), tl.arange(0, CHANNELS)
    key_tokens, key_real, key_regions = _locate(keys, window, H, W, WH, WW, SH, SW)
    if ONE_TILE:
        whole_bias = _logit_bias(bias + head * N * N, keys, keys, key_regions, key_regions, N)
        d_whole_bias = tl.zeros((KEYS, KEYS), tl.float32)
    d_padded_key, d_padded_value = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)

    # Hoisting every address out of this loop would take more registers than there are.
    for number in tl.range(tl.program_id(1) * RUN, tl.minimum(B, (tl.program_id(1) + 1) * RUN), disable_licm=True):
        start = tl.cast(number, tl.int64) * (H * W * C)
        image, d_image = qkv + 3 * start + head * D, d_qkv + 3 * start + head * D
        k = _load_keys(image + C, padding + C + head * D, key_tokens, key_real, C, channels, D, PADDED)
        v = _load_keys(image + 2 * C, padding + 2 * C + head * D, key_tokens, key_real, C, channels, D, PADDED)
        dk, dv = tl.zeros((KEYS, CHANNELS), tl.float32), tl.zeros((KEYS, CHANNELS), tl.float32)
        for first in range(0, N, QUERIES):
            queries = first + tl.arange(0, QUERIES)
            tokens, real, regions = _locate(queries, window, H, W, WH, WW, SH, SW)
            pointers, mask = _rows(image, tokens, real, 3 * C, channels, D)
            q = tl.load(pointers, mask=mask, other=0.0)
            pointers, mask = _rows(d_out + start + head * D, tokens, real, C, channels, D)
            do = tl.load(pointers, mask=mask, other=0.0)
            added = whole_bias if ONE_TILE else _logit_bias(bias + head * N * N, queries, keys, regions, key_regions, N)
            weights = _softmax(_dot(q, tl.trans(k)) * scale + added)
            d_weights = _dot(do, tl.trans(v))
            d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
            if ONE_TILE:
                d_whole_bias += d_logits
            else:
                own, within = _rows(d_bias + slot * N * N, queries, queries < N, N, keys, N)
                tl.store(own, tl.load(own, mask=within, other=0.0) + d_logits, mask=within)
                tl.debug_barrier()
            d_products, rounded = (d_logits * scale).to(k.dtype), weights.to(v.dtype)
            pointers, mask = _rows(d_image, tokens, real, 3 * C, channels, D)
            tl.store(pointers, _dot(d_products, k).to(k.dtype), mask=mask)
            dk += _dot(tl.trans(d_products), q)
            dv += _dot(tl.trans(rounded), do)
        pointers, mask = _rows(d_image, key_tokens, key_real, 3 * C, channels, D)
        tl.store(pointers + C, dk.to(k.dtype), mask=mask)
        tl.store(pointers + 2 * C, dv.to(k.dtype), mask=mask)
        if PADDED:
            d_padded_key += tl.sum(tl.where(key_real[:, None], 0.0, dk), 0)
            d_padded_value += tl.sum(tl.where(key_real[:, None], 0.0, dv), 0)

    if ONE_TILE:
        own, within = _rows(d_bias + slot * N * N, keys, keys < N, N, keys, N)
        tl.store(own, d_whole_bias, mask=within)
    if PADDED:
        tl.store(d_padding + (3 * slot + 1) * D + channels, d_padded_key, mask=channels < D)
        tl.store(d_padding + (3 * slot + 2) * D + channels, d_padded_value, mask=channels < D)
