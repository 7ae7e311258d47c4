"""Applying a batch's drawn augmentation with the Triton kernels: one upload, and a few launches."""

import numpy as np
import torch
import triton
from torch import Tensor

from swinvit.data.images.augment import Augmentation, noise_for
from swinvit.data.images.normalization import scale_and_shift
from swinvit.data.images.randaugment import Round
from swinvit.kernels import triton_augment
from swinvit.kernels.upload import send

BLOCK = 1024  # pixels that a program works on at once
WARPS = 8
UNCHANGED = -1
ALIGNMENT = 4  # numbers, or 16 bytes. Triton would compile again for every new alignment of an argument
ERASING_COLUMNS = 5  # a finishing row has erasing's box and noise offset, and then mixup's share and CutMix's box


def _operation_rows(round_: Round) -> np.ndarray:
    codes = np.full(len(round_.names), UNCHANGED)
    for code, name in enumerate(triton_augment.OPERATIONS):
        codes[round_.names == name] = code
    matrices = round_.matrices.reshape(-1, 6)  # [B, 2, 3] -> [B, 6]
    return np.column_stack([codes, round_.amounts, matrices, round_.boxes])


def _finishing_rows(drawn: Augmentation, count: int) -> np.ndarray:
    rows = np.zeros((count, triton_augment.FINISH_ROW.value))
    if drawn.erasing:
        erased = np.column_stack([drawn.erasing.boxes, drawn.erasing.noise_offsets])
        rows[drawn.erasing.members, :ERASING_COLUMNS] = erased
    if drawn.mixing:
        paired = np.column_stack([drawn.mixing.given, drawn.mixing.boxes]).repeat(2, axis=0)
        rows[: len(paired), ERASING_COLUMNS:] = paired
    return rows


def apply_fused(drawn: Augmentation, pixels: Tensor, out: Tensor) -> None:
    count, _, size, _ = pixels.shape
    parts = [drawn.fill, _finishing_rows(drawn, count), *map(_operation_rows, drawn.rounds)]
    padded = [np.append(part, np.zeros(-part.size % ALIGNMENT)) for part in parts]
    uploaded = send(np.concatenate(padded), pixels.device)
    fill, finishing, *rounds = uploaded.split([len(part) for part in padded])

    pixels = pixels.contiguous()
    for rows in rounds:
        source = pixels
        pixels = torch.empty_like(source)
        triton_augment.operate[(3 * count,)](source, pixels, rows, fill, size, drawn.bilinear, BLOCK, num_warps=WARPS)
    affine = scale_and_shift(drawn.mean, drawn.std, pixels.device)
    noise = noise_for(drawn.seed, size, pixels.device)
    grid = (3 * count, triton.cdiv(size * size, BLOCK))
    triton_augment.finish[grid](pixels, out, finishing, affine, noise, count, size, BLOCK, num_warps=WARPS)
