"""TensorFloat-32: fp32 products on a GPU's tensor cores, whose factors keep fp16's 10 bits and fp32's range."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

AMPERE = 8  # the first GPUs that have it


def transfer_precision(device: torch.device) -> str:
    """What frozen features, probes and a sweep's predictions are computed in on this device."""
    has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= AMPERE
    return "tf32" if has_tf32 else "fp32"


@contextmanager
def products_in(precision: str) -> Iterator[None]:
    """`precision` is tf32 or fp32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
