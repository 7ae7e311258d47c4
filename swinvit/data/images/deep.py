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
BULK_PERCENTILES = (2, 98)  # between which most of an image's values lie
# These are values of TIFF's tags.
_SEPARATE_PLANES = 2
_WHITE_IS_ZERO = 0
# A raw mode of Pillow's ends in its byte order: big, little or native.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class NeedsRange(ValueError):
    pass


def _raw_mode(tile: _Tile) -> str:
    arguments = tile.args
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _is_wide_grey(image: Image.Image) -> bool:
    """Pillow's modes of integers and floats are the only ones in which it keeps more than 8 bits."""
    return image.mode[0] in "IF"


def is_deep(image: Image.Image) -> bool:
    """The image must have been opened, and not yet loaded."""
    if isinstance(image, TiffImageFile):
        return bool(np.max(image.tag_v2.get(BITSPERSAMPLE, 1)) > 8)
    return _is_wide_grey(image) or (isinstance(image, PngImageFile) and ";16" in _raw_mode(image.tile[0]))


def _with_raw_mode(tile: _Tile, mode: str) -> _Tile:
    """A decoder's other arguments stay, such as whether a PNG is interlaced."""
    if isinstance(tile.args, tuple):
        return tile._replace(args=(mode, *tile.args[1:]))
    return tile._replace(args=mode)


def _with_low_bytes(tile: _Tile) -> _Tile:
    mode = _raw_mode(tile)
    return _with_raw_mode(tile, mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]])


def _low_bytes(data: bytes, is_grey_with_alpha: bool) -> np.ndarray:
    """Pillow keeps only the high byte of a colour value. Told the other byte order, it keeps the low one."""
    image = Image.open(io.BytesIO(data))
    if is_grey_with_alpha:
        image.tile = [_with_raw_mode(image.tile[0], "RGBA")]  # a pixel's four bytes, of which grey's low one is second
        channels = slice(1, 2)
    else:
        image.tile = list(map(_with_low_bytes, image.tile))
        channels = slice(0, 3)
    return np.asarray(ImageOps.exif_transpose(image))[..., channels]


def deep_values(data: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the stored values [H, W, 1 or 3], upright, and the opacity [H, W] from 0 to 255 if there is any."""
    image = Image.open(io.BytesIO(data))
    has_planes = isinstance(image, TiffImageFile) and image.tag_v2.get(PLANAR_CONFIGURATION) == _SEPARATE_PLANES
    if image.mode == "CMYK" or (has_planes and not _is_wide_grey(image)):
        raise ValueError("16-bit colour is read only as interleaved RGB, and not as CMYK or separate planes")
    if isinstance(image, TiffImageFile) and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        raise ValueError("a deep TIFF in which 0 is white is not read")
    is_grey_with_alpha = _raw_mode(image.tile[0]).startswith("LA")
    transparent = image.info.get("transparency")
    values = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image)))
    opacity = values[..., 3] if image.mode == "RGBA" else None
    if not _is_wide_grey(image):
        high_bytes = values[..., :3].astype(np.uint16)
        values = high_bytes << 8 | _low_bytes(data, is_grey_with_alpha)
    if opacity is not None and 0 < opacity.max() < MIN_SPAN >> 8:  # it has as few bits as the colours
        opacity = opacity * (255 / opacity.max())
    if transparent is not None:
        opacity = np.where((values == transparent).all(2), 0, 255)
    return values, opacity


def own_range(values: np.ndarray) -> ValueRange:
    """Returns the range of one image by itself, without a few far-off values such as a map's -9999 for "no data"."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0, 1
    low, high = np.percentile(finite, BULK_PERCENTILES)
    near = finite
    if high > low:
        middle = (low + high) / 2
        near = finite[abs(finite - middle) <= FAR_OFF * (high - low)]
    return float(near.min()), float(near.max())


def suggested_range(low: float, high: float) -> str:
    """Whole values from 0 are most likely those of a sensor with some number of bits."""
    if low >= 0 and high > 1 and high == int(high) and low < high / 2:
        bits = int(high).bit_length()
        low = 0
        high = 2**bits - 1
    return f"[{low:g},{high:g}]"


def _is_in_other_units(values: np.ndarray, low: float, high: float, value_range: ValueRange) -> bool:
    """Finds fractions among counts, or counts among fractions. Either would come out blank."""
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
    span = (high - low) or 1
    scaled = (np.nan_to_num(values.astype(np.float32), nan=low) - low) * (256 / span)
    return scaled.clip(0, 255).astype(np.uint8)
