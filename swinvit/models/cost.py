"""What a model costs for one image, worked out from the shapes of its blocks."""

import math
from dataclasses import dataclass
from itertools import chain

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

TRAINING_FLOP_PER_MAC = 6  # two forward, four backward
MACS_AN_ACTIVATION = 100  # for a model whose blocks are not known; about right for ResNets
INPUT_BYTES = 5  # a value of the image, in uint8 and in fp32
LOGIT_BYTES = 12  # a logit, its softmax and its gradient


@dataclass(frozen=True)
class BlockShape:
    grid: tuple[int, ...]  # its input is [B, *grid, dim]
    dim: int
    heads: int
    mlp_ratio: float
    context: int  # how many tokens each one attends to
    has_windows: bool = False  # whose logits plain PyTorch has to store
    is_gated: bool = False  # whether the MLP has a second hidden layer, of gates
    changes_qk: bool = False  # by a norm or a rotation, so that they are kept twice
    keeps_branches: bool = False  # for the gradient of LayerScale
    follows_merging: bool = False  # of four tokens into one
    passes_one_token: bool = False  # only the class token goes on past its attention

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.is_gated else 2


@dataclass(frozen=True)
class Storage:
    """How a run keeps its activations."""

    half: bool
    checkpointing: int | str = 0
    fused_windows: bool = False
    half_residual: bool = False

    @property
    def value_bytes(self) -> int:
        return 2 if self.half else 4

    @property
    def residual_bytes(self) -> int:
        return 2 if self.half_residual else 4


def counted_macs(model: nn.Module, image_size: int) -> int:
    """By running the model on tensors that have no values."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    without_values = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors}
    images = torch.empty(2, 3, image_size, image_size, device="meta")
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        torch.func.functional_call(model, without_values, images)
    return counter.get_total_flops() // (2 * len(images))


def block_macs(shapes: list[BlockShape]) -> int:
    total = 0.0
    for shape in shapes:
        projections = (4 + shape.mlp_matrices * shape.mlp_ratio) * shape.dim
        attention = 2 * shape.context
        merging = 2 * shape.dim if shape.follows_merging else 0
        total += shape.tokens * shape.dim * (projections + attention + merging)
    return int(total)


def macs(shapes: list[BlockShape], image_size: int, classes: int) -> int:
    """By the convention of published tables: every token through every block."""
    embedding = 3 * image_size**2 * shapes[0].dim
    head = shapes[-1].dim * classes
    return embedding + block_macs(shapes) + head


def _saved_by(shape: BlockShape, storage: Storage) -> float:
    """The bytes that a block keeps for its backward pass."""
    size, residual, values = storage.value_bytes, storage.residual_bytes, shape.tokens * shape.dim
    if shape.passes_one_token:
        return values * (residual + 4 * size)
    # The inputs of both norms; their outputs, q, k, v and attention's output; the MLP's hidden layer twice.
    saved = values * (2 * residual + size * (6 + 2 * shape.mlp_ratio))
    if shape.is_gated:
        saved += values * size * 2 * shape.mlp_ratio
    if shape.changes_qk:
        saved += values * size * 3
    if shape.keeps_branches:
        saved += values * size * 2
    if shape.has_windows and not storage.fused_windows:
        saved += shape.tokens * size * (shape.heads * shape.context + shape.dim)
    return saved


def block_activation_bytes(shapes: list[BlockShape], storage: Storage) -> int:
    size, residual, every = storage.value_bytes, storage.residual_bytes, storage.checkpointing
    kept = peak = 0.0
    for number, shape in enumerate(shapes):
        values = shape.tokens * shape.dim
        if shape.follows_merging:
            kept += 2 * values * (residual + size)  # the input and output of its norm
        saved = _saved_by(shape, storage)
        gradients = values * (residual + size * (1 + shape.mlp_ratio))
        peak = max(peak, kept + saved + gradients)  # as the backward pass goes through this block
        if every == "selective":
            kept += min(saved, values * (residual + size * (6 + shape.mlp_ratio)))
        elif every and number % int(every) == 0:
            kept += values * residual
        else:
            kept += saved
    return int(peak)


def activation_bytes(shapes: list[BlockShape], image_size: int, classes: int, storage: Storage) -> int:
    images = 3 * image_size**2 * (INPUT_BYTES + storage.value_bytes)
    return images + block_activation_bytes(shapes, storage) + LOGIT_BYTES * classes
