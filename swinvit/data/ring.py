"""Memory that decoding workers write into, and that a GPU copies from, with no copy in between."""

import mmap

import torch
from torch import Tensor

from swinvit.data.workers import PREFETCHED

SLOTS = PREFETCHED + 1  # the steps that workers may be ahead, and the one that is being copied


class PixelRing:
    """Holds a rank's crops of the last few steps. Workers that are forked after it is made share it."""

    def __init__(self, images: int, largest_size: int) -> None:
        self.images = images
        shared = mmap.mmap(-1, SLOTS * images * 3 * largest_size**2)
        self.slots = torch.frombuffer(shared, dtype=torch.uint8).view(SLOTS, -1)
        self.pinned = False

    def of_step(self, step: int, size: int) -> Tensor:
        """[images, 3, size, size]."""
        return self.slots[step % SLOTS, : self.images * 3 * size**2].view(self.images, 3, size, size)

    def copy_to(self, device: torch.device, step: int, size: int) -> Tensor:
        """On a GPU the copy runs on the current stream, and must be waited for before the next step is asked for."""
        if device.type == "cuda" and not self.pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.slots.data_ptr(), self.slots.nbytes, 0))
            self.pinned = True
        return self.of_step(step, size).to(device, non_blocking=True, copy=True)

    def close(self) -> None:
        if self.pinned:
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.slots.data_ptr())
            self.pinned = False
