"""Describing a fingerprint, and about a hundred crops of it, each by its lowest DCT coefficients."""

from typing import NamedTuple

import numpy as np

from swinvit.dedup.fingerprint import SIDE

DIMENSIONS = 48
MARGIN = 0.92  # of each view is described, which leaves out the traces of a frame and the corners of a rotation
# The crops that are searched for. Each one more costs time for every image.
MAX_TENTHS_OFF_AN_END = 3
MAX_TENTHS_OFF_A_SIDE = 4
MIN_AREA = 0.45
MAX_ASPECT = 1.3
CENTRAL_SQUARE_CUTS = (1 / 8, 1 / 6, 7 / 32)  # off each end of a 4:3, 3:2 or 16:9 picture
MAX_ORDER = 12  # more than any of the lowest DIMENSIONS waves has along one axis
AXIS_WEIGHT = 0.6  # natural images have larger amplitudes along the axes
SUBSAMPLES = 8  # of each pixel, since a view's edges fall between pixels
MID_GREY = 128
DESCRIBED_AT_ONCE = 16  # as many as stay in the cache


class Span(NamedTuple):
    """A stretch of a side that runs from 0 to 1."""

    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start


class Box(NamedTuple):
    rows: Span
    columns: Span


def _boxes() -> list[Box]:
    """Returns the box of each view. The first is the whole picture."""
    spans = []
    for off_start in range(MAX_TENTHS_OFF_AN_END + 1):
        for off_end in range(MAX_TENTHS_OFF_AN_END + 1):
            if off_start + off_end <= MAX_TENTHS_OFF_A_SIDE:
                spans.append(Span(off_start / 10, 1 - off_end / 10))
    boxes = []
    for rows in spans:
        for columns in spans:
            aspect = max(rows.length / columns.length, columns.length / rows.length)
            if rows.length * columns.length >= MIN_AREA and aspect <= MAX_ASPECT:
                boxes.append(Box(rows, columns))
    whole = Span(0.0, 1.0)
    for cut in CENTRAL_SQUARE_CUTS:
        middle = Span(cut, 1 - cut)
        boxes += [Box(whole, middle), Box(middle, whole)]
    return boxes


def _warp(box: Box) -> list[float]:
    """Returns the warp from a view's own coordinates to the picture's."""
    rows, columns = box
    return [columns.length, 0, columns.start + columns.end - 1, 0, rows.length, rows.start + rows.end - 1]


BOXES = _boxes()
WARPS = np.array([_warp(box) for box in BOXES])
_SPANS = sorted({span for box in BOXES for span in box})

_BY_FREQUENCY = sorted(np.ndindex(MAX_ORDER, MAX_ORDER), key=lambda wave: wave[0] ** 2 + wave[1] ** 2)
_DOWN, _ACROSS = np.array(_BY_FREQUENCY[1 : DIMENSIONS + 1]).T  # the first wave is only the brightness
_ORDERS = _DOWN.max() + 1
_IS_ON_AN_AXIS = (_DOWN == 0) | (_ACROSS == 0)
# Natural images' amplitudes fall as one over the frequency. This evens them out.
_WEIGHTS = (np.hypot(_DOWN, _ACROSS) * np.where(_IS_ON_AN_AXIS, AXIS_WEIGHT, 1.0)).astype(np.float32)
MIRROR = np.where(_ACROSS % 2, -1, 1).astype(np.float32)  # mirroring a picture multiplies its descriptor by this


def _cosines(span: Span) -> np.ndarray:
    """Returns the span's DCT basis [orders, SIDE], integrated over each pixel."""
    in_picture = (np.arange(SUBSAMPLES * SIDE) + 0.5) / (SUBSAMPLES * SIDE)
    centre = (span.start + span.end) / 2
    in_view = (in_picture - centre) / (MARGIN * span.length) + 0.5
    inside = (in_view >= 0) & (in_view <= 1)
    waves = np.where(inside, np.cos(np.pi * np.arange(_ORDERS)[:, None] * in_view), 0.0)
    waves[1:, inside] -= waves[1:].sum(1, keepdims=True) / inside.sum()  # blind to brightness
    by_pixel = waves.reshape(_ORDERS, SIDE, SUBSAMPLES)
    return by_pixel.sum(2) / inside.sum()


_BASIS = np.concatenate([_cosines(span) for span in _SPANS]).astype(np.float32)  # [spans * orders, SIDE]


def _picks(box: Box) -> np.ndarray:
    """Returns where a view's coefficients are in a picture's flattened spectra."""
    row = _SPANS.index(box.rows) * _ORDERS + _DOWN
    column = _SPANS.index(box.columns) * _ORDERS + _ACROSS
    return row * len(_BASIS) + column


_PICKS = np.array([_picks(box) for box in BOXES])  # [views, DIMENSIONS]


def describe(pictures: np.ndarray) -> np.ndarray:
    """Turns [n, SIDE, SIDE] into unit vectors [n, views, DIMENSIONS]. One product gives every view of a picture."""
    result = np.empty((len(pictures), len(BOXES), DIMENSIONS), np.float32)
    for start in range(0, len(pictures), DESCRIBED_AT_ONCE):
        block = slice(start, start + DESCRIBED_AT_ONCE)
        centred = pictures[block].astype(np.float32) - MID_GREY
        spectra = _BASIS @ centred @ _BASIS.T  # [block, spans * orders, spans * orders]
        coefficients = spectra.reshape(len(spectra), -1).take(_PICKS, axis=1)  # [block, views, DIMENSIONS]
        np.multiply(coefficients, _WEIGHTS, out=result[block])
    squared_norms = np.einsum("nvd,nvd->nv", result, result)
    result /= np.sqrt(squared_norms + 1e-3)[..., None]  # a blank view stays near zero
    return result
