"""Moving small arrays and batches to the device without making the host wait for it."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Floats go as fp32. A copy from pageable memory would block until the device has caught up."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _affine(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> Tensor:
    return send(np.array([1 / (255 * np.array(std)), -np.array(mean) / std]), device).view(2, 3, 1, 1)


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """uint8 [B, 3, H, W] -> fp32."""
    scale, shift = _affine(tuple(mean), tuple(std), images.device)
    floats = images.float()
    return torch.addcmul(shift, floats, scale, out=floats)
