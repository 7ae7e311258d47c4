"""Memory that decoding workers write into, and that a GPU copies from, with no copy in between."""

import mmap

import torch
from torch import Tensor

from swinvit.data.loading.workers import PREFETCHED

ROUNDS = PREFETCHED + 1  # those that workers may be ahead, and the one that is being copied


class PixelRing:
    """Holds the batches of the last few rounds. Workers that are forked after it is made share it."""

    def __init__(self, batches_a_round: int, images: int, largest_size: int) -> None:
        self.images = images
        count = ROUNDS * batches_a_round
        shared = mmap.mmap(-1, count * images * 3 * largest_size**2)  # which the size of /dev/shm does not limit
        self.slots = torch.frombuffer(shared, dtype=torch.uint8).view(count, -1)  # [batches, bytes]
        self.pinned = False

    def batch(self, number: int, size: int) -> Tensor:
        """Returns that batch's memory as [images, 3, size, size]."""
        slot = self.slots[number % len(self.slots)]
        return slot[: self.images * 3 * size**2].view(self.images, 3, size, size)

    def copy_to(self, device: torch.device, number: int, size: int) -> Tensor:
        """On a GPU the copy runs on the current stream, and must be waited for before the next round is asked for."""
        if device.type == "cuda" and not self.pinned:
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.slots.data_ptr(), self.slots.nbytes, 0))
            self.pinned = True
        return self.batch(number, size).to(device, non_blocking=True, copy=True)

    def close(self) -> None:
        if self.pinned:
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(self.slots.data_ptr())
            self.pinned = False
