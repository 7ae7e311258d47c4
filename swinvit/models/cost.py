"""What a model costs for one image, worked out from its architecture."""

from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from swinvit.models.catalog import build
from swinvit.models.encoder import EncoderConfig
from swinvit.models.swin import SwinConfig
from swinvit.models.vit import ViTConfig

TRAINING_FLOP_PER_MAC = 6  # two forward, four backward


class BlockShape(NamedTuple):
    tokens: int
    dim: int
    heads: int
    context: int  # tokens that each one attends to


def block_shapes(config: EncoderConfig, image_size: int, patch_drop: float = 0.0) -> list[BlockShape]:
    if isinstance(config, ViTConfig):
        tokens = config.kept_patches(image_size, patch_drop) + (config.pool == "token")
        return [BlockShape(tokens, config.dim, config.heads, tokens)] * config.depth
    shapes = []
    if isinstance(config, SwinConfig):
        for stage, (depth, heads) in enumerate(zip(config.depth, config.heads)):
            side = config.side(stage, image_size)
            shapes += [BlockShape(side**2, config.dim << stage, heads, min(side, config.window) ** 2)] * depth
    return shapes


def macs(config: EncoderConfig, image_size: int, patch_drop: float = 0.0) -> int:
    """Multiply-adds of a forward pass, by the convention of published tables: every token through every block."""
    if not isinstance(config, ViTConfig | SwinConfig):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            build(config).eval()(torch.empty(2, 3, image_size, image_size))
        return counter.get_total_flops() // 4
    shapes = block_shapes(config, image_size, patch_drop)
    total = sum(n * dim * ((4 + 2 * config.mlp_ratio) * dim + 2 * context) for n, dim, _, context in shapes)
    total += sum(now.tokens * now.dim**2 * 2 for before, now in zip(shapes, shapes[1:]) if now.dim != before.dim)
    return int(total) + 3 * image_size**2 * config.dim + shapes[-1].dim * config.num_classes


def activation_bytes(
    config: EncoderConfig,
    image_size: int,
    half: bool,
    checkpointing: int | str = 0,
    fused_windows: bool = False,
    half_residual: bool = False,
) -> int:
    """The most that one image's activations and their gradients take at any point of a step."""
    size, residual = 2 if half else 4, 2 if half_residual else 4
    if not isinstance(config, ViTConfig | SwinConfig):
        return macs(config, image_size) // 100 * size  # about right for ResNets
    shapes, kept, peak = block_shapes(config, image_size), 0.0, 0.0
    for index, (tokens, dim, heads, context) in enumerate(shapes):
        values = tokens * dim
        if index and dim != shapes[index - 1].dim:
            kept += 2 * values * (residual + size)  # merging patches keeps its norm's input and output
        # The inputs of both norms; their outputs, q, k, v and attention's output; the MLP's hidden layer twice.
        whole = values * (2 * residual + size * (6 + 2 * config.mlp_ratio))
        if isinstance(config, SwinConfig) and not fused_windows:
            whole += tokens * size * (heads * context + dim)
        if isinstance(config, ViTConfig) and config.pool == "token" and index == len(shapes) - 1:
            whole = values * (residual + 4 * size)  # only the class token goes on past its attention
        gradients = values * (residual + size * (1 + config.mlp_ratio))
        peak = max(peak, kept + whole + gradients)  # as the backward pass goes through this block
        if checkpointing == "selective":
            kept += min(whole, values * (residual + size * (6 + config.mlp_ratio)))
        elif checkpointing and index % int(checkpointing) == 0:
            kept += values * residual
        else:
            kept += whole
    return int(peak) + 3 * image_size**2 * (5 + size) + 12 * config.num_classes
