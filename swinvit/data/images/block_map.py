"""Cutting a rectangle out of a JPEG without decoding the rest, which gives exactly the same pixels.

Most of decoding is Huffman's code, which can only be read from its start. So `pack` reads it once, and makes a *block
map* of where it stands every few columns. With that, the codes of any rectangle are joined into a smaller JPEG.
"""

import math
from typing import NamedTuple

import numpy as np
import simplejpeg
import xxhash

from swinvit.data.dataset import max_map_bytes
from swinvit.data.images import jpeg
from swinvit.data.images.jpeg import Box, Header
from swinvit.kernels import huffman

VERSION = 1  # it seeds the checksum, so a map of another version is not used
CHECKSUM_BYTES = 8
BLOCK_SIDE = 8
STRIDES = (16, 24, 32, 48, 64, 96, 128)  # pixels between marks; the first is taken whose map is small enough
MIN_WIDTH = 128  # a narrower picture has little to skip
DC_SYMBOLS = frozenset(range(12))
MAX_SYMBOLS = 200  # a table of 8-bit pictures has 162 at most
FIRST_AC_KEY = 16
FULL_SCAN = b"\x00\x3f\x00"  # all 64 coefficients, with all their bits
UNSAMPLED = 0x11
LUMA_SAMPLINGS = (UNSAMPLED, 0x21, 0x12, 0x22)  # its blocks across and down in a unit


class _Coding(NamedTuple):
    """How a scan is laid out and coded."""

    unit_height: int
    unit_width: int
    channels: np.ndarray  # of each block of a unit
    tables: np.ndarray  # [channels, (DC, AC), TABLE_BYTES]
    dc_definitions: bytes  # of the DC tables, as a header has them


class Piece(NamedTuple):
    data: bytes  # a JPEG
    top: int  # where it lies in the whole
    left: int
    height: int
    width: int


def _with_every_dc_symbol(table: bytes) -> bytes:
    """An optimised table lacks the differences that the whole picture had no use for. Longer codes change no others."""
    missing = bytes(sorted(DC_SYMBOLS.difference(table[huffman.LONGEST_CODE :])))
    longest = huffman.LONGEST_CODE - 1
    return table[:longest] + bytes([table[longest] + len(missing)]) + table[huffman.LONGEST_CODE :] + missing


def _tables_in(data: bytes, header: Header) -> dict[int, bytes]:
    """Returns them under their keys in the file, or none if one is damaged. Those for DC are completed."""
    tables = {}
    for marker, at, end in header.segments:
        while marker == jpeg.HUFFMAN_TABLES and at < end:
            key = data[at]
            symbols_at = at + 1 + huffman.LONGEST_CODE
            table_end = symbols_at + sum(data[at + 1 : symbols_at])
            if table_end > min(end, symbols_at + MAX_SYMBOLS):
                return {}
            table = data[at + 1 : table_end]
            tables[key] = _with_every_dc_symbol(table) if key < FIRST_AC_KEY else table
            at = table_end
    return tables


