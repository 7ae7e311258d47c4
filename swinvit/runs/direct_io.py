"""Writing a large file past the page cache.

Filling the cache takes most of an ordinary write's CPU time. It also pushes the shards out of it, and counts against a
Slurm job's memory until the disk has caught up.
"""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

import numpy as np
import xxhash

BLOCK_BYTES = 16 << 20  # each write waits for the disk, so it has to be long beside a network's latency


def _in_blocks(pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroups bytes into whole blocks and a shorter last one. Each is overwritten by the next."""
    # Direct I/O needs memory that starts on a page, and that is shared rather than copied if a worker is forked.
    block = np.frombuffer(mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_SHARED), np.uint8)
    filled = 0
    for piece in pieces:
        while len(piece):
            count = min(len(piece), BLOCK_BYTES - filled)
            block[filled : filled + count] = piece[:count]
            piece = piece[count:]
            filled += count
            if filled == BLOCK_BYTES:
                yield block
                filled = 0
    yield block[:filled]


def _write_some(file: FileIO, data: np.ndarray) -> int:
    """Returns how many bytes were written."""
    try:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        return file.write(data.data)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    # The file's end does not fill a sector, or this file system has no direct I/O.
    fcntl.fcntl(file, fcntl.F_SETFL, 0)
    return file.write(data.data)


def write_to_disk(path: Path, pieces: Iterable[np.ndarray]) -> str:
    """Writes flat arrays of bytes, waits until the disk has them, and returns the file's checksum."""
    state = xxhash.xxh3_64()
    with FileIO(path, "w") as file:
        for block in _in_blocks(pieces):
            state.update(block.data)
            written = 0
            while written < len(block):
                written += _write_some(file, block[written:])
        os.fsync(file.fileno())
    return state.hexdigest()
