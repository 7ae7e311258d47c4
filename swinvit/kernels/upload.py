"""Moving a small array to the device without making the host wait for it."""

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """Floats go as fp32. A copy from pageable memory would block until the device has caught up."""
    dtype = np.float32 if array.dtype == np.float64 else None
    tensor = torch.from_numpy(np.ascontiguousarray(array, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
