"""An image's fingerprint: a small grey picture of it, without any frame, squashed to a square."""

from typing import NamedTuple

import numpy as np
import xxhash

from swinvit.data.images.decode import decode, glance, values_if_deep
from swinvit.dedup.compiling import compiled

VERSION = 2
SIDE = 48
DECODED_SIDE = 72
FRAME_TOLERANCE = 12  # grey levels, for JPEG's ringing
FRAME_SHARE = 0.95  # of a line's pixels
MIN_KEPT = 0.2  # of a side


@compiled()
def _flat_lines(grey: np.ndarray, level: int) -> int:
    """How many rows from the top have this grey level."""
    for y in range(grey.shape[0]):
        if (np.abs(grey[y].astype(np.int32) - level) <= FRAME_TOLERANCE).mean() < FRAME_SHARE:
            return y
    return grey.shape[0]


@compiled()
def _unframed(grey: np.ndarray) -> tuple[int, int]:
    """The rows inside a frame. Only one that has the same level on both sides counts, which a clear sky does not."""
    level = int(np.median(grey[0]))
    top, bottom = _flat_lines(grey, level), _flat_lines(grey[::-1], level)
    if top == 0 or bottom == 0 or grey.shape[0] - top - bottom < max(8, MIN_KEPT * grey.shape[0]):
        return 0, grey.shape[0]
    return top, grey.shape[0] - bottom


@compiled(fastmath=True)
def _resample_rows(source: np.ndarray) -> np.ndarray:
    """To SIDE rows with a triangle filter, transposed so that a second call does the columns."""
    scale = source.shape[0] / SIDE
    reach, result = max(1.0, scale), np.zeros((SIDE, source.shape[1]), np.float32)
    for y in range(SIDE):
        centre, total = (y + 0.5) * scale, np.float32(0)
        for at in range(max(0, int(centre - reach + 0.5)), min(source.shape[0], int(centre + reach + 0.5))):
            weight = np.float32(max(0.0, 1 - abs(at + 0.5 - centre) / reach))
            total += weight
            for x in range(source.shape[1]):
                result[y, x] += weight * source[at, x]
        result[y] /= total
    return np.ascontiguousarray(result.T)


@compiled()
def _thumbnail(grey: np.ndarray) -> np.ndarray:
    (top, bottom), (left, right) = _unframed(grey), _unframed(grey.T)
    return (_resample_rows(_resample_rows(grey[top:bottom, left:right].astype(np.float32))) + 0.5).astype(np.uint8)


class Fingerprint(NamedTuple):
    picture: np.ndarray  # uint8 [SIDE, SIDE]
    top_hash: int  # of the image's size and top row, so images with the same pixels have the same


def fingerprint(data: bytes) -> Fingerprint:
    grey, top_row, height = glance(data, DECODED_SIDE)
    return Fingerprint(_thumbnail(np.ascontiguousarray(grey)), xxhash.xxh3_64_intdigest(top_row.tobytes(), height))


def pixel_hash(data: bytes) -> int:
    deep = values_if_deep(data)
    pixels = decode(data) if deep is None else deep.astype(np.float64)
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(pixels).data, len(pixels))
