"""An image's fingerprint: a small grey picture of it, without any frame, squashed to a square."""

from typing import NamedTuple

import numpy as np
import xxhash

from swinvit.data.images.decode import decode, glance, values_if_deep
from swinvit.kernels.compiling import compiled

VERSION = 2
SIDE = 48
DECODED_SIDE = 72  # larger than SIDE, so that enough is left once a frame is cut off
FRAME_TOLERANCE = 12  # grey levels, for JPEG's ringing
FRAME_SHARE = 0.95  # of a line's pixels must have the frame's level
# What would leave less of a side than these is a plain background, not a frame.
MIN_KEPT_SHARE = 0.2
MIN_KEPT_PIXELS = 8


@compiled()
def _flat_lines(grey: np.ndarray, level: int) -> int:
    """Returns how many rows from the top have this grey level."""
    for y in range(grey.shape[0]):
        is_at_level = np.abs(grey[y].astype(np.int32) - level) <= FRAME_TOLERANCE
        if is_at_level.mean() < FRAME_SHARE:
            return y
    return grey.shape[0]


@compiled()
def _unframed(grey: np.ndarray) -> tuple[int, int]:
    """Returns the rows inside a frame, which must have the same level on both sides, as a clear sky does not."""
    height = grey.shape[0]
    level = int(np.median(grey[0]))
    top = _flat_lines(grey, level)
    bottom = _flat_lines(grey[::-1], level)
    if top == 0 or bottom == 0 or height - top - bottom < max(MIN_KEPT_PIXELS, MIN_KEPT_SHARE * height):
        return 0, height
    return top, height - bottom


@compiled(fastmath=True)
def _resample_rows(source: np.ndarray) -> np.ndarray:
    """Resamples [H, W] to [W, SIDE] with a triangle filter. It is transposed so that a second call does the columns."""
    scale = source.shape[0] / SIDE
    reach = max(1.0, scale)
    result = np.zeros((SIDE, source.shape[1]), np.float32)
    for y in range(SIDE):
        centre = (y + 0.5) * scale
        total = np.float32(0)
        start = max(0, int(centre - reach + 0.5))
        stop = min(source.shape[0], int(centre + reach + 0.5))
        for at in range(start, stop):
            weight = np.float32(max(0.0, 1 - abs(at + 0.5 - centre) / reach))
            total += weight
            for x in range(source.shape[1]):
                result[y, x] += weight * source[at, x]
        result[y] /= total
    return np.ascontiguousarray(result.T)


@compiled()
def _thumbnail(grey: np.ndarray) -> np.ndarray:
    top, bottom = _unframed(grey)
    left, right = _unframed(grey.T)
    inside = grey[top:bottom, left:right].astype(np.float32)
    square = _resample_rows(_resample_rows(inside))
    return (square + 0.5).astype(np.uint8)


class Fingerprint(NamedTuple):
    picture: np.ndarray  # uint8 [SIDE, SIDE]
    top_hash: int  # of the image's size and top row, so images with the same pixels have the same


def fingerprint(data: bytes) -> Fingerprint:
    grey, top_row, height = glance(data, DECODED_SIDE)
    picture = _thumbnail(np.ascontiguousarray(grey))
    return Fingerprint(picture, top_hash=xxhash.xxh3_64_intdigest(top_row.tobytes(), seed=height))


def pixel_hash(data: bytes) -> int:
    deep = values_if_deep(data)
    pixels = decode(data) if deep is None else deep.astype(np.float64)
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, seed=len(pixels))
