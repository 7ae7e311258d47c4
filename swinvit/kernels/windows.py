"""The geometry of shifted windows, and the plain PyTorch way in and out of them.

As in timm, the map is rolled first and then padded with zeros up to a multiple of the window.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MASKED = -100.0  # Swin's own value; published weights were trained with it


class Windows(NamedTuple):
    height: int
    width: int
    window: tuple[int, int]
    shift: tuple[int, int]
    table_window: int  # the window that the bias table was made for

    @classmethod
    def over(cls, height: int, width: int, window: int, shifted: bool) -> "Windows":
        """A side that fits in one window is neither cut nor shifted."""
        shift = window // 2 if shifted else 0
        shifts = (shift if height > window else 0, shift if width > window else 0)
        return cls(height, width, (min(window, height), min(window, width)), shifts, window)

    @property
    def padded(self) -> tuple[int, int]:
        return self.height + -self.height % self.window[0], self.width + -self.width % self.window[1]


class Lookup(NamedTuple):
    gather: Tensor  # [windows * N]: the token at each place; height * width stands for padding
    scatter: Tensor  # [height * width]: the place of each token
    relative: Tensor  # [N, N]: the bias table's row for each pair of places
    mask: Tensor | None  # [windows, N, N]: MASKED between places that the roll brought together


def _build_lookup(windows: Windows, device: torch.device) -> Lookup:
    height, width, (window_h, window_w), (shift_h, shift_w), table_window = windows
    padded_h, padded_w = windows.padded

    def partition(grid: Tensor) -> Tensor:  # [padded_h, padded_w] -> [windows, N]
        return grid.view(-1, window_h, padded_w // window_w, window_w).transpose(1, 2).reshape(-1, window_h * window_w)

    y, x = torch.arange(padded_h, device=device)[:, None], torch.arange(padded_w, device=device)[None]
    token = (y + shift_h) % height * width + (x + shift_w) % width
    gather = partition(torch.where((y < height) & (x < width), token, height * width)).flatten()

    from_y, from_x = (y[:height] - shift_h) % height, (x[:, :width] - shift_w) % width
    window = from_y // window_h * (padded_w // window_w) + from_x // window_w
    scatter = ((window * window_h + from_y % window_h) * window_w + from_x % window_w).flatten()

    side = 2 * table_window - 1
    place = (y[:window_h] * side + x[:, :window_w]).flatten()
    relative = place[:, None] - place[None] + side * side // 2

    mask = None
    if shift_h or shift_w:
        region = partition(2 * (y >= padded_h - shift_h) + (x >= padded_w - shift_w))
        mask = torch.where(region[:, :, None] == region[:, None], 0.0, MASKED)
    return Lookup(gather, scatter, relative, mask)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # a cached tensor may later take part in training
def _cached_lookup(windows: Windows, device: torch.device) -> Lookup:
    return _build_lookup(windows, device)


def lookup(windows: Windows, device: torch.device) -> Lookup:
    return (_build_lookup if torch.compiler.is_compiling() else _cached_lookup)(windows, device)


def to_windows(x: Tensor, windows: Windows) -> Tensor:
    """[B, H, W, C] -> [B, windows, N, C]: roll, pad and partition in one gather."""
    tokens = x.flatten(1, 2)
    if windows.padded != (windows.height, windows.width):
        tokens = F.pad(tokens, (0, 0, 0, 1))
    places = tokens.index_select(1, lookup(windows, x.device).gather)
    return places.unflatten(1, (-1, windows.window[0] * windows.window[1]))


def from_windows(x: Tensor, windows: Windows) -> Tensor:
    """[B, windows, N, C] -> [B, H, W, C]."""
    tokens = x.flatten(1, 2).index_select(1, lookup(windows, x.device).scatter)
    return tokens.unflatten(1, (windows.height, windows.width))


def relative_bias(table: Tensor, windows: Windows) -> Tensor:
    """[heads, N, N]. As an embedding, whose gradient is summed in a fixed order."""
    return F.embedding(lookup(windows, table.device).relative, table).permute(2, 0, 1)


def logit_bias(table: Tensor, windows: Windows) -> Tensor:
    """Relative position bias plus shift mask, [1, windows * heads, N, N]."""
    bias, (gather, _, _, mask) = relative_bias(table, windows), lookup(windows, table.device)
    bias = bias.expand(len(gather) // bias.shape[1], -1, -1, -1) if mask is None else bias + mask[:, None]
    return bias.flatten(0, 1)[None].contiguous()
