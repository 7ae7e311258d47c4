"""The numbers behind the ViT paper's figures (Dosovitskiy et al., 2021, section 4.5 and appendix D)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swinvit.errors import UserError
from swinvit.models.encoder import Encoder
from swinvit.models.insides import Insides

COMPONENTS = 28  # as many as the paper shows


class Watching(TorchFunctionMode):
    """Hands over the weights that fused attention never stores, so that models need no second code path."""

    def __init__(self, see: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> object:
        options = options or {}
        if function is F.scaled_dot_product_attention:
            queries, keys, *_ = arguments
            scale = options.get("scale") or queries.shape[-1] ** -0.5
            logits = queries @ keys.mT * scale
            mask = options.get("attn_mask")
            if mask is not None:
                logits = logits + mask
            self.see(logits.float().softmax(-1))
        return function(*arguments, **options)


def filter_components(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the patch embedding's first principal components [n, 3, patch, patch] and their shares of variance."""
    flat = filters.detach().float().cpu().flatten(1)  # [dim, 3 * patch * patch]
    _, values, directions = torch.linalg.svd(flat - flat.mean(0), full_matrices=False)
    shares = values**2 / (values**2).sum()
    return directions[:COMPONENTS].view(-1, *filters.shape[1:]), shares[:COMPONENTS]


def position_similarity(positions: Tensor) -> Tensor:
    """Returns cosines [row, column, row, column]."""
    table = F.normalize(positions.detach().cpu(), dim=-1)
    return torch.einsum("abd,efd->abef", table, table)


def mean_distance(weights: Tensor, places: Tensor, real: Tensor) -> Tensor:
    """Returns each head's mean, from weights [B, windows, heads, N, N] between places [windows, N, 2].

    Only `real` [windows, N] tokens count, as queries and as keys: a class token or padding is at no place.
    """
    weights = weights * real[:, None, None]
    lengths = (places[:, :, None] - places[:, None]).norm(dim=-1)  # [windows, N, N]
    reach = (weights * lengths[:, None]).sum(-1) / weights.sum(-1).clamp(min=1e-30)  # [B, windows, heads, N]
    return (reach * real[:, None]).sum((0, 1, 3)) / (len(weights) * real.sum())


def _places(tokens: Tensor, width: int, pixels: int) -> Tensor:
    return torch.stack([tokens // width, tokens % width], dim=-1).float() * pixels


def rollout_step(flow: Tensor | None, weights: Tensor) -> Tensor:
    """Attention rollout (Abnar and Zuidema, 2020): the heads' mean, half of it bypassed by the residual."""
    layer = (weights.mean(1) + torch.eye(weights.shape[-1], device=weights.device)) / 2
    return layer if flow is None else layer @ flow


@dataclass(frozen=True)
class Attended:
    distances: list[Tensor]  # for each layer, each head's mean in pixels
    rollout: Tensor | None  # from the output to the patches, [B, rows, columns]


def _to_patches(flow: Tensor, insides: Insides) -> Tensor:
    layer = insides.attention[-1]
    prefix = int((layer.tokens < 0).sum())
    of_output = flow[:, 0, prefix:] if insides.reads_first_token else flow[:, prefix:, prefix:].mean(1)
    return of_output.unflatten(1, (-1, layer.width)).cpu()  # [B, patches] -> [B, rows, columns]


@torch.no_grad()
def attention_of(model: Encoder, insides: Insides, images: Tensor) -> Attended:
    distances: list[Tensor] = []
    flow = None

    def see(weights: Tensor) -> None:
        nonlocal flow
        layer = insides.attention[len(distances)]
        tokens = layer.tokens.to(weights.device)
        by_window = weights.unflatten(1, (-1, layer.heads))  # [B, windows, heads, N, N]
        places = _places(tokens, layer.width, layer.pixels)
        distances.append(mean_distance(by_window, places, real=tokens >= 0).cpu())
        if insides.is_global:
            flow = rollout_step(flow, weights)

    with Watching(see):
        model.tokens(images)
    if len(distances) != len(insides.attention):
        raise UserError("`inspect` sees attention only where each block calls scaled_dot_product_attention once.")
    rollout = None if flow is None else _to_patches(flow, insides)
    return Attended(distances, rollout)
