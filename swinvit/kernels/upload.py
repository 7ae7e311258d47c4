"""Moving a small array to the device without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Floats go as fp32. A copy from pageable memory would block until the device has caught up."""
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
