"""RandAugment (Cubuk et al., 2020) on a uint8 batch [B, 3, H, W], with its own operations for every image.

The host draws everything and groups the images by operation, so the device is never asked a question.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtri
from torch import Tensor

from swinvit.kernels.upload import send

DRAWS_PER_OP = 6
Operation = Callable[[Tensor, Tensor], Tensor]  # images, and one value for each as [B, 1, 1, 1]


class Round(NamedTuple):
    """One operation for each image of a batch."""

    names: np.ndarray  # of PIXEL_OPS, or "warp", "cutout", or "" for none
    amounts: np.ndarray
    matrices: np.ndarray  # [B, 2, 3], for warps
    boxes: np.ndarray  # [B, 4], for cutout


def _to_bytes(x: Tensor) -> Tensor:
    return x.clamp_(0, 255).to(torch.uint8)


def _grey(x: Tensor) -> Tensor:
    return (x[:, :1] * 0.2989).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114).floor_()


def _blend(x: Tensor, base: Tensor, factor: Tensor) -> Tensor:
    return _to_bytes(x.mul_(factor).addcmul_(base, 1 - factor))


def auto_contrast(images: Tensor, _: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    flat = low == high
    return _to_bytes((images - low * ~flat).float().mul_(torch.where(flat, 1.0, 255 / (high - low))))


def equalize(images: Tensor, _: Tensor) -> Tensor:
    values = images.flatten(2).long()
    ones = torch.ones(1, dtype=torch.int32, device=images.device).expand_as(values)
    counts = ones.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, ones)
    step = (values.shape[2] - counts.gather(2, images.flatten(2).amax(2, keepdim=True).long())) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = torch.where(step == 0, torch.arange(256, device=images.device), table)
    return table.to(torch.uint8).gather(2, values).view_as(images)


def invert(images: Tensor, _: Tensor) -> Tensor:
    return ~images


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    return images & (256 - 2 ** (8 - bits.long())).to(torch.uint8)


def _at_least(images: Tensor, threshold: Tensor) -> Tensor:
    """255 where a pixel reaches the threshold, which may be 256, and 0 elsewhere."""
    reached = (images >= threshold.clamp(max=255).to(torch.uint8)).view(torch.uint8)
    return reached * (255 * (threshold < 256)).to(torch.uint8)


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return images ^ _at_least(images, threshold)


def solarize_add(images: Tensor, amount: Tensor) -> Tensor:
    dark = ~_at_least(images, torch.full_like(amount, 128))
    return images + torch.minimum(dark & amount.clamp(max=255).to(torch.uint8), ~images)


def colour(images: Tensor, factor: Tensor) -> Tensor:
    x = images.float()
    return _blend(x, _grey(x), factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    x = images.float()
    # Summed as integers, so that the mean does not depend on how many images share the batch.
    return _blend(x, _grey(x).sum((1, 2, 3), keepdim=True, dtype=torch.int64) / x[0, 0].numel(), factor)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _to_bytes(images.float().mul_(factor))


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    x = images.float()
    rows = (x[..., :-2, :] + x[..., 1:-1, :]).add_(x[..., 2:, :])
    inner = x[..., 1:-1, 1:-1]
    smooth = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4).div_(13).round_()
    inner.mul_(factor).addcmul_(smooth, 1 - factor)
    return _to_bytes(x)


def warp(images: Tensor, matrices: Tensor, fill: Tensor, mode: str) -> Tensor:
    """`matrices` [B, 2, 3] take a place in the result to one in the source, both from -1 to 1."""
    height, width = images.shape[2:]
    y, x = ((torch.arange(side, device=images.device) * 2 + 1) / side - 1 for side in (height, width))
    by_x, by_y, offset = matrices[..., None, None].unbind(2)
    grid = (by_x * x + (by_y * y[:, None] + offset)).permute(0, 2, 3, 1)
    return _to_bytes(F.grid_sample(images.float().sub_(fill), grid, mode, align_corners=False).add_(fill + 0.5))


def matrices(names: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """For `warp` on square images. Amounts are degrees, shear factors, or shares of the side."""
    result = np.tile(np.eye(2, 3), (len(names), 1, 1))
    angle = np.radians(amounts) * (names == "rotate")
    result[:, :, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    for axis, letter in enumerate("xy"):
        shear = amounts * (names == f"shear_{letter}")  # about the top left corner, as in both policies
        result[:, axis, 1 - axis] += shear
        result[:, axis, 2] += shear + 2 * amounts * (names == f"translate_{letter}")
    return result


def put(images: Tensor, members: np.ndarray, chosen: Tensor) -> None:
    """images[members] = chosen, as whole-image copies: index_copy_ goes byte by byte on a CPU."""
    torch._foreach_copy_([images[member] for member in members.tolist()], list(chosen))


def inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """[B, 4] as top, left, bottom, right -> [B, 1, H, W]."""
    y, x = torch.arange(height, device=boxes.device)[:, None], torch.arange(width, device=boxes.device)
    top, left, bottom, right = boxes[..., None, None, None].unbind(1)
    rows, columns = (y >= top) & (y < bottom), (x >= left) & (x < right)
    return (rows.view(torch.uint8) & columns.view(torch.uint8)).view(torch.bool)  # bool is not vectorised on a CPU


PIXEL_OPS: dict[str, Operation] = {
    op.__name__: op
    for op in (
        auto_contrast,
        equalize,
        invert,
        posterize,
        solarize,
        solarize_add,
        colour,
        contrast,
        brightness,
        sharpness,
    )
}
WARPS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")
OPS = {"timm": np.array([*PIXEL_OPS, *WARPS]), "big_vision": np.array([*PIXEL_OPS, *WARPS, "cutout"])}


def _amount(policy: str, name: str, level: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """An operation's argument at `level`, the magnitude over ten. big_vision's pixels are those of 224 px."""
    timm = policy == "timm"
    if name in WARPS:
        return sign * level * {"rot": 30, "she": 0.3, "tra": 0.45 if timm else 100 / 224}[name[:3]]
    if name == "posterize":
        return 4 - np.floor(4 * level) if timm else np.minimum(8, np.floor(4 * level))
    if name == "solarize":
        return 256 - np.floor(256 * level) if timm else np.floor(256 * level)
    if name == "solarize_add":
        return np.floor(110 * level)
    if name == "cutout":
        return level * 40 / 224
    return np.maximum(0.1, 1 + sign * 0.9 * level) if timm else 0.1 + 1.8 * level


def draw_rounds(draws: np.ndarray, magnitude: float, policy: str, size: int) -> list[Round]:
    """`draws` is [B, operations * DRAWS_PER_OP]."""
    rounds = []
    for choice, chance, spread, flip, *centre in draws.T.reshape(-1, DRAWS_PER_OP, len(draws)):
        names = OPS[policy][(choice * len(OPS[policy])).astype(int)]
        level, sign = np.full(len(names), magnitude / 10), np.where(flip < 0.5, -1, 1)
        if policy == "timm":
            names[chance >= 0.5] = ""
            level = np.clip(level + 0.05 * ndtri(spread), 0, 1)
        amounts = np.zeros(len(names))
        for name in set(names) - {""}:
            members = names == name
            amounts[members] = _amount(policy, name, level[members], sign[members])
        middle, half = np.transpose(centre), amounts[:, None]
        boxes = np.floor(np.hstack([middle - half, middle + half]) * size)
        rounds.append(Round(np.where(np.isin(names, WARPS), "warp", names), amounts, matrices(names, amounts), boxes))
    return rounds


def apply_round(images: Tensor, round_: Round, fill: Tensor, warp_mode: str) -> None:
    """In place."""
    device = images.device
    for name in sorted(set(round_.names) - {""}):
        members = np.flatnonzero(round_.names == name)
        chosen = images.index_select(0, send(members, device))
        if name == "warp":
            chosen = warp(chosen, send(round_.matrices[members], device), fill, warp_mode)
        elif name == "cutout":
            chosen = chosen.masked_fill_(inside(send(round_.boxes[members], device), *images.shape[2:]), 128)
        else:
            chosen = PIXEL_OPS[name](chosen, send(round_.amounts[members], device).view(-1, 1, 1, 1))
        put(images, members, chosen)
