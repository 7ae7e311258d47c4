"""Describing views of a fingerprint, such as its crops, each by its lowest DCT coefficients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from swinvit.data.dataset import blocks
from swinvit.dedup.align import warped
from swinvit.dedup.fingerprint import SIDE

DIMENSIONS = 48
MARGIN = 0.92  # of each view is described, which leaves out the traces of a frame and the corners of a rotation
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


class Pose(NamedTuple):
    """How a picture is held before a box is cut from it."""

    degrees: float = 0.0
    mirrored: bool = False

    @property
    def warp(self) -> np.ndarray:
        """From the picture so held to the picture itself, as a matrix [3, 3]."""
        cos = math.cos(math.radians(self.degrees))
        sin = math.sin(math.radians(self.degrees))
        sign = -1 if self.mirrored else 1
        return np.array([[sign * cos, -sin, 0], [sign * sin, cos, 0], [0, 0, 1]])

    def of(self, pictures: np.ndarray) -> np.ndarray:
        quarter_turns, tilt = divmod(self.degrees, 90)
        if tilt:
            return warped(pictures, self.warp[:2].ravel())
        turned = np.rot90(pictures, int(quarter_turns), axes=(1, 2))
        return turned[..., ::-1] if self.mirrored else turned


UPRIGHT = Pose()


class Framing(NamedTuple):
    """Where a view lies in its picture."""

    rows: Span
    columns: Span
    pose: Pose = UPRIGHT

    @property
    def area(self) -> float:
        return self.rows.length * self.columns.length

    @property
    def warp(self) -> np.ndarray:
        """From the view's own coordinates to the picture's, as a matrix [3, 3]."""
        rows, columns, pose = self
        for_x = [columns.length, 0, columns.start + columns.end - 1]
        for_y = [0, rows.length, rows.start + rows.end - 1]
        return pose.warp @ np.array([for_x, for_y, [0, 0, 1]])


_BY_FREQUENCY = sorted(np.ndindex(MAX_ORDER, MAX_ORDER), key=lambda wave: wave[0] ** 2 + wave[1] ** 2)
_DOWN, _ACROSS = np.array(_BY_FREQUENCY[1 : DIMENSIONS + 1]).T  # the first wave is only the brightness
_ORDERS = _DOWN.max() + 1
_IS_ON_AN_AXIS = (_DOWN == 0) | (_ACROSS == 0)
# Natural images' amplitudes fall as one over the frequency. Evening them out fully would make a descriptor
# too particular about where a crop lies, so this goes half of the way.
_WEIGHTS = (np.hypot(_DOWN, _ACROSS) ** 0.5 * np.where(_IS_ON_AN_AXIS, AXIS_WEIGHT, 1.0)).astype(np.float32)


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


class _InOnePose:
    """One product gives the coefficients of all views of a picture that share a pose."""

    def __init__(self, views: Sequence[Framing], pose: Pose) -> None:
        self.pose = pose
        self.numbers = [number for number, view in enumerate(views) if view.pose == pose]
        own = [views[number] for number in self.numbers]
        spans = sorted({span for view in own for span in (view.rows, view.columns)})
        self.basis = np.concatenate(list(map(_cosines, spans))).astype(np.float32)  # [spans * orders, SIDE]
        rows = np.array([spans.index(view.rows) * _ORDERS + _DOWN for view in own])
        columns = np.array([spans.index(view.columns) * _ORDERS + _ACROSS for view in own])
        self.picks = rows * len(self.basis) + columns  # [views, DIMENSIONS], in a picture's flattened spectra

    def coefficients(self, pictures: np.ndarray) -> np.ndarray:
        centred = self.pose.of(pictures).astype(np.float32, order="C") - MID_GREY
        spectra = self.basis @ centred @ self.basis.T  # [n, spans * orders, spans * orders]
        return spectra.reshape(len(spectra), -1).take(self.picks, axis=1)


class Describer:
    def __init__(self, views: Sequence[Framing]) -> None:
        self.count = len(views)
        self.poses = [_InOnePose(views, pose) for pose in dict.fromkeys(view.pose for view in views)]

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        """Turns [n, SIDE, SIDE] into unit vectors [n, views, DIMENSIONS]."""
        result = np.empty((len(pictures), self.count, DIMENSIONS), np.float32)
        for block in blocks(len(pictures), DESCRIBED_AT_ONCE):
            for each in self.poses:
                result[block, each.numbers] = each.coefficients(pictures[block])
        result *= _WEIGHTS
        squared_norms = np.einsum("nvd,nvd->nv", result, result)
        result /= np.sqrt(squared_norms + 1e-3)[..., None]  # a blank view stays near zero
        return result
