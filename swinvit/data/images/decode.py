"""From an image file's bytes to pixels, for training, de-duplication and evaluation alike.

The format is told by content. EXIF orientation is applied, transparency is laid over white, and colour profiles and
gamma are ignored. Ordinary JPEGs go to libjpeg-turbo; everything else, and any JPEG it complains of, to Pillow.
An image with more than 8 bits is stretched over its own range, unless a `scaling` gives the data set's.
"""

import io
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from swinvit.data.dataset import MAX_IMAGE_BYTES
from swinvit.data.images.deep import Scaling, deep_values, is_deep, own_range, to_eight_bits

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_TURNED = re.compile(rb"\x12\x01[\x03\x04]\0\x01\0\0\0[\x02-\x08]|\x01\x12\0[\x03\x04]\0\0\0\x01\0(\0\0)?[\x02-\x08]")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit

Box = tuple[int, int, int, int]  # top, left, height, width


class BadImage(Exception):
    pass


class _Jpeg(NamedTuple):
    height: int
    width: int
    height_at: int | None  # where the header states the height, if decoding can stop early


def _check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadImage(f"{width}x{height} is above the limit of {MAX_PIXELS:,} pixels")


def _ordinary_jpeg(data: bytes) -> _Jpeg | None:
    """The header of an upright 8-bit grey or colour JPEG."""
    at, found, restarts = 2, None, False
    while data.startswith(b"\xff\xd8") and len(segment := data[at : at + 10]) == 10 and segment[0] == 0xFF:
        marker, end = segment[1], at + 2 + (segment[2] << 8 | segment[3])
        if marker in (0xC0, 0xC1, 0xC2) and segment[4] == 8 and segment[9] in (1, 3):
            found = _Jpeg(
                segment[5] << 8 | segment[6], segment[7] << 8 | segment[8], None if marker == 0xC2 else at + 5
            )
            _check_pixels(found.height, found.width)
        elif marker == 0xE1 and _TURNED.search(data, at, end):
            return None
        elif marker == 0xDD:
            restarts = any(segment[4:6])
        elif marker == 0xDA and found and found.height and found.width:
            return found._replace(height_at=None) if restarts else found
        at = end
    return None


