"""Attention within windows of several tiles, by FlashAttention's method (Dao, 2023), with no atomics.

A program owns OWN places of one head of one window, and walks over all of the window's places, STEP at a time.
The forward pass leaves the logarithm of each query's softmax denominator, from which any tile of weights can be had.
"""

import triton
import triton.language as tl

from swinvit.kernels.triton_places import (
    LOG2_E,
    dot,
    head_start,
    load_keys_and_values,
    load_rows,
    locate,
    logit_bias,
    store_layer_bias_gradient,
    store_rows,
    zero_rows,
)


@triton.jit
def _own_places(G: tl.constexpr, OWN: tl.constexpr):
    """This program's head, window and places. Neighbours share a head, so they find its keys in the cache."""
    tiles = tl.cdiv(G.places, OWN)
    unit = tl.program_id(0) // tiles
    return unit % G.heads, unit // G.heads, tl.program_id(0) % tiles * OWN + tl.arange(0, OWN)


@triton.jit
def _statistics(image, window, head, G: tl.constexpr):
    """Where a head's values begin, in a tensor [images, windows, heads, places] that has one for each query."""
    return ((tl.cast(image, tl.int64) * G.windows + window) * G.heads + head) * G.places


@triton.jit
def _queries(qkv, d_out, image, head, tokens, real, G: tl.constexpr):
    q = load_rows(qkv + head_start(image, head, 3, G), tokens, real, 3, G)
    do = load_rows(d_out + head_start(image, head, 1, G), tokens, real, 1, G)
    return q, do


@triton.jit
def _load_statistics(log_sums, deltas, start, queries, G: tl.constexpr):
    within = queries < G.places
    log_sum = tl.load(log_sums + start + queries, mask=within, other=0.0)
    delta = tl.load(deltas + start + queries, mask=within, other=0.0)
    return log_sum, delta


