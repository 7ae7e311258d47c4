"""The numbers behind the ViT paper's figures (Dosovitskiy et al., 2021, section 4.5 and appendix D)."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swinvit.kernels.windows import Windows, lookup
from swinvit.models.swin import Swin, WindowAttention
from swinvit.models.vit import ViT

COMPONENTS = 28


class Watching(TorchFunctionMode):
    """Hands over the weights that fused attention never stores, so that models need no second code path."""

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            logits, mask = arguments[0] @ arguments[1].mT * options["scale"], options["attn_mask"]
            self.see((logits if mask is None else logits + mask).float().softmax(-1))
        return function(*arguments, **options or {})


def filter_components(model: ViT | Swin) -> tuple[Tensor, Tensor]:
    """The patch embedding's first principal components [n, 3, patch, patch], and each one's share of the variance."""
    filters = model.get_parameter("patch_embed.proj.weight").detach().float().cpu()
    flat = filters.flatten(1)
    _, values, directions = torch.linalg.svd(flat - flat.mean(0), full_matrices=False)
    return directions[:COMPONENTS].view(-1, *filters.shape[1:]), (values**2 / (values**2).sum())[:COMPONENTS]


def position_similarity(model: ViT) -> Tensor:
    """Cosines [row, column, row, column]."""
    table = F.normalize(model.position_table(model.config.grid, model.config.grid).detach().cpu(), dim=-1)
    return torch.einsum("abd,efd->abef", table, table)


def mean_distance(weights: Tensor, places: Tensor, real: Tensor) -> Tensor:
    """[heads], from weights [B, windows, heads, N, N] between places [windows, N, 2].

    Only `real` [windows, N] tokens count, as queries and as keys: a class token or padding is at no place.
    """
    weights = weights * real[:, None, None]
    lengths = (places[:, :, None] - places[:, None]).norm(dim=-1)
    reach = (weights * lengths[:, None]).sum(-1) / weights.sum(-1).clamp(min=1e-30)
    return (reach * real[:, None]).sum((0, 1, 3)) / (len(weights) * real.sum())


def _places(tokens: Tensor, width: int, pixels: int) -> Tensor:
    return torch.stack([tokens // width, tokens % width], dim=-1).float() * pixels


def rollout_step(flow: Tensor | None, weights: Tensor) -> Tensor:
    """Attention rollout (Abnar and Zuidema, 2020): the heads' mean, half of it bypassed by the residual."""
    layer = (weights.mean(1) + torch.eye(weights.shape[-1], device=weights.device)) / 2
    return layer if flow is None else layer @ flow


@torch.no_grad()
def vit_attention(model: ViT, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each layer's mean distances in pixels, and the rollout from the output to the patches [B, grid, grid]."""
    grid, prefix, distances, flow = -(-images.shape[-1] // model.config.patch), model.prefix, [], None
    tokens = torch.arange(-prefix, grid * grid, device=images.device)[None]

    def see(weights: Tensor) -> None:
        nonlocal flow
        distances.append(mean_distance(weights[:, None], _places(tokens, grid, model.config.patch), tokens >= 0).cpu())
        flow = rollout_step(flow, weights)

    with Watching(see):
        model.tokens(images)
    assert flow is not None
    return distances, (flow[:, 0, 1:] if prefix else flow.mean(1)).view(-1, grid, grid).cpu()


def swin_windows(model: Swin, image_size: int) -> list[tuple[WindowAttention, Windows, int]]:
    """Each block's attention, its windows, and the pixels that a token stands for."""
    found = []
    for number, stage in enumerate(model.layers):
        side = model.config.side(number, image_size)
        for layer in (part for part in stage.modules() if isinstance(part, WindowAttention)):
            found.append((layer, Windows.over(side, side, layer.window, layer.shifted), model.config.patch << number))
    return found


@torch.no_grad()
def swin_attention(model: Swin, images: Tensor) -> list[Tensor]:
    blocks, distances = swin_windows(model, images.shape[-1]), list[Tensor]()

    def see(weights: Tensor) -> None:
        layer, windows, pixels = blocks[len(distances)]
        tokens = lookup(windows, images.device).gather.view(-1, weights.shape[-1])
        real = tokens < windows.height * windows.width
        distances.append(
            mean_distance(weights.unflatten(1, (-1, layer.heads)), _places(tokens, windows.width, pixels), real).cpu()
        )

    with Watching(see):
        model.tokens(images)
    return distances
