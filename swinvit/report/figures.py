"""Drawing what analysis.py finds."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from torch import Tensor

from swinvit.kernels.windows import Windows, lookup

MAX_TICKS = 16
FILTERS_A_ROW = 7
ROLLOUT_TILES_A_ROW = 8  # even, so that an image stays beside its lit copy
BIAS_QUANTILE = 0.99  # sets the colour scale, so that a few extreme values do not wash out the rest
WINDOW_COLOURS = 20  # in the colour map "tab20"
COLOUR_STRIDE = 7  # so that neighbouring windows get unlike colours


def _in_rows(tiles: np.ndarray, columns: int) -> np.ndarray:
    """Arranges [n, ...] as [rows, columns, ...], and fills the last row up with white tiles."""
    rows = math.ceil(len(tiles) / columns)
    blanks = np.ones((rows * columns - len(tiles), *tiles.shape[1:]))
    return np.concatenate([tiles, blanks]).reshape(rows, columns, *tiles.shape[1:])


def _mosaic(tiles: np.ndarray) -> np.ndarray:
    """Joins [rows, columns, H, W, ...] into one picture, with a gap of NaN between tiles."""
    gaps = [(0, 0), (0, 0), (0, 1), (0, 1)] + [(0, 0)] * (tiles.ndim - 4)
    padded = np.pad(tiles.astype(float), gaps, constant_values=np.nan)
    rows, columns, height, width, *channels = padded.shape
    picture = padded.swapaxes(1, 2).reshape(rows * height, columns * width, *channels)
    return picture[:-1, :-1]


def _tick_step(count: int) -> int:
    return math.ceil(count / MAX_TICKS)


def _tile_ticks(count: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the middles of tiles in a mosaic, and their numbers from 1."""
    tiles = np.arange(0, count, _tick_step(count))
    return tiles * (side + 1) + (side - 1) / 2, tiles + 1


def _show_tiles(axes: Axes, tiles: np.ndarray, limit: float, colours: str | None = None) -> AxesImage:
    """Shows [rows, columns, H, W] on a colour scale from -limit to limit."""
    rows, columns, height, width = tiles.shape
    axes.set_yticks(*_tile_ticks(rows, height))
    axes.set_xticks(*_tile_ticks(columns, width))
    return axes.imshow(_mosaic(tiles), interpolation="nearest", cmap=colours, vmin=-limit, vmax=limit)


def filters(components: Tensor) -> Figure:
    largest = components.abs().amax((1, 2, 3), keepdim=True)
    pictures = (components / largest / 2 + 0.5).permute(0, 2, 3, 1).numpy()  # [n, patch, patch, 3], from 0 to 1
    tiles = _in_rows(pictures, FILTERS_A_ROW)
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(title=f"Patch embedding filters: the first {len(components)} principal components")
    axes.imshow(np.nan_to_num(_mosaic(tiles), nan=1), interpolation="nearest")
    axes.axis("off")
    return figure


def positions(similarity: Tensor) -> Figure:
    figure = Figure(figsize=(8, 7), layout="constrained")
    axes = figure.add_subplot(
        title="Position embedding similarity", xlabel="input patch column", ylabel="input patch row"
    )
    image = _show_tiles(axes, similarity.numpy(), limit=1)
    figure.colorbar(image, label="cosine similarity")
    return figure


def distances(by_layer: Sequence[Tensor]) -> Figure:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(
        title="Mean attention distance: one dot for each head", xlabel="layer", ylabel="distance (pixels)"
    )
    for layer, heads in enumerate(by_layer, 1):
        axes.scatter([layer] * len(heads), heads, color="C0", alpha=0.6)
    axes.set(ylim=(0, None), xticks=range(1, len(by_layer) + 1, _tick_step(len(by_layer))))
    axes.grid(alpha=0.3)
    return figure


def rollout(pictures: np.ndarray, maps: Tensor) -> Figure:
    enlarged = torch.nn.functional.interpolate(maps[:, None], pictures.shape[1:3], mode="bilinear")  # [B, 1, H, W]
    light = enlarged[:, 0, ..., None].numpy()  # [B, H, W, 1]
    lit = pictures * light / light.max((1, 2), keepdims=True)
    in_turn = np.stack([pictures, lit], axis=1).reshape(-1, *pictures.shape[1:])  # [2 * B, H, W, 3]
    tiles = _in_rows(in_turn, ROLLOUT_TILES_A_ROW)
    figure = Figure(figsize=(10, 0.5 + 1.25 * len(tiles)), layout="constrained")
    axes = figure.add_subplot(title="Attention rollout: each image, then lit by what the output attends to")
    axes.imshow(np.nan_to_num(_mosaic(tiles), nan=1).clip(0, 1))
    axes.axis("off")
    return figure


def position_bias(tables: Tensor, stage: int) -> Figure:
    """Draws a stage's tables [blocks, heads, 2w-1, 2w-1], for windows of w."""
    blocks, heads = tables.shape[:2]
    size = min(1.2, 11 / heads)
    figure = Figure(figsize=(max(6, size * heads + 2), size * blocks + 1.4), layout="constrained")
    title = f"Relative position bias, stage {stage}\neach tile spans offsets of ±{tables.shape[-1] // 2} tokens"
    axes = figure.add_subplot(title=title, xlabel="head", ylabel="block")
    limit = float(tables.abs().quantile(BIAS_QUANTILE))
    image = _show_tiles(axes, tables.numpy(), limit, colours="RdBu_r")
    figure.colorbar(image, label="added to the logit")
    return figure


def shifted_windows(windows: Windows) -> Figure:
    """Draws the windows of a shifted block, and the mask of the corner one, where the roll joins four regions."""
    places = lookup(windows, torch.device("cpu"))
    assert places.mask is not None
    window_of_token = places.scatter // (windows.window[0] * windows.window[1])
    colours = window_of_token * COLOUR_STRIDE % WINDOW_COLOURS
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow(colours.view(windows.height, windows.width), cmap="tab20", interpolation="nearest")
    left.set(
        title=f"Windows of {windows.window[0]}, shifted by {windows.shift[0]}",
        xlabel="token column",
        ylabel="token row",
    )
    right.imshow(places.mask[-1] == 0, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    right.set(title="The corner window's mask: white may attend", xlabel="key", ylabel="query")
    return figure