@triton.jit
def large_window_forward(
    qkv, qkv_bias, bias, out, log_sums, scale, G: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr
):
    image = tl.program_id(1)
    head, window, queries = _own_places(G, OWN)
    tokens, real, regions = locate(queries, window, G)
    q = load_rows(qkv + head_start(image, head, 3, G), tokens, real, 3, G)
    largest = tl.full((OWN,), float("-inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    attended = zero_rows(OWN, G)
    for first in range(0, G.places, STEP):
        keys = first + tl.arange(0, STEP)
        key_tokens, key_real, key_regions = locate(keys, window, G)
        k, v = load_keys_and_values(qkv, qkv_bias, image, head, key_tokens, key_real, G)
        added = logit_bias(bias, head, queries[:, None], keys[None, :], regions[:, None], key_regions[None, :], G)
        logits = dot(q, tl.trans(k)) * (scale * LOG2_E) + added
        new_largest = tl.maximum(largest, tl.max(logits, 1))
        fading = tl.exp2(largest - new_largest)
        numerators = tl.exp2(logits - new_largest[:, None])
        total = total * fading + tl.sum(numerators, 1)
        attended = dot(numerators.to(v.dtype), v, attended * fading[:, None])
        largest = new_largest
    store_rows(out + head_start(image, head, 1, G), attended * (1.0 / total)[:, None], tokens, real, 1, G)
    tl.store(log_sums + _statistics(image, window, head, G) + queries, largest + tl.log2(total), queries < G.places)


@triton.jit
def delta(out, d_out, deltas, G: tl.constexpr, OWN: tl.constexpr):
    """For each query, the mean of its weights' gradients under those weights, which is out . d_out."""
    image = tl.program_id(1)
    head, window, queries = _own_places(G, OWN)
    tokens, real, _ = locate(queries, window, G)
    start = head_start(image, head, 1, G)
    attended = load_rows(out + start, tokens, real, 1, G).to(tl.float32)
    do = load_rows(d_out + start, tokens, real, 1, G).to(tl.float32)
    tl.store(deltas + _statistics(image, window, head, G) + queries, tl.sum(attended * do, 1), queries < G.places)


@triton.jit
def _gradients(q_or_k, k_or_q, do_or_v, v_or_do, scale, added, log_sum, delta):
    """A tile of weights and of their logits' gradients, with queries or with keys along its rows."""
    weights = tl.exp2(dot(q_or_k, tl.trans(k_or_q)) * (scale * LOG2_E) + (added - log_sum))
    return weights, weights * (dot(do_or_v, tl.trans(v_or_do)) - delta)


@triton.jit
def large_window_backward(
    qkv, qkv_bias, bias, d_out, log_sums, deltas, d_qkv, d_qkv_bias, scale,
    G: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    image = tl.program_id(1)
    head, window, own = _own_places(G, OWN)
    tokens, real, regions = locate(own, window, G)
    statistics = _statistics(image, window, head, G)
    d_start = d_qkv + head_start(image, head, 3, G)

    # Its own places as keys, seen from every query.
    k, v = load_keys_and_values(qkv, qkv_bias, image, head, tokens, real, G)
    dk = zero_rows(OWN, G)
    dv = zero_rows(OWN, G)
    for first in range(0, G.places, STEP):
        queries = first + tl.arange(0, STEP)
        query_tokens, query_real, query_regions = locate(queries, window, G)
        q, do = _queries(qkv, d_out, image, head, query_tokens, query_real, G)
        log_sum, delta = _load_statistics(log_sums, deltas, statistics, queries, G)
        added = logit_bias(bias, head, queries[None, :], own[:, None], query_regions[None, :], regions[:, None], G)
        weights, d_logits = _gradients(k, q, v, do, scale, added, log_sum[None, :], delta[None, :])
        dv = dot(weights.to(do.dtype), do, dv)
        dk = dot(d_logits.to(q.dtype), q, dk)
    store_rows(d_start + G.dim, dk * scale, tokens, real, 3, G)
    store_rows(d_start + 2 * G.dim, dv, tokens, real, 3, G)

    # Its own places as queries, looking at every key.
    own_q, own_do = _queries(qkv, d_out, image, head, tokens, real, G)
    own_log_sum, own_delta = _load_statistics(log_sums, deltas, statistics, own, G)
    dq = zero_rows(OWN, G)
    for first in range(0, G.places, STEP):
        keys = first + tl.arange(0, STEP)
        key_tokens, key_real, key_regions = locate(keys, window, G)
        other_k, other_v = load_keys_and_values(qkv, qkv_bias, image, head, key_tokens, key_real, G)
        added = logit_bias(bias, head, own[:, None], keys[None, :], regions[:, None], key_regions[None, :], G)
        _, d_logits = _gradients(
            own_q, other_k, own_do, other_v, scale, added, own_log_sum[:, None], own_delta[:, None]
        )
        dq = dot(d_logits.to(other_k.dtype), other_k, dq)
    dq *= scale
    store_rows(d_start, dq, tokens, real, 3, G)

    tiles = tl.cdiv(G.places, OWN)
    slot = (tl.cast(image, tl.int64) * G.windows + window) * tiles + tl.program_id(0) % tiles
    store_layer_bias_gradient(d_qkv_bias + slot * 3 * G.dim, head, dq, dv, G)


@triton.jit(do_not_specialize=["images", "run"])
def bias_backward(
    qkv, qkv_bias, bias, d_out, log_sums, deltas, d_bias, scale, images, run,
    G: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A program sums one tile of the logits' gradients over a run of images, in registers, into a slot of its own."""
    head, window, queries = _own_places(G, OWN)
    keys = tl.program_id(2) * STEP + tl.arange(0, STEP)
    tokens, real, regions = locate(queries, window, G)
    key_tokens, key_real, key_regions = locate(keys, window, G)
    added = logit_bias(bias, head, queries[:, None], keys[None, :], regions[:, None], key_regions[None, :], G)
    total = tl.zeros((OWN, STEP), tl.float32)
    first = tl.program_id(1) * run
    for image in range(first, tl.minimum(images, first + run)):
        q, do = _queries(qkv, d_out, image, head, tokens, real, G)
        k, v = load_keys_and_values(qkv, qkv_bias, image, head, key_tokens, key_real, G)
        log_sum, delta = _load_statistics(log_sums, deltas, _statistics(image, window, head, G), queries, G)
        _, d_logits = _gradients(q, k, do, v, scale, added, log_sum[:, None], delta[:, None])
        total += d_logits
    slot = (tl.program_id(1) * G.windows + window).to(tl.int64)
    pointers = d_bias + (slot * G.heads + head) * G.places * G.places + queries[:, None] * G.places + keys[None, :]
    tl.store(pointers, total, mask=(queries[:, None] < G.places) & (keys[None, :] < G.places))
