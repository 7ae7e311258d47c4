"""Drawing what analysis.py finds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from swinvit.kernels.windows import Windows, lookup

MAX_TICKS = 16


def _mosaic(tiles: np.ndarray) -> np.ndarray:
    """[rows, columns, H, W, ...] as one picture, with a gap of NaN between tiles."""
    gaps = [(0, 0), (0, 0), (0, 1), (0, 1)] + [(0, 0)] * (tiles.ndim - 4)
    padded = np.pad(tiles.astype(float), gaps, constant_values=np.nan).swapaxes(1, 2)
    return padded.reshape(padded.shape[0] * padded.shape[1], -1, *tiles.shape[4:])[:-1, :-1]


def _show_tiles(axes: Any, tiles: np.ndarray, **options: Any) -> Any:
    """With a tick at the middle of each tile, numbered from 1."""
    for set_ticks, count, side in zip((axes.set_yticks, axes.set_xticks), tiles.shape[:2], tiles.shape[2:4]):
        numbers = np.arange(0, count, -(-count // MAX_TICKS))
        set_ticks(numbers * (side + 1) + (side - 1) / 2, numbers + 1)
    return axes.imshow(_mosaic(tiles), interpolation="nearest", **options)


def filters(components: Tensor) -> Figure:
    tiles = (components / components.abs().amax((1, 2, 3), keepdim=True) / 2 + 0.5).permute(0, 2, 3, 1).numpy()
    tiles = np.concatenate([tiles, np.ones((-len(tiles) % 7, *tiles.shape[1:]))]).reshape(-1, 7, *tiles.shape[1:])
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
    figure.colorbar(_show_tiles(axes, similarity.numpy(), vmin=-1, vmax=1), label="cosine similarity")
    return figure


def distances(by_layer: Sequence[Tensor]) -> Figure:
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(
        title="Mean attention distance: one dot for each head", xlabel="layer", ylabel="distance (pixels)"
    )
    for layer, heads in enumerate(by_layer, 1):
        axes.scatter([layer] * len(heads), heads, color="C0", alpha=0.6)
    axes.set(ylim=(0, None), xticks=range(1, len(by_layer) + 1, -(-len(by_layer) // MAX_TICKS)))
    axes.grid(alpha=0.3)
    return figure


def rollout(pictures: np.ndarray, maps: Tensor) -> Figure:
    light = torch.nn.functional.interpolate(maps[:, None], pictures.shape[1:3], mode="bilinear")[
        :, 0, ..., None
    ].numpy()
    lit = pictures * light / light.max((1, 2), keepdims=True)
    tiles = np.stack([pictures, lit], axis=1).reshape(-1, *pictures.shape[1:])
    tiles = np.concatenate([tiles, np.ones((-len(tiles) % 8, *tiles.shape[1:]))]).reshape(-1, 8, *tiles.shape[1:])
    figure = Figure(figsize=(10, 0.5 + 1.25 * len(tiles)), layout="constrained")
    axes = figure.add_subplot(title="Attention rollout: each image, then lit by what the output attends to")
    axes.imshow(np.nan_to_num(_mosaic(tiles), nan=1).clip(0, 1))
    axes.axis("off")
    return figure


def position_bias(tables: Tensor, stage: int) -> Figure:
    """[blocks, heads, 2w-1, 2w-1]"""
    blocks, heads = tables.shape[:2]
    size = min(1.2, 11 / heads)
    figure = Figure(figsize=(max(6, size * heads + 2), size * blocks + 1.4), layout="constrained")
    title = f"Relative position bias, stage {stage}\neach tile spans offsets of ±{tables.shape[-1] // 2} tokens"
    axes, limit = figure.add_subplot(title=title, xlabel="head", ylabel="block"), float(tables.abs().quantile(0.99))
    figure.colorbar(
        _show_tiles(axes, tables.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit), label="added to the logit"
    )
    return figure


def shifted_windows(windows: Windows) -> Figure:
    """The windows of a shifted block, and the mask of the corner one, where the roll joins four regions."""
    _, scatter, _, mask = lookup(windows, torch.device("cpu"))
    assert mask is not None
    size = windows.window[0] * windows.window[1]
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.imshow((scatter // size * 7 % 20).view(windows.height, windows.width), cmap="tab20", interpolation="nearest")
    left.set(
        title=f"Windows of {windows.window[0]}, shifted by {windows.shift[0]}",
        xlabel="token column",
        ylabel="token row",
    )
    right.imshow(mask[-1] == 0, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    right.set(title="The corner window's mask: white may attend", xlabel="key", ylabel="query")
    return figure
