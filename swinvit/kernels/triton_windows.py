"""Attention within windows that fit one tile, reading q, k and v where they lie in the feature map.

A program owns one head of one window, for a run of images, and keeps the bias and its gradient in registers. Each
program's sums go to a slot of its own, and the slots are added afterwards: no atomics, and the same bits every time.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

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
def _window(bias, G: tl.constexpr, TILE: tl.constexpr):
    """This program's head, its window's tokens, which of those are real, and what is added to their logits."""
    head = tl.program_id(0) % G.heads
    places = tl.arange(0, TILE)
    tokens, real, regions = locate(places, tl.program_id(0) // G.heads, G)
    added = logit_bias(bias, head, places[:, None], places[None, :], regions[:, None], regions[None, :], G)
    return head, tokens, real, added


@triton.jit
def _exponentials(q, k, scale, added):
    """Softmax's numerators, and one over its denominators."""
    logits = dot(q, tl.trans(k)) * (scale * LOG2_E) + added
    numerators = tl.exp2(logits - tl.max(logits, 1)[:, None])
    return numerators, 1.0 / tl.sum(numerators, 1)[:, None]


@triton.jit(do_not_specialize=["images", "run"])
def window_forward(qkv, qkv_bias, bias, out, scale, images, run, G: tl.constexpr, TILE: tl.constexpr):
    head, tokens, real, added = _window(bias, G, TILE)
    first = tl.program_id(1) * run
    for image in range(first, tl.minimum(images, first + run)):
        q = load_rows(qkv + head_start(image, head, 3, G), tokens, real, 3, G)
        k, v = load_keys_and_values(qkv, qkv_bias, image, head, tokens, real, G)
        numerators, norm = _exponentials(q, k, scale, added)
        attended = dot(numerators.to(v.dtype), v) * norm
        store_rows(out + head_start(image, head, 1, G), attended, tokens, real, 1, G)


@triton.jit(do_not_specialize=["images", "run"])
def window_backward(
    qkv, qkv_bias, bias, d_out, d_qkv, d_qkv_bias, d_bias, scale, images, run, G: tl.constexpr, TILE: tl.constexpr
):
    head, tokens, real, added = _window(bias, G, TILE)
    d_logits_sum = tl.zeros((TILE, TILE), tl.float32)
    dq_sum = zero_rows(TILE, G)
    dv_sum = zero_rows(TILE, G)
    # Before Hopper a product's operands lie in registers, and loading ahead as well would spill them.
    STAGES: tl.constexpr = None if cuda_capability_geq(9) else 1
    first = tl.program_id(1) * run
    for image in tl.range(first, tl.minimum(images, first + run), num_stages=STAGES):
        q = load_rows(qkv + head_start(image, head, 3, G), tokens, real, 3, G)
        k, v = load_keys_and_values(qkv, qkv_bias, image, head, tokens, real, G)
        do = load_rows(d_out + head_start(image, head, 1, G), tokens, real, 1, G)
        d_start = d_qkv + head_start(image, head, 3, G)

        numerators, norm = _exponentials(q, k, scale, added)
        weights = numerators * norm
        dv = dot(tl.trans(weights.to(v.dtype)), do)
        dv_sum += dv
        store_rows(d_start + 2 * G.dim, dv, tokens, real, 3, G)

        d_weights = dot(do, tl.trans(v))
        d_logits = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None])
        d_logits_sum += d_logits
        d_products = (d_logits * scale).to(k.dtype)
        dq = dot(d_products, k)
        dq_sum += dq
        store_rows(d_start, dq, tokens, real, 3, G)
        store_rows(d_start + G.dim, dot(tl.trans(d_products), q), tokens, real, 3, G)

    slot = (tl.program_id(1) * G.windows + tl.program_id(0) // G.heads).to(tl.int64)
    store_layer_bias_gradient(d_qkv_bias + slot * 3 * G.dim, head, dq_sum, dv_sum, G)
    if bias is not None:
        queries, keys = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
        pointers = d_bias + (slot * G.heads + head) * G.places * G.places + queries * G.places + keys
        tl.store(pointers, d_logits_sum, mask=(queries < G.places) & (keys < G.places))
