"""From uint8 pixels to what a model is given."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from swinvit.kernels.upload import send


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def scale_and_shift(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    scale = 1 / (255 * np.array(std))
    shift = -np.array(mean) / std
    return send(np.array([scale, shift]), device).view(2, 3, 1, 1)  # [(scale, shift), channel, 1, 1]


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float], out: Tensor | None = None) -> Tensor:
    """Turns uint8 images [B, 3, H, W] into fp32."""
    scale, shift = scale_and_shift(tuple(mean), tuple(std), images.device)
    floats = images.float() if out is None else out.copy_(images)
    return floats.mul_(scale).add_(shift)
