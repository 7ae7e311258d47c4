"""Ways of telling a Transformer where its tokens are."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LONGEST_WAVE = 10_000  # of the sinusoids, over 2 pi
ROTARY_BASE = 100  # DINOv3's


def sinusoids(positions: Tensor, dim: int, reach_longest: bool = False) -> Tensor:
    """[N] -> [N, dim]: sines, then cosines.

    The wavelengths of Vaswani et al. (2017) stop one step short of the longest. Those of big_vision reach it.
    """
    count = dim // 2
    steps = max(1, count - 1) if reach_longest else count
    frequencies = LONGEST_WAVE ** -(torch.arange(count, device=positions.device) / steps)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def crossed(rows: Tensor, columns: Tensor) -> Tensor:
    """[H, dim / 2] and [W, dim / 2] -> [H, W, dim], with the column's half first."""
    return torch.cat([columns[None].expand(len(rows), -1, -1), rows[:, None].expand(-1, len(columns), -1)], dim=-1)


def resize_grid(table: Tensor, height: int, width: int, antialias: bool = True) -> Tensor:
    """Resamples [H, W, dim] bicubically.

    It is done as a weighted sum, since the gradient of `interpolate` is not deterministic on a GPU.
    """
    if table.shape[:2] == (height, width):
        return table
    for size in (height, width):
        identity = torch.eye(len(table), device=table.device).expand(1, 1, -1, -1)
        weights = F.interpolate(identity, (size, len(table)), mode="bicubic", antialias=antialias)[0, 0]  # [size, old]
        table = (weights[:, :, None, None] * table).sum(1).transpose(0, 1)  # the other axis comes first for its turn
    return table


def rotary_angles(height: int, width: int, head_dim: int, device: torch.device) -> Tensor:
    """[height * width, head_dim / 2], as in DINOv3 (Siméoni et al., 2025), where each axis runs from -1 to 1."""
    count = head_dim // 4
    frequencies = 2 * math.pi * ROTARY_BASE ** -(torch.arange(count, device=device) / count)

    def along(side: int) -> Tensor:
        centres = (2 * torch.arange(side, device=device) + 1) / side - 1
        return centres[:, None] * frequencies

    rows = along(height)[:, None].expand(-1, width, -1)
    columns = along(width)[None].expand(height, -1, -1)
    return torch.cat([rows, columns], dim=-1).flatten(0, 1)


def rotation_by(angles: Tensor) -> Tensor:
    """[..., N, head_dim / 2] -> [2, ..., N, head_dim]: the factors of a value, and of its partner in the other half."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)])


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turns the first tokens' queries or keys [B, heads, N, head_dim]."""
    own, of_partner = rotation[..., : x.shape[-2], :]
    partners = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * own, partners, of_partner)
