"""Images with more than 8 bits a value, and the one rule that brings all of a data set's to 8."""

import io
import sys
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps
from PIL.ImageFile import _Tile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION, TiffImageFile

ValueRange = tuple[float, float]  # the stored values that become black and white
Scaling = Callable[[np.ndarray], ValueRange]
FULL_RANGE = (0, 65535)
MIN_SPAN = 1 << 14  # an image that spans less would keep under 64 of the 256 levels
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
    if transparent is not None:
        opacity = np.where((values == transparent).all(2), 0, 255)
    return values, opacity


def own_range(values: np.ndarray) -> ValueRange:
    """For looking at one image by itself, where only its shapes matter."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0, 1)


def suggested_range(low: float, high: float) -> str:
    """Whole values from 0 are most likely those of a sensor with some number of bits."""
    if low >= 0 and high > 1 and high == int(high) and low < high / 2:
        low, high = 0, 2 ** int(high).bit_length() - 1
    return f"[{low:g},{high:g}]"


def scaling_for(value_range: ValueRange | None) -> Scaling:
    """Without a range, 16 bits stand for black to white, and an image that would lose its detail is refused."""

    def checked(values: np.ndarray) -> ValueRange:
        low, high = own_range(values)
        if values.dtype.kind == "u" and values.itemsize == 2 and (high - low >= MIN_SPAN or high == low):
            return FULL_RANGE
        raise NeedsRange(
            f"it has more than 8 bits, with values from {low:g} to {high:g}, and would lose its detail. Say which "
            f"values are black and white, as in data.value_range={suggested_range(low, high)} or with --value-range; "
            "`swinvit audit` shows those of the whole data set"
        )

    return (lambda _: value_range) if value_range else checked


def to_eight_bits(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Values outside the range are clipped, and those that are not numbers are black."""
    low, high = value_range
    scaled = (np.nan_to_num(values.astype(np.float32), nan=low) - low) * (256 / ((high - low) or 1))
    return scaled.clip(0, 255).astype(np.uint8)
