"""Decompressing a gzip file so that a killed run's work is kept, however large the file is.

A gzip file is a row of members, each a header, deflate blocks and a trailer with a CRC. Decompression can restart
between two blocks, given the bit at which the next begins and the last 32 kB of output, which are on disk already.
"""

import os
import struct
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import BinaryIO

from swinvit.console import say
from swinvit.data.remote.resumable import Bookmark
from swinvit.data.shards import libz
from swinvit.data.shards.tar import DamagedShard

MAGIC = b"\x1f\x8b"
TRAILER = struct.Struct("<II")  # the CRC-32 of the member's output, and its length modulo 2**32
READ_BYTES = 1 << 17
STRETCH_BYTES = 1 << 22  # output between access points: a few hundredths of a second


@dataclass(frozen=True)
class AccessPoint:
    """A place at which decompression can start."""

    read: int = 0  # bytes of the gzip file
    written: int = 0  # bytes of output
    in_member: bool = False  # before a block; otherwise before a member's header, and the rest does not count
    unused_bits: int = 0  # of the last byte read, which begin the block
    member_length: int = 0  # the member's output so far
    member_crc: int = 0


def is_gzipped(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _inflate(inflater: libz.Inflater, source: BinaryIO) -> bytes:
    if inflater.needs_input:
        data = source.read(READ_BYTES)
        if not data:  # a sound file still has a trailer to come
            raise zlib.error("the file is cut short")
        inflater.feed(data)
    return inflater.inflate()


def _enter_member(source: BinaryIO, point: AccessPoint) -> AccessPoint:
    """Passes over a header, or over the zeros that may pad a file."""
    source.seek(point.read)
    ahead = source.read(READ_BYTES)
    if padding := len(ahead) - len(ahead.lstrip(b"\0")):
        return replace(point, read=point.read + padding)
    with libz.Inflater(libz.GZIP) as inflater:
        inflater.feed(ahead)
        while not inflater.before_block:
            _inflate(inflater, source)
        return AccessPoint(point.read + inflater.bytes_read, point.written, in_member=True)


def _inflate_stretch(source: BinaryIO, target: BinaryIO, point: AccessPoint) -> AccessPoint:
    """Writes whole blocks, until there are STRETCH_BYTES of them or the member ends."""
    window_length = min(point.member_length, libz.WINDOW_BYTES)
    target.seek(point.written - window_length)
    window = target.read(window_length)
    source.seek(point.read - 1)
    last_byte = source.read(1)[0]

    length = 0
    crc = point.member_crc
    with libz.Inflater(libz.RAW) as inflater:
        inflater.restore(window, last_byte, point.unused_bits)
        while not (inflater.ended or (length >= STRETCH_BYTES and inflater.before_block)):
            output = _inflate(inflater, source)
            length += target.write(output)
            crc = zlib.crc32(output, crc)
    target.flush()

    read = point.read + inflater.bytes_read
    written = point.written + length
    member_length = point.member_length + length
    if not inflater.ended:
        return AccessPoint(read, written, True, inflater.unused_bits, member_length, crc)
    source.seek(read)
    if source.read(TRAILER.size) != TRAILER.pack(crc, member_length % 2**32):
        raise zlib.error("the data does not match the CRC and length at its end")
    return AccessPoint(read + TRAILER.size, written)


def _starting_point(bookmark: Bookmark, stamp: list[int], name: str) -> AccessPoint:
    state = bookmark.load()
    if state and state["source"] == stamp:
        point = AccessPoint(**state["point"])
        say(f"Continuing to decompress {name} at byte {point.read:,}.")
        return point
    if state:
        say(f"{name} has changed since part of it was decompressed, so that starts again.")
    bookmark.clear()
    return AccessPoint()


def gunzip(path: Path, output: Path, name: str) -> None:
    """Writes `output`, or the rest of it. Messages call the gzip file `name`."""
    status = path.stat()
    size = status.st_size
    stamp = [size, status.st_mtime_ns]
    bookmark = Bookmark(output, f"Decompressing {name}")
    point = _starting_point(bookmark, stamp, name)
    output.touch()
    os.truncate(output, point.written)
    with path.open("rb") as source, output.open("r+b") as target:
        while point.in_member or point.read < size:
            try:
                point = _inflate_stretch(source, target, point) if point.in_member else _enter_member(source, point)
            except zlib.error as error:
                raise DamagedShard(name, point.read, f"cannot decompress it ({error})", "Fetch it again.") from None
            if point.written and bookmark.is_due():
                bookmark.save(target.fileno(), point.written, {"source": stamp, "point": asdict(point)})
        bookmark.save(target.fileno(), point.written, {"source": stamp, "point": asdict(point)})
