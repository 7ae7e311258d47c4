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
GREY = 128  # what cutout leaves, and what big_vision's warps uncover
MAX_MAGNITUDE = 10
# timm's policy `rand-mstd0.5` skips half of the operations, and varies the level of the others.
TIMM_CHANCE = 0.5
TIMM_LEVEL_STD = 0.05
# These are the arguments at the highest magnitude. big_vision's are in pixels, of an image of 224.
MAX_DEGREES = 30
MAX_SHEAR = 0.3
MAX_TRANSLATION = {"timm": 0.45, "big_vision": 100 / 224}
MAX_SOLARIZE_ADD = 110
BLUR_REACH = 6  # pixels, which is three deviations of the strongest blur
Operation = Callable[[Tensor, Tensor], Tensor]  # images, and one value for each as [B, 1, 1, 1]


class Round(NamedTuple):
    """One operation for each image of a batch."""

    names: np.ndarray  # of ALL_PIXEL_OPS, or "warp", "cutout", or "" for none
    amounts: np.ndarray
    matrices: np.ndarray  # [B, 2, 3], for warps
    boxes: np.ndarray  # [B, 4], for cutout


def _to_bytes(x: Tensor) -> Tensor:
    return x.clamp_(0, 255).to(torch.uint8)


def _grey(x: Tensor) -> Tensor:
    """The weights are the luma of ITU-R 601, as torchvision has them."""
    red, green, blue = x[:, :1], x[:, 1:2], x[:, 2:]
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114).floor_()


def _blend(x: Tensor, base: Tensor, factor: Tensor) -> Tensor:
    return _to_bytes(x.mul_(factor).addcmul_(base, 1 - factor))


