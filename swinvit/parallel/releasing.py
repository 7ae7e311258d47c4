"""Letting go of a region's weights between its forward and its backward pass.

Autograd keeps the weights that a product used, or autocast's copies of them, so by the end of a forward pass it would
hold the whole model whatever ZeRO-3 had released. A region therefore computes with copies whose memory is freed after
its forward pass, and filled again when the backward pass reaches it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swinvit.parallel.blocks import dense_weights, regions_of, wrap_forward


def _fill_again(copies: list[tuple[Tensor, Tensor]], gradient: Tensor) -> None:
    while copies:
        copy, weight = copies.pop()
        copy.untyped_storage().resize_(copy.nbytes)
        copy.data.copy_(weight.data)  # through `data`, or autograd would take this for a change to what it saved


def _on_copies(
    weights: dict[nn.Module, Tensor], dtype: torch.dtype, forward: Callable[..., Any], *positional: Any, **named: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*positional, **named)
    copies = [(weight.to(dtype, copy=True), weight) for weight in weights.values()]
    try:
        for layer, (copy, _) in zip(weights, copies):
            vars(layer)["weight"] = copy  # which is found before the parameter of that name
        result = forward(*positional, **named)
    finally:
        for layer in weights:
            del vars(layer)["weight"]
    for copy, _ in copies:
        copy.untyped_storage().resize_(0)
    for output in tree_leaves(result):
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(partial(_fill_again, copies))
    return result


def _release(region: nn.Module, dtype: torch.dtype) -> None:
    wrap_forward(region, lambda forward: partial(_on_copies, dense_weights(region), dtype, forward))


def release_between_passes(module: nn.Module, dtype: torch.dtype) -> None:
    """`dtype` is the one in which dense layers compute."""
    for region in regions_of(module):
        _release(region, dtype)
