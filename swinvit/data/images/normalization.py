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
    return send(np.array([1 / (255 * np.array(std)), -np.array(mean) / std]), device).view(2, 3, 1, 1)


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float], out: Tensor | None = None) -> Tensor:
    """uint8 [B, 3, H, W] -> fp32."""
    scale, shift = scale_and_shift(tuple(mean), tuple(std), images.device)
    return (images.float() if out is None else out.copy_(images)).mul_(scale).add_(shift)
