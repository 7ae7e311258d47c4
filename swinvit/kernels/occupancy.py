"""How many programs fill a GPU."""

from functools import cache

import torch


@cache
def multiprocessors(device: torch.device) -> int:
    """On a CPU, where Triton's interpreter runs the kernels, a few stand for them."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
