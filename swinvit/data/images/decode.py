"""From an image file's bytes to pixels, for training, de-duplication and evaluation alike.

The format is told by content. EXIF orientation is applied, transparency is laid over white, and colour profiles and
gamma are ignored. Ordinary JPEGs go to libjpeg-turbo; everything else, and any JPEG it complains of, to Pillow.
An image with more than 8 bits is stretched over its own range, unless a `scaling` gives the data set's.
"""

import io
import math
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, ImageOps

from swinvit.data.dataset import MAX_IMAGE_BYTES, Encoded, max_map_bytes
from swinvit.data.images.deep import Scaling, deep_values, is_deep, own_range, to_eight_bits
from swinvit.data.images.jpeg import START, Box, Header, ordinary_header

MAX_PIXELS = 120_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit

_SHRINKS = (8, 4, 2)  # libjpeg-turbo has fast code for these factors only
_MIN_SHRUNK_SIDE = 8  # below this, two scale factors could give the same size


class BadImage(Exception):
    pass


def _check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BadImage(f"{width}x{height} is above the limit of {MAX_PIXELS:,} pixels")


def _ordinary_jpeg(data: bytes) -> Header | None:
    jpeg = ordinary_header(data)
    if jpeg:
        _check_pixels(jpeg.height, jpeg.width)
    return jpeg


def _turbo(data: bytes, jpeg: Header, shrink: int, rows: int, colours: str) -> np.ndarray | None:
    """Returns at least the top `rows` of the image at 1/shrink of its size, or None if libjpeg-turbo complains."""
    rows += 2 * shrink  # chroma is interpolated from the rows below
    height = jpeg.height
    if jpeg.can_stop_early and rows < height:
        # Most of the time goes into Huffman decoding, which cannot skip but can stop: claim a shorter image.
        height = rows
        data = b"".join([data[: jpeg.size_at], height.to_bytes(2), memoryview(data)[jpeg.size_at + 2 :]])
    out_height = math.ceil(height / shrink)
    out_width = math.ceil(jpeg.width / shrink)
    if shrink > 1 and min(out_height, out_width) < _MIN_SHRUNK_SIDE:
        return None
    channels = 1 if colours == "GRAY" else 3
    pixels = np.empty((out_height, out_width, channels), np.uint8)
    size = {"min_height": out_height, "min_width": out_width} if shrink > 1 else {}
    try:
        if simplejpeg.decode_jpeg(data, colours, buffer=pixels, **size).shape != pixels.shape:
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
        return zlib.decompressobj(wbits=16 + zlib.MAX_WBITS).decompress(data, MAX_IMAGE_BYTES)  # 16 asks for gzip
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
    eight_bits = to_eight_bits(values, scaling(values))  # [H, W, 1 or 3]
    colours = np.broadcast_to(eight_bits, (*values.shape[:2], 3))
    image = Image.fromarray(np.ascontiguousarray(colours))
    if opacity is not None:
        image.putalpha(Image.fromarray(opacity.astype(np.uint8)))
    return image


def _over_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _pillow(data: bytes, scaling: Scaling = own_range) -> Image.Image:
    with _as_bad_image(data):
        image = _open(data)
        return _over_white(_from_deep(data, scaling) if is_deep(image) else ImageOps.exif_transpose(image))


def pixels_of(image: Image.Image, scaling: Scaling) -> np.ndarray:
    """Returns [H, W, 3] for an image that Pillow has opened, by the rules for files."""
    if image.mode.startswith(("I", "F")):  # Pillow's modes of more than 8 bits
        values = np.asarray(image)[..., None]
        return to_eight_bits(values, scaling(values)).repeat(3, axis=2)
    return np.array(_over_white(ImageOps.exif_transpose(image)))


def values_if_deep(data: bytes) -> np.ndarray | None:
    """Returns the stored values [H, W, channels] of an image with more than 8 bits, and None for any other."""
    if data.startswith(START):
        return None
    with _as_bad_image(data):
        if not is_deep(_open(data)):
            return None
        values, _ = deep_values(unwrapped(data))
        return values


def _shrink_for(height: int, width: int, short_side: int) -> int:
    """Returns the largest factor that leaves the shorter side at least that long."""
    side = min(height, width)
    for shrink in _SHRINKS:
        if side >= shrink * short_side:
            return shrink
    return 1


def decode(data: bytes, short_side: int | None = None, grey: bool = False, scaling: Scaling = own_range) -> np.ndarray:
    """Returns [H, W, 3], or [H, W] if grey. With `short_side`, it may come smaller than it is, but not below that."""
    if jpeg := _ordinary_jpeg(data):
        shrink = _shrink_for(jpeg.height, jpeg.width, short_side) if short_side else 1
        pixels = _turbo(data, jpeg, shrink, jpeg.height, "GRAY" if grey else "RGB")
        if pixels is not None:
            return pixels[..., 0] if grey else pixels
    image = _pillow(data, scaling)
    return np.array(image.convert("L") if grey else image)


