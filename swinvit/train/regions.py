"""What is done to each block from outside: activation checkpointing and compilation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from swinvit.models.encoder import Encoder
from swinvit.models.layers import PatchEmbedding, Region, blocks_of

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


def _recomputed(forward: Callable[..., Any], selective: bool) -> Callable[..., Any]:
    options: dict[str, Any] = {"context_fn": _keep_products} if selective else {}

    def run(*inputs: Any, **named: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, **options, **named)

    return run


def checkpoint_blocks(model: nn.Module, every: int | str) -> None:
    """Replaces `forward` on the blocks themselves, so that parameters keep their names."""
    for number, block in enumerate(blocks_of(model)):
        if every == "selective" or (every and number % int(every) == 0):
            block.forward = _recomputed(block.forward, every == "selective")  # type: ignore[method-assign]


def compile_blocks(model: nn.Module, backend: Any = "inductor", embedding: bool = True) -> None:
    """Like blocks share a graph, so this takes the time of a few blocks, once for each input size."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = MAX_GRAPHS
    torch._dynamo.config.optimize_ddp = False  # it would cut each block's graph at DDP's bucket boundaries
    for part in model.modules():
        if isinstance(part, Encoder):
            part.skips_dropped = False
        elif isinstance(part, Region) or (embedding and isinstance(part, PatchEmbedding)):
            part.forward = torch.compile(part.forward, fullgraph=True, dynamic=False, backend=backend)  # type: ignore[method-assign]