def _coding(data: bytes, header: Header) -> _Coding | None:
    """Returns None unless one scan holds the whole picture, with its channels sampled in one of the usual ways."""
    frame = data[header.frame.start + 6 : header.frame.end]  # each channel's name, sampling and quantisation
    scan = data[header.segments[-1].start + 1 : header.segments[-1].end]  # each channel's name and tables
    is_whole = scan.endswith(FULL_SCAN) and scan[: -len(FULL_SCAN) : 2] == frame[::3]
    if header.frame.marker == jpeg.PROGRESSIVE_FRAME or not is_whole or len(frame) not in (3, 9):
        return None
    luma, *chroma = frame[1::3]
    if luma not in (LUMA_SAMPLINGS if chroma else [UNSAMPLED]) or any(each != UNSAMPLED for each in chroma):
        return None

    defined = _tables_in(data, header)
    keys = [key for choice in scan[1 : -len(FULL_SCAN) : 2] for key in (choice // 16, FIRST_AC_KEY + choice % 16)]
    if not defined.keys() >= set(keys):
        return None
    tables = b"".join([defined[key].ljust(huffman.TABLE_BYTES, b"\0") for key in keys])
    across, down = divmod(luma, 16)
    return _Coding(
        unit_height=BLOCK_SIDE * down,
        unit_width=BLOCK_SIDE * across,
        channels=np.array([0] * (across * down) + [1, 2][: len(chroma)]),
        tables=np.frombuffer(tables, np.uint8).reshape(-1, 2, huffman.TABLE_BYTES),
        dc_definitions=b"".join([bytes([key]) + defined[key] for key in set(keys[::2])]),
    )


def _has_valid_codes(coding: _Coding) -> bool:
    """No table may have more codes than their lengths allow, and the code of all ones is reserved."""
    shares = coding.tables[..., : huffman.LONGEST_CODE] @ 0.5 ** np.arange(1, huffman.LONGEST_CODE + 1)
    return bool((shares < 1).all())


def _shape_of_marks(header: Header, coding: _Coding, stride: int) -> tuple[int, int, int]:
    return math.ceil(header.height / coding.unit_height), math.ceil(header.width / stride) + 1, 4


def _checksum(data: bytes, body: bytes) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(data, seed=VERSION))


def _scan_of(data: bytes, header: Header) -> np.ndarray:
    return np.frombuffer(data, np.uint8)[header.segments[-1].end :]


def make_map(data: bytes) -> bytes:
    """Returns a checksum, the stride and the marks. It is empty for an image that cannot be cut, or is too small."""
    header = jpeg.ordinary_header(data)
    coding = header and _coding(data, header)
    if not (header and coding and _has_valid_codes(coding)):
        return b""
    across = math.ceil(header.width / coding.unit_width)
    rows_a_restart, restarts_mid_row = divmod(header.restart_interval, across)
    if restarts_mid_row or header.width < MIN_WIDTH:
        return b""
    for stride in STRIDES:
        shape = _shape_of_marks(header, coding, stride)
        if stride % coding.unit_width or 2 * math.prod(shape) > max_map_bytes(len(data)):
            continue
        marks = np.empty(shape, "<i2")
        layout = across, stride // coding.unit_width, rows_a_restart or len(marks)
        if not huffman.mark(_scan_of(data, header), coding.tables, coding.channels, *layout, marks):
            break
        body = stride.to_bytes(2, "little") + marks.tobytes()
        return _checksum(data, body) + body
    return b""


def _joined(data: bytes, header: Header, coding: _Coding, height: int, width: int, scan: np.ndarray) -> bytes:
    """Returns a JPEG of that size and scan. A later table or restart interval replaces an earlier one."""
    start_of_scan = header.segments[-1]
    parts = [
        data[: header.size_at],
        height.to_bytes(2),
        width.to_bytes(2),
        data[header.size_at + 4 : start_of_scan.start - 4],
        jpeg.segment(jpeg.HUFFMAN_TABLES, coding.dc_definitions),
        jpeg.segment(jpeg.RESTART_INTERVAL, bytes(2)),
        data[start_of_scan.start - 4 : start_of_scan.end],
        scan.tobytes().replace(b"\xff", b"\xff\x00"),
        jpeg.END,
    ]
    return b"".join(parts)


def cut(data: bytes, header: Header, block_map: bytes, box: Box, shrink: int) -> Piece | None:
    """Returns a piece that holds the box, or None if the map is not this image's."""
    body = block_map[CHECKSUM_BYTES:]
    if block_map[:CHECKSUM_BYTES] != _checksum(data, body):
        return None
    coding = _coding(data, header)
    stride = int.from_bytes(body[:2], "little")
    if not coding or stride not in STRIDES:
        return None
    shape = _shape_of_marks(header, coding, stride)
    if len(body) != 2 + 2 * math.prod(shape):
        return None
    marks = np.frombuffer(body, "<i2", offset=2).reshape(shape)

    # Subsampled chroma is interpolated from its neighbours, so those are needed too.
    margin = 2 * shrink if len(coding.channels) > 3 else 0
    top, left, height, width = box
    first_row = max(0, top - margin) // coding.unit_height
    first_mark = max(0, min(left - margin, header.width - BLOCK_SIDE)) // stride
    end_row = min(shape[0], math.ceil((top + height + margin) / coding.unit_height))
    last_mark = min(shape[1] - 1, math.ceil((left + width + margin) / stride))
    scan = huffman.cut(
        _scan_of(data, header), coding.tables, coding.channels, marks, first_row, end_row, first_mark, last_mark
    )
    if not len(scan):
        return None
    top = first_row * coding.unit_height
    left = first_mark * stride
    height = min(header.height, end_row * coding.unit_height) - top
    width = min(header.width, last_mark * stride) - left
    return Piece(_joined(data, header, coding, height, width, scan), top, left, height, width)


def load_loops() -> None:
    """Maps and cuts one picture, since numba compiles a loop, or reads it from its cache, only at its first call."""
    noise = np.random.default_rng(0).integers(256, size=(MIN_WIDTH, MIN_WIDTH, 3), dtype=np.uint8)
    data = simplejpeg.encode_jpeg(noise, quality=100)
    header = jpeg.ordinary_header(data)
    assert header
    cut(data, header, make_map(data), (0, 0, BLOCK_SIDE, BLOCK_SIDE), shrink=1)
