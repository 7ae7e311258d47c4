"""The geometry of shifted windows, and the plain PyTorch way in and out of them.

As in timm, the map is rolled first and then padded with zeros up to a multiple of the window.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

MASKED = -100.0  # Swin's own value; published weights were trained with it


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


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
        shift_h = shift if height > window else 0
        shift_w = shift if width > window else 0
        return cls(height, width, (min(window, height), min(window, width)), (shift_h, shift_w), window)

    @property
    def padded(self) -> tuple[int, int]:
        return _round_up(self.height, self.window[0]), _round_up(self.width, self.window[1])


class Lookup(NamedTuple):
    gather: Tensor  # [windows * N]: the token at each place; height * width stands for padding
    scatter: Tensor  # [height * width]: the place of each token
    relative: Tensor  # [N, N]: the bias table's row for each pair of places
    mask: Tensor | None  # [windows, N, N]: MASKED between places that the roll brought together


def _build_lookup(windows: Windows, device: torch.device) -> Lookup:
    height = windows.height
    width = windows.width
    window_h, window_w = windows.window
    shift_h, shift_w = windows.shift
    padded_h, padded_w = windows.padded
    windows_across = padded_w // window_w

    def partition(grid: Tensor) -> Tensor:
        cut = grid.view(-1, window_h, windows_across, window_w)  # from [padded_h, padded_w]
        return cut.transpose(1, 2).reshape(-1, window_h * window_w)  # [windows, N]

    y = torch.arange(padded_h, device=device)[:, None]  # [padded_h, 1]
    x = torch.arange(padded_w, device=device)[None]  # [1, padded_w]
    token = (y + shift_h) % height * width + (x + shift_w) % width
    is_real = (y < height) & (x < width)
    gather = partition(torch.where(is_real, token, height * width)).flatten()

    rolled_y = (y[:height] - shift_h) % height
    rolled_x = (x[:, :width] - shift_w) % width
    window = rolled_y // window_h * windows_across + rolled_x // window_w
    place_in_window = rolled_y % window_h * window_w + rolled_x % window_w
    scatter = (window * (window_h * window_w) + place_in_window).flatten()

    table_side = 2 * windows.table_window - 1
    in_table = (y[:window_h] * table_side + x[:, :window_w]).flatten()  # [N]
    no_offset = table_side * table_side // 2  # the table's middle row
    relative = in_table[:, None] - in_table[None] + no_offset

    mask = None
    if shift_h or shift_w:
        # The roll wraps the last rows and columns around, which makes four regions.
        row_region = torch.where(y >= padded_h - shift_h, 2, 0)
        column_region = torch.where(x >= padded_w - shift_w, 1, 0)
        region = partition(row_region + column_region)
        mask = torch.where(region[:, :, None] == region[:, None], 0.0, MASKED)
    return Lookup(gather, scatter, relative, mask)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # a cached tensor may later take part in training
def _cached_lookup(windows: Windows, device: torch.device) -> Lookup:
    return _build_lookup(windows, device)


def lookup(windows: Windows, device: torch.device) -> Lookup:
    if torch.compiler.is_compiling():
        return _build_lookup(windows, device)
    return _cached_lookup(windows, device)


def to_windows(x: Tensor, windows: Windows) -> Tensor:
    """[B, H, W, C] -> [B, windows, N, C]: roll, pad and partition in one gather."""
    tokens = x.flatten(1, 2)  # [B, H * W, C]
    if windows.padded != (windows.height, windows.width):
        tokens = F.pad(tokens, (0, 0, 0, 1))  # one token of zeros, for every padded place
    places = tokens.index_select(1, lookup(windows, x.device).gather)  # [B, windows * N, C]
    return places.unflatten(1, (-1, windows.window[0] * windows.window[1]))


def from_windows(x: Tensor, windows: Windows) -> Tensor:
    """[B, windows, N, C] -> [B, H, W, C]."""
    tokens = x.flatten(1, 2).index_select(1, lookup(windows, x.device).scatter)  # [B, H * W, C]
    return tokens.unflatten(1, (windows.height, windows.width))


def relative_bias(table: Tensor, windows: Windows) -> Tensor:
    """Returns [heads, N, N]. It is looked up as an embedding, whose gradient is summed in a fixed order."""
    return F.embedding(lookup(windows, table.device).relative, table).permute(2, 0, 1)


def bias_by_window(bias: Tensor, places: Lookup) -> Tensor:
    """Adds each window's shift mask to a bias [heads, N, N]. Returns [windows, heads, N, N]."""
    if places.mask is None:
        window_count = len(places.gather) // bias.shape[1]
        return bias.expand(window_count, -1, -1, -1)
    return bias + places.mask[:, None]


def logit_bias(table: Tensor, windows: Windows) -> Tensor:
    """Returns the relative position bias plus the shift mask, [1, windows * heads, N, N]."""
    bias = bias_by_window(relative_bias(table, windows), lookup(windows, table.device))
    return bias.flatten(0, 1)[None].contiguous()
