"""What a JPEG's header says (ITU-T T.81, annex B)."""

import re
from typing import NamedTuple

START = b"\xff\xd8"
END = b"\xff\xd9"
# These are the markers of segments.
BASELINE_FRAME = 0xC0
EXTENDED_FRAME = 0xC1
PROGRESSIVE_FRAME = 0xC2
HUFFMAN_TABLES = 0xC4
START_OF_SCAN = 0xDA
RESTART_INTERVAL = 0xDD
EXIF = 0xE1

_FRAMES = (BASELINE_FRAME, EXTENDED_FRAME, PROGRESSIVE_FRAME)
_SEGMENT_BYTES = 10  # the marker, the length, and a frame header up to its number of channels
# This finds an EXIF orientation from 2 to 8, in either byte order.
_TURNED = re.compile(rb"\x12\x01[\x03\x04]\0\x01\0\0\0[\x02-\x08]|\x01\x12\0[\x03\x04]\0\0\0\x01\0(\0\0)?[\x02-\x08]")

Box = tuple[int, int, int, int]  # top, left, height, width


class Segment(NamedTuple):
    marker: int
    start: int  # of its contents, which follow the marker and the length
    end: int


class Header(NamedTuple):
    height: int
    width: int
    restart_interval: int  # 0 where there are no restart markers
    frame: Segment
    segments: list[Segment]  # the last one starts the scan

    @property
    def size_at(self) -> int:
        """Where the height is stated, and the width after it, in two bytes each."""
        return self.frame.start + 1

    @property
    def can_stop_early(self) -> bool:
        return self.frame.marker != PROGRESSIVE_FRAME and not self.restart_interval


def ordinary_header(data: bytes) -> Header | None:
    """Returns the header of an upright 8-bit grey or colour JPEG, and None for any other image."""
    if not data.startswith(START):
        return None
    at = len(START)
    segments = []
    frame = None
    height = width = restart_interval = 0
    while True:
        first = data[at : at + _SEGMENT_BYTES]
        if len(first) < _SEGMENT_BYTES or first[0] != 0xFF:
            return None
        length = first[2] << 8 | first[3]  # which leaves out the marker's two bytes
        segment = Segment(first[1], at + 4, at + 2 + length)
        segments.append(segment)
        if segment.marker in _FRAMES:
            bits = first[4]
            channels = first[9]
            if bits == 8 and channels in (1, 3):
                frame = segment
                height = first[5] << 8 | first[6]
                width = first[7] << 8 | first[8]
        elif segment.marker == EXIF and _TURNED.search(data, at, segment.end):
            return None
        elif segment.marker == RESTART_INTERVAL:
            restart_interval = first[4] << 8 | first[5]
        elif segment.marker == START_OF_SCAN and frame and height and width:
            return Header(height, width, restart_interval, frame, segments)
        at = segment.end


def segment(marker: int, contents: bytes) -> bytes:
    return bytes([0xFF, marker]) + (2 + len(contents)).to_bytes(2) + contents