class Glance(NamedTuple):
    grey: np.ndarray  # as `decode` gives it
    top_row: np.ndarray  # [W, 3], exactly as a whole decoding would
    height: int


def glance(data: bytes, short_side: int) -> Glance:
    if jpeg := _ordinary_jpeg(data):
        shrink = _shrink_for(jpeg.height, jpeg.width, short_side)
        grey = _turbo(data, jpeg, shrink, jpeg.height, "GRAY")
        top = _turbo(data, jpeg, shrink=1, rows=1, colours="RGB")
        if grey is not None and top is not None:
            return Glance(grey[..., 0], top[0], jpeg.height)
    image = _pillow(data)
    top_row = np.asarray(image.crop((0, 0, image.width, 1)))[0]
    return Glance(np.array(image.convert("L")), top_row, image.height)


def _cut(pixels: np.ndarray, box: Box, shrink: int) -> np.ndarray:
    """Cuts a box from an image at 1/shrink of its size, at the nearest of its pixels."""
    top, left, height, width = box
    half = shrink // 2
    rows = slice((top + half) // shrink, (top + height + half) // shrink)
    columns = slice((left + half) // shrink, (left + width + half) // shrink)
    return pixels[rows, columns]


def _around(boxes: list[Box]) -> Box:
    top = min(box[0] for box in boxes)
    left = min(box[1] for box in boxes)
    bottom = max(top + height for top, _, height, _ in boxes)
    right = max(left + width for _, left, _, width in boxes)
    return top, left, bottom - top, right - left


def share_block_map_code(mean_image_bytes: float) -> None:
    """Call this before forking workers, or each would import numba and load the same loops for itself."""
    if max_map_bytes(int(mean_image_bytes)):
        from swinvit.data.images import block_map

        block_map.load_loops()


def _from_piece(image: Encoded, jpeg: Header, boxes: list[Box], shrink: int) -> list[np.ndarray] | None:
    """Decodes only the blocks around the boxes."""
    from swinvit.data.images import block_map  # numba is slow to import, and small images have no maps

    piece = block_map.cut(image.data, jpeg, image.block_map, _around(boxes), shrink)
    if piece is None:
        return None
    header = jpeg._replace(height=piece.height, width=piece.width)
    pixels = _turbo(piece.data, header, shrink, piece.height, "RGB")
    if pixels is None:
        return None
    return [_cut(pixels, (top - piece.top, left - piece.left, tall, wide), shrink) for top, left, tall, wide in boxes]


def decode_boxes(
    image: Encoded, choose: Callable[[int, int], list[Box]], sizes: list[int], scaling: Scaling = own_range
) -> list[np.ndarray]:
    """Returns the boxes that `choose(height, width)` picks, decoding no more than results of those `sizes` need."""
    data = image.data
    if jpeg := _ordinary_jpeg(data):
        boxes = choose(jpeg.height, jpeg.width)
        shrink = min(_shrink_for(height, width, size) for (_, _, height, width), size in zip(boxes, sizes))
        if image.block_map and (cut_out := _from_piece(image, jpeg, boxes, shrink)):
            return cut_out
        last_row = max(top + height for top, _, height, _ in boxes)
        pixels = _turbo(data, jpeg, shrink, last_row, "RGB")
        if pixels is not None:
            return [_cut(pixels, box, shrink) for box in boxes]
    pixels = np.array(_pillow(data, scaling))
    return [_cut(pixels, box, 1) for box in choose(*pixels.shape[:2])]


def describe(data: bytes) -> tuple[str, int, int]:
    """Returns the format, height and width, having decoded enough to know that the whole image can be."""
    if jpeg := _ordinary_jpeg(data):
        shrink = _shrink_for(jpeg.height, jpeg.width, _MIN_SHRUNK_SIDE)
        if _turbo(data, jpeg, shrink, jpeg.height, "GRAY") is not None:
            return "JPEG", jpeg.height, jpeg.width
    image = _pillow(data)
    return _open(data).format or "", image.height, image.width


def stored_size(data: bytes) -> tuple[int, int]:
    """Returns the height and width once upright. That costs nothing for an ordinary JPEG."""
    if jpeg := _ordinary_jpeg(data):
        return jpeg.height, jpeg.width
    image = _pillow(data)
    return image.height, image.width


def decodes(data: bytes) -> bool:
    try:
        describe(data)
    except BadImage:
        return False
    return True