def auto_contrast(images: Tensor, _: Tensor) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    high = images.amax((2, 3), keepdim=True)
    is_flat = low == high  # such a channel is left as it is
    black = low.masked_fill(is_flat, 0)
    scale = torch.where(is_flat, 1.0, 255 / (high - low))
    return _to_bytes((images - black).float().mul_(scale))


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalises each channel's histogram, with the table that Pillow makes."""
    pixels = images.flatten(2)  # [B, 3, H * W]
    values = pixels.long()
    ones = torch.ones(1, dtype=torch.int32, device=images.device).expand_as(values)
    counts = ones.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, ones)  # [B, 3, 256]
    brightest = pixels.amax(2, keepdim=True).long()
    step = (values.shape[2] - counts.gather(2, brightest)) // 255
    darker = counts.cumsum(2) - counts
    table = ((darker + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = torch.where(step == 0, torch.arange(256, device=images.device), table)
    return table.to(torch.uint8).gather(2, values).view_as(images)


def invert(images: Tensor, _: Tensor) -> Tensor:
    return ~images


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    high_bits = 256 - 2 ** (8 - bits.long())
    return images & high_bits.to(torch.uint8)


def _at_least(images: Tensor, threshold: Tensor) -> Tensor:
    """Returns 255 where a pixel reaches the threshold, which may be 256, and 0 elsewhere."""
    # A product of bytes is vectorised on a CPU, and `where` on a mask is not.
    reached = (images >= threshold.clamp(max=255).to(torch.uint8)).view(torch.uint8)
    all_bits = torch.where(threshold < 256, 255, 0).to(torch.uint8)
    return reached * all_bits


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    return images ^ _at_least(images, threshold)


def solarize_add(images: Tensor, amount: Tensor) -> Tensor:
    dark = ~_at_least(images, torch.full_like(amount, 128))
    added = dark & amount.clamp(max=255).to(torch.uint8)
    headroom = ~images
    return images + torch.minimum(added, headroom)


def colour(images: Tensor, factor: Tensor) -> Tensor:
    x = images.float()
    return _blend(x, _grey(x), factor)


def contrast(images: Tensor, factor: Tensor) -> Tensor:
    x = images.float()
    # Summed as integers, so that the mean does not depend on how many images share the batch.
    total = _grey(x).sum((1, 2, 3), keepdim=True, dtype=torch.int64)
    mean = total / x[0, 0].numel()
    return _blend(x, mean, factor)


def brightness(images: Tensor, factor: Tensor) -> Tensor:
    return _to_bytes(images.float().mul_(factor))


def sharpness(images: Tensor, factor: Tensor) -> Tensor:
    """Blends with Pillow's SMOOTH filter, which is 3x3 ones with 5 in the middle, over 13. The border is kept."""
    x = images.float()
    inner = x[..., 1:-1, 1:-1]
    three_rows = (x[..., :-2, :] + x[..., 1:-1, :]).add_(x[..., 2:, :])
    three_by_three = (three_rows[..., :-2] + three_rows[..., 1:-1]).add_(three_rows[..., 2:])
    smooth = three_by_three.add_(inner, alpha=4).div_(13).round_()
    inner.mul_(factor).addcmul_(smooth, 1 - factor)
    return _to_bytes(x)


def hue(images: Tensor, turn: Tensor) -> Tensor:
    """Turns it by that fraction of the circle, and keeps HSV's saturation and value."""
    x = images.float()
    red, green, blue = x.split(1, dim=1)
    value = x.amax(1, keepdim=True)
    chroma = value - x.amin(1, keepdim=True)
    unless_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, unless_red) / chroma.clamp(min=1)
    phase = (sixths + 6 * turn + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    return _to_bytes(value + 0.5 - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1))


def _blur(images: Tensor, sigma: Tensor, axis: int) -> Tensor:
    """A Gaussian along one axis, beyond whose ends the last pixel repeats."""
    offsets = torch.arange(-BLUR_REACH, BLUR_REACH + 1, device=images.device)
    weights = (-0.5 * (offsets.view(-1, 1, 1, 1, 1) / sigma) ** 2).exp()  # [offsets, B, 1, 1, 1]
    padding = (BLUR_REACH, BLUR_REACH, 0, 0) if axis == 3 else (0, 0, BLUR_REACH, BLUR_REACH)
    padded = F.pad(images.float(), padding, "replicate")
    blurred = torch.full_like(images, 0.5, dtype=torch.float32)  # a half, for rounding
    for start, weight in enumerate(weights / sum(weights)):
        blurred.addcmul_(padded.narrow(axis, start, images.shape[axis]), weight)
    return _to_bytes(blurred)


def blur_x(images: Tensor, sigma: Tensor) -> Tensor:
    return _blur(images, sigma, axis=3)


def blur_y(images: Tensor, sigma: Tensor) -> Tensor:
    return _blur(images, sigma, axis=2)


def _pixel_centres(side: int, device: torch.device) -> Tensor:
    return (torch.arange(side, device=device) * 2 + 1) / side - 1


def warp(images: Tensor, matrices: Tensor, fill: Tensor, mode: str) -> Tensor:
    """`matrices` [B, 2, 3] take a place in the result to one in the source, both from -1 to 1."""
    height, width = images.shape[2:]
    y = _pixel_centres(height, images.device)
    x = _pixel_centres(width, images.device)
    by_x, by_y, offset = matrices[..., None, None].unbind(2)  # each [B, 2, 1, 1]
    grid = (by_x * x + (by_y * y[:, None] + offset)).permute(0, 2, 3, 1)  # [B, H, W, 2]
    # Sampling pads with zeros, so the fill is taken off before it and put back after, with a half for rounding.
    sampled = F.grid_sample(images.float().sub_(fill), grid, mode, align_corners=False)
    return _to_bytes(sampled.add_(fill + 0.5))


def matrices(names: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Returns `warp`'s matrices for square images. Amounts are degrees, shear factors, or shares of the side."""

    def amounts_of(name: str) -> np.ndarray:
        return np.where(names == name, amounts, 0.0)

    result = np.tile(np.eye(2, 3), (len(names), 1, 1))
    angle = np.radians(amounts_of("rotate"))
    cos = np.cos(angle)
    sin = np.sin(angle)
    result[:, :, :2] = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)  # [B, 2, 2]
    for axis, letter in enumerate("xy"):
        shear = amounts_of(f"shear_{letter}")  # about the top left corner, as in both policies
        result[:, axis, 1 - axis] += shear
        result[:, axis, 2] += shear + 2 * amounts_of(f"translate_{letter}")
    return result


def put(images: Tensor, members: np.ndarray, chosen: Tensor) -> None:
    """Does `images[members] = chosen` as whole-image copies, since index_copy_ goes byte by byte on a CPU."""
    torch._foreach_copy_([images[member] for member in members.tolist()], list(chosen))


def inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """Turns boxes [B, 4], as top, left, bottom and right, into masks [B, 1, H, W]."""
    y = torch.arange(height, device=boxes.device)[:, None]
    x = torch.arange(width, device=boxes.device)
    top, left, bottom, right = boxes[..., None, None, None].unbind(1)  # each [B, 1, 1, 1]
    rows = (y >= top) & (y < bottom)
    columns = (x >= left) & (x < right)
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
ALL_PIXEL_OPS = PIXEL_OPS | {op.__name__: op for op in (hue, blur_x, blur_y)}
OPS = {"timm": np.array([*PIXEL_OPS, *WARPS]), "big_vision": np.array([*PIXEL_OPS, *WARPS, "cutout"])}


def _amount(policy: str, name: str, level: np.ndarray, sign: np.ndarray) -> np.ndarray:
    """Returns an operation's argument at `level`, which is the magnitude over MAX_MAGNITUDE."""
    timm = policy == "timm"
    if name == "rotate":
        return sign * level * MAX_DEGREES
    if name in ("shear_x", "shear_y"):
        return sign * level * MAX_SHEAR
    if name in ("translate_x", "translate_y"):
        return sign * level * MAX_TRANSLATION[policy]
    if name == "posterize":
        return 4 - np.floor(4 * level) if timm else np.minimum(8, np.floor(4 * level))
    if name == "solarize":
        return 256 - np.floor(256 * level) if timm else np.floor(256 * level)
    if name == "solarize_add":
        return np.floor(MAX_SOLARIZE_ADD * level)
    if name == "cutout":
        return level * 40 / 224  # half the box's side: up to 40 pixels of 224
    # The others take a factor from 0.1 to 1.9. timm's starts at 1, which changes nothing, and big_vision's at 0.1.
    return np.maximum(0.1, 1 + sign * 0.9 * level) if timm else 0.1 + 1.8 * level


def draw_rounds(draws: np.ndarray, magnitude: float, policy: str, size: int) -> list[Round]:
    """`draws` is [B, operations * DRAWS_PER_OP]."""
    rounds = []
    by_round = draws.T.reshape(-1, DRAWS_PER_OP, len(draws))  # [operations, DRAWS_PER_OP, B]
    for choice, chance, spread, flip, *centre in by_round:
        names = OPS[policy][(choice * len(OPS[policy])).astype(int)]
        level = np.full(len(names), magnitude / MAX_MAGNITUDE)
        sign = np.where(flip < 0.5, -1, 1)
        if policy == "timm":
            names[chance >= TIMM_CHANCE] = ""
            level = np.clip(level + TIMM_LEVEL_STD * ndtri(spread), 0, 1)
        amounts = np.zeros(len(names))
        for name in set(names) - {""}:
            members = names == name
            amounts[members] = _amount(policy, name, level[members], sign[members])
        middle = np.transpose(centre)  # [B, 2]
        half_side = amounts[:, None]
        boxes = np.floor(np.hstack([middle - half_side, middle + half_side]) * size)
        kinds = np.where(np.isin(names, WARPS), "warp", names)
        rounds.append(Round(kinds, amounts, matrices(names, amounts), boxes))
    return rounds


def apply_round(images: Tensor, round_: Round, fill: Tensor, warp_mode: str) -> None:
    """Changes the images in place."""
    device = images.device
    for name in sorted(set(round_.names) - {""}):
        members = np.flatnonzero(round_.names == name)
        chosen = images.index_select(0, send(members, device))
        if name == "warp":
            chosen = warp(chosen, send(round_.matrices[members], device), fill, warp_mode)
        elif name == "cutout":
            mask = inside(send(round_.boxes[members], device), *images.shape[2:])
            chosen = chosen.masked_fill_(mask, GREY)
        else:
            amounts = send(round_.amounts[members], device).view(-1, 1, 1, 1)  # [members, 1, 1, 1]
            chosen = ALL_PIXEL_OPS[name](chosen, amounts)
        put(images, members, chosen)
