"""Describing a fingerprint, and about a hundred crops of it, each by its lowest DCT coefficients."""

import numpy as np

from swinvit.dedup.fingerprint import SIDE

DIMENSIONS = 48
MARGIN = 0.92  # of each view is described, which leaves out the traces of a frame and the corners of a rotation
Span = tuple[float, float]


def _boxes() -> list[tuple[Span, Span]]:
    """(rows, columns) as shares of the sides. The first is the whole picture."""
    spans = [(start / 10, 1 - end / 10) for start in range(4) for end in range(4) if start + end <= 4]
    boxes = []
    for rows in spans:
        for columns in spans:
            height, width = rows[1] - rows[0], columns[1] - columns[0]
            if height * width >= 0.45 and max(height / width, width / height) <= 1.3:
                boxes.append((rows, columns))
    for cut in (1 / 8, 1 / 6, 7 / 32):  # the central square of a 4:3, 3:2 or 16:9 picture
        boxes += [((0.0, 1.0), (cut, 1 - cut)), ((cut, 1 - cut), (0.0, 1.0))]
    return boxes


BOXES = _boxes()
_SPANS = sorted({span for box in BOXES for span in box})
_WAVES = sorted(np.ndindex(12, 12), key=lambda wave: wave[0] ** 2 + wave[1] ** 2)[1 : DIMENSIONS + 1]
_DOWN, _ACROSS = np.array(_WAVES).T
_ORDERS = _DOWN.max() + 1
# Natural images' amplitudes fall as one over the frequency, and are larger along the axes. This evens them out.
_WEIGHTS = (np.hypot(_DOWN, _ACROSS) * np.where(_DOWN * _ACROSS == 0, 0.6, 1.0)).astype(np.float32)
MIRROR = (1 - 2 * (_ACROSS % 2)).astype(np.float32)  # mirroring a picture multiplies its descriptor by this

# For each view, the warp from its own coordinates to the picture's.
WARPS = np.array([[c[1] - c[0], 0, c[0] + c[1] - 1, 0, r[1] - r[0], r[0] + r[1] - 1] for r, c in BOXES])


def _cosines(span: Span) -> np.ndarray:
    """[orders, SIDE], integrated over each pixel, since a view's edges fall between pixels."""
    fine = (np.arange(8 * SIDE) + 0.5) / (8 * SIDE)
    place = (fine - sum(span) / 2) / (MARGIN * (span[1] - span[0])) + 0.5
    inside = (place >= 0) & (place <= 1)
    waves = np.cos(np.pi * np.arange(_ORDERS)[:, None] * place) * inside
    waves[1:] -= waves[1:].sum(1, keepdims=True) / inside.sum() * inside  # blind to brightness
    return waves.reshape(_ORDERS, SIDE, 8).sum(2) / inside.sum()


_BASIS = np.concatenate([_cosines(span) for span in _SPANS]).astype(np.float32)
_PICKS = np.array(
    [
        (_SPANS.index(rows) * _ORDERS + _DOWN) * len(_BASIS) + _SPANS.index(columns) * _ORDERS + _ACROSS
        for rows, columns in BOXES
    ]
)


def describe(fingerprints: np.ndarray) -> np.ndarray:
    """[n, SIDE, SIDE] -> unit vectors [n, views, DIMENSIONS]. One product gives every view of a picture."""
    result = np.empty((len(fingerprints), len(BOXES), DIMENSIONS), np.float32)
    for start in range(0, len(fingerprints), 16):  # as many as stay in the cache
        spectra = _BASIS @ (fingerprints[start : start + 16].astype(np.float32) - 128) @ _BASIS.T
        np.multiply(spectra.reshape(len(spectra), -1).take(_PICKS, axis=1), _WEIGHTS, out=result[start : start + 16])
    result /= np.sqrt(np.einsum("nvd,nvd->nv", result, result) + 1e-3)[..., None]
    return result
