"""What is done to each block from outside: activation checkpointing and compilation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from swinvit.models.encoder import Encoder
from swinvit.models.layers import PatchEmbedding, Region

MAX_GRAPHS = 256  # Swin has eight kinds of block, times the image sizes and micro-batch sizes of a run
_PRODUCTS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]
_keep_products = partial(create_selective_checkpoint_contexts, _PRODUCTS)


def wrap_forward(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """On the module itself, and not by a module around it, so that its weights keep their names."""
    vars(module)["forward"] = wrap(module.forward)


def dense_weights(module: nn.Module) -> dict[nn.Module, Tensor]:
    """By their layers. Autocast rounds these before it uses them."""
    weights: dict[nn.Module, Tensor] = {}
    for layer in module.modules():
        own = dict(layer.named_parameters(recurse=False))
        if isinstance(layer, nn.Linear | nn.Conv2d) and "weight" in own:
            weights[layer] = own["weight"]
    return weights


def encoders_in(module: nn.Module) -> list[Encoder]:
    return [part for part in module.modules() if isinstance(part, Encoder)]


def regions_of(module: nn.Module) -> list[nn.Module]:
    """The outermost parts that are compiled as one graph, and whose weights ZeRO-3 gathers together."""
    blocks = {block for encoder in encoders_in(module) for block in encoder.all_blocks()}

    def within(part: nn.Module) -> list[nn.Module]:
        if isinstance(part, Region) or part in blocks:
            return [part]
        return [region for child in part.children() for region in within(child)]

    return within(module)


def largest_region(module: nn.Module) -> int:
    """In elements."""
    return max((sum(weight.numel() for weight in region.parameters()) for region in regions_of(module)), default=0)


def _recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"context_fn": _keep_products} if selective else {}
    return partial(checkpoint, forward, use_reentrant=False, **options)


def checkpoint_blocks(blocks: list[nn.Module], every: int | str) -> None:
    if not every:
        return
    is_selective = every == "selective"
    for block in blocks if is_selective else blocks[:: int(every)]:
        wrap_forward(block, partial(_recomputed, selective=is_selective))


def compile_blocks(module: nn.Module, backend: Any = "inductor", embedding: bool = True, whole: bool = True) -> None:
    """Like blocks share a graph, so this takes the time of a few blocks, once for each input size.

    With `whole`, a block that does not compile as one graph is an error.
    """
    torch._dynamo.config.recompile_limit = MAX_GRAPHS
    torch._dynamo.config.accumulated_recompile_limit = MAX_GRAPHS
    torch._dynamo.config.optimize_ddp = False  # it would cut each block's graph at DDP's bucket boundaries
    for encoder in encoders_in(module):
        encoder.skips_dropped = False
    embeddings = [part for part in module.modules() if isinstance(part, PatchEmbedding)] if embedding else []
    for part in [*embeddings, *regions_of(module)]:
        wrap_forward(part, partial(torch.compile, fullgraph=whole, dynamic=False, backend=backend))
