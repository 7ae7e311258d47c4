"""Images with more than 8 bits a value, and the one rule that brings all of a data set's to 8."""

import io
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import _Tile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION, TiffImageFile

ValueRange = tuple[float, float]  # the stored values that become black and white
Scaling = Callable[[np.ndarray], ValueRange]
FULL_RANGE = (0, 65535)
MIN_SPAN = 1 << 14  # an image that spans less would keep under 64 of the 256 levels
FAR_OFF = 20  # times the span of most of an image's values
_LOW_BYTES = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class NeedsRange(ValueError):
    pass


def _raw_mode(tile: _Tile) -> str:
    arguments = tile.args
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def is_deep(image: Image.Image) -> bool:
    """For an image that has been opened, and not yet loaded."""
    if isinstance(image, TiffImageFile):
        return bool(np.max(image.tag_v2.get(BITSPERSAMPLE, 1)) > 8)
    return image.mode[0] in "IF" or (isinstance(image, PngImageFile) and ";16" in _raw_mode(image.tile[0]))


def _with_low_bytes(tile: _Tile) -> _Tile:
    mode = _raw_mode(tile)
    swapped = mode[:-1] + _LOW_BYTES[mode[-1]]
    return tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)


def deep_values(data: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """The stored values [H, W, 1 or 3], upright, and the opacity [H, W] from 0 to 255 if there is any."""
    image = Image.open(io.BytesIO(data))
    has_planes = isinstance(image, TiffImageFile) and image.tag_v2.get(PLANAR_CONFIGURATION) == 2
    if image.mode == "CMYK" or (has_planes and image.mode[0] not in "IF"):
        raise ValueError("16-bit colour is read only as interleaved RGB, and not as CMYK or separate planes")
    if isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0:
        raise ValueError("a deep TIFF in which 0 is white is not read")
    is_grey_with_alpha = _raw_mode(image.tile[0]).startswith("LA")
    transparent = image.info.get("transparency")
    values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
    opacity = values[..., 3] if image.mode == "RGBA" else None
    if image.mode[0] not in "IF":
        # Pillow keeps only the high byte of a colour value. Told the other byte order, it keeps the low one.
        again = Image.open(io.BytesIO(data))
        first = again.tile[0]
        again.tile = [first._replace(args="RGBA")] if is_grey_with_alpha else list(map(_with_low_bytes, again.tile))
        low = np.asarray(ImageOps.exif_transpose(again))
        values = values[..., :3].astype(np.uint16) << 8 | (low[..., 1:2] if is_grey_with_alpha else low[..., :3])
    if opacity is not None and 0 < opacity.max() < MIN_SPAN >> 8:  # it has as few bits as the colours
        opacity = opacity * (255 / opacity.max())
    if transparent is not None:
        opacity = np.where((values == transparent).all(2), 0, 255)
    return values, opacity


def own_range(values: np.ndarray) -> ValueRange:
    """For looking at one image by itself. It leaves out a few far-off values, such as a map's -9999 for "no data"."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0, 1
    low, high = np.percentile(finite, [2, 98])
    near = finite[abs(finite - (low + high) / 2) <= FAR_OFF * (high - low)] if high > low else finite
    return float(near.min()), float(near.max())


def suggested_range(low: float, high: float) -> str:
    """Whole values from 0 are most likely those of a sensor with some number of bits."""
    if low >= 0 and high > 1 and high == int(high) and low < high / 2:
        low, high = 0, 2 ** int(high).bit_length() - 1
    return f"[{low:g},{high:g}]"


def _is_in_other_units(values: np.ndarray, low: float, high: float, value_range: ValueRange) -> bool:
    """Such as fractions among counts, or counts among fractions. Either would come out blank."""
    black, white = value_range
    if values.dtype.kind == "f" and low < high <= 1 and white > 255:
        return True
    return low < high and low >= white and high - white > FAR_OFF * (white - black)


def scaling_for(value_range: ValueRange | None) -> Scaling:
    """Without a range, 16 bits stand for black to white, and an image that would lose its detail is refused."""

    def checked(values: np.ndarray) -> ValueRange:
        low, high = own_range(values)
        is_16_bits = values.dtype.kind == "u" and values.itemsize == 2
        if value_range and not _is_in_other_units(values, low, high, value_range):
            return value_range
        if not value_range and is_16_bits and (high - low >= MIN_SPAN or high == low):
            return FULL_RANGE
        raise NeedsRange(
            f"it has more than 8 bits, with values from {low:g} to {high:g}, and would lose its detail. Say which "
            f"values are black and white, as in data.value_range={suggested_range(low, high)} or with --value-range; "
            "`swinvit audit` shows those of the whole data set"
        )

    return checked


def to_eight_bits(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Values outside the range are clipped, and those that are not numbers are black."""
    low, high = value_range
    scaled = (np.nan_to_num(values.astype(np.float32), nan=low) - low) * (256 / ((high - low) or 1))
    return scaled.clip(0, 255).astype(np.uint8)