def _turbo(data: bytes, jpeg: _Jpeg, shrink: int, rows: int, colours: str) -> np.ndarray | None:
    """At least the top `rows` of the image, at 1/shrink of its size. None if libjpeg-turbo has any complaint."""
    height, rows = jpeg.height, rows + 2 * shrink  # chroma is interpolated from the rows below
    if jpeg.height_at is not None and rows < height:
        # Most of the time goes into Huffman decoding, which cannot skip but can stop: claim a shorter image.
        height, data = (
            rows,
            b"".join([data[: jpeg.height_at], rows.to_bytes(2), memoryview(data)[jpeg.height_at + 2 :]]),
        )
    shape = (-(-height // shrink), -(-jpeg.width // shrink), 1 if colours == "GRAY" else len(colours))
    if min(shape[:2]) < 8 and shrink > 1:
        return None  # two scale factors could give this same size
    pixels = np.empty(shape, np.uint8)
    try:
        size = {"min_height": shape[0], "min_width": shape[1]} if shrink > 1 else {}
        if simplejpeg.decode_jpeg(data, colours, buffer=pixels, **size).shape != shape:
            return None
    except ValueError as complaint:
        # Having decoded every row asked for, it comes upon the unread ones and then the end marker.
        if height == jpeg.height or "extraneous bytes before marker 0xd9" not in str(complaint):
            return None
    return pixels


def unwrapped(data: bytes) -> bytes:
    """A few images in the raw ImageNet-21K release are gzipped."""
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return zlib.decompressobj(wbits=31).decompress(data, MAX_IMAGE_BYTES)
    except zlib.error as error:
        raise BadImage(f"broken gzip: {error}") from None


def _open(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(unwrapped(data)), formats=_FORMATS)
    _check_pixels(image.height, image.width)
    return image


@contextmanager
def _as_bad_image(data: bytes) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        if data.startswith((b"II*\0", b"MM\0*")):
            raise BadImage(
                "a kind of TIFF that is not read, such as one of many bands; save it as grey or RGB"
            ) from None
        raise BadImage("not an image" if data else "an empty file") from None
    except Exception as error:  # Pillow's plug-ins raise all kinds on damaged files
        raise BadImage(str(error)) from None


def _from_deep(data: bytes, scaling: Scaling) -> Image.Image:
    values, opacity = deep_values(unwrapped(data))
    colours = np.broadcast_to(to_eight_bits(values, scaling(values)), (*values.shape[:2], 3))
    image = Image.fromarray(np.ascontiguousarray(colours))
    if opacity is not None:
        image.putalpha(Image.fromarray(opacity.astype(np.uint8)))
    return image


def _pillow(data: bytes, scaling: Scaling = own_range) -> Image.Image:
    with _as_bad_image(data):
        image = _open(data)
        image = _from_deep(data, scaling) if is_deep(image) else ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def values_if_deep(data: bytes) -> np.ndarray | None:
    """The stored values [H, W, channels] of an image with more than 8 bits."""
    if data.startswith(b"\xff\xd8"):
        return None
    with _as_bad_image(data):
        return deep_values(unwrapped(data))[0] if is_deep(_open(data)) else None


def _shrink_for(side: int, at_least: int) -> int:
    """libjpeg-turbo has fast code for these factors only."""
    return next((shrink for shrink in (8, 4, 2) if side >= shrink * at_least), 1)


def decode(data: bytes, short_side: int | None = None, grey: bool = False, scaling: Scaling = own_range) -> np.ndarray:
    """[H, W, 3], or [H, W] if grey. With `short_side`, it may come smaller than it is, but not below that."""
    if jpeg := _ordinary_jpeg(data):
        shrink = _shrink_for(min(jpeg.height, jpeg.width), short_side) if short_side else 1
        if (pixels := _turbo(data, jpeg, shrink, jpeg.height, "GRAY" if grey else "RGB")) is not None:
            return pixels[..., 0] if grey else pixels
    image = _pillow(data, scaling)
    return np.array(image.convert("L") if grey else image)


class Glance(NamedTuple):
    grey: np.ndarray  # as `decode` gives it
    top_row: np.ndarray  # [W, 3], exactly as a whole decoding would
    height: int


def glance(data: bytes, short_side: int) -> Glance:
    if jpeg := _ordinary_jpeg(data):
        grey = _turbo(data, jpeg, _shrink_for(min(jpeg.height, jpeg.width), short_side), jpeg.height, "GRAY")
        top = _turbo(data, jpeg, 1, 1, "RGB")
        if grey is not None and top is not None:
            return Glance(grey[..., 0], top[0], jpeg.height)
    image = _pillow(data)
    return Glance(np.array(image.convert("L")), np.asarray(image.crop((0, 0, image.width, 1)))[0], image.height)


def _cut(pixels: np.ndarray, box: Box, shrink: int) -> np.ndarray:
    """From an image at 1/shrink of its size, at the nearest of its pixels."""
    top, left, height, width = box
    top, left, bottom, right = ((edge + shrink // 2) // shrink for edge in (top, left, top + height, left + width))
    return pixels[top:bottom, left:right]


def decode_boxes(
    data: bytes, choose: Callable[[int, int], list[Box]], sizes: list[int], scaling: Scaling = own_range
) -> list[np.ndarray]:
    """The boxes that `choose(height, width)` picks, decoding no more than results of those `sizes` need."""
    if jpeg := _ordinary_jpeg(data):
        boxes = choose(jpeg.height, jpeg.width)
        shrink = min(_shrink_for(min(height, width), size) for (_, _, height, width), size in zip(boxes, sizes))
        last_row = max(top + height for top, _, height, _ in boxes)
        pixels = _turbo(data, jpeg, shrink, last_row, "RGB")
        if pixels is not None:
            return [_cut(pixels, box, shrink) for box in boxes]
    pixels = np.array(_pillow(data, scaling))
    return [_cut(pixels, box, 1) for box in choose(*pixels.shape[:2])]


def describe(data: bytes) -> tuple[str, int, int]:
    """(format, height, width), having decoded enough to know that the whole image can be."""
    if (jpeg := _ordinary_jpeg(data)) and _turbo(
        data, jpeg, _shrink_for(min(jpeg[:2]), 8), jpeg.height, "GRAY"
    ) is not None:
        return "JPEG", jpeg.height, jpeg.width
    image = _pillow(data)
    return _open(data).format or "", image.height, image.width


def stored_size(data: bytes) -> tuple[int, int]:
    """(height, width) once upright. Free for an ordinary JPEG."""
    return jpeg[:2] if (jpeg := _ordinary_jpeg(data)) else _pillow(data).size[::-1]


def decodes(data: bytes) -> bool:
    try:
        return bool(describe(data))
    except BadImage:
        return False
