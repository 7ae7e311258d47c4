"""Walking and writing tar headers. `tarfile` is several times slower, and takes a cut archive for a short one."""

import os
import tarfile
import zlib
from collections.abc import Iterator

from swinvit.errors import UserError

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_HEADER_BYTES = 1 << 20
_ADLER_MODULUS = 65521
_CUT = (
    "Either its download broke off, or its writer was never closed. Fetch it again, or close the writer and rewrite it."
)
_COMPRESSED = {b"\x1f\x8b": "gzipped", b"BZh": "compressed", b"\xfd7zXZ": "compressed", b"PAR1": "a parquet file"}


class DamagedShard(UserError):
    def __init__(self, shard: str, offset: int, fault: str, remedy: str = "Fetch or write the shard again.") -> None:
        super().__init__(shard, offset, fault, remedy)
        self.shard, self.offset, self.fault, self.remedy = shard, offset, fault, remedy

    def __str__(self) -> str:
        return f"{self.shard}, offset {self.offset}: {self.fault}. {self.remedy}"


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)


def _checksum_matches(header: bytes) -> bool:
    # The low half of Adler-32 is one plus the sum of the bytes, and is ten times quicker than sum().
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(header[148:156]) + 8 * ord(" ")
    return (total - _number(header[148:156])) % _ADLER_MODULUS == 0


def announces(header: bytes, size: int) -> bool:
    """Whether this block is the header of a member of that size."""
    try:
        return _number(header[124:136]) == size and _checksum_matches(header)
    except (ValueError, IndexError):
        return False


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records = {}
    while data:
        length = int(data[: data.index(b" ")])
        if length < 4:
            raise ValueError
        key, _, value = data[: length - 1].partition(b" ")[2].partition(b"=")
        records[key], data = value, data[length:]
    return records


class TarWalker:
    """The files of the tar that fills [start, end) of an open file, found without reading their contents."""

    def __init__(self, descriptor: int, name: str, start: int, end: int) -> None:
        self.descriptor, self.name, self.start, self.end = descriptor, name, start, end
        self.buffer, self.buffer_at = b"", start

    def read(self, offset: int, size: int) -> bytes:
        at = offset - self.buffer_at
        if at < 0 or at + size > len(self.buffer):
            # Among small members read on in bulk; after a large one, just the next few headers.
            ahead = 1 << 18 if at - len(self.buffer) < 1 << 13 else 1 << 13
            self.buffer = os.pread(self.descriptor, min(max(size, ahead), max(0, self.end - offset)), offset)
            self.buffer_at, at = offset, 0
        return self.buffer[at : at + size]

    def _check_end(self, offset: int) -> None:
        for at in range(offset, self.end, 1 << 20):
            if self.read(at, 1 << 20).strip(b"\0"):
                raise DamagedShard(self.name, offset, "a blank header stands before more data")

    def _refuse_compressed(self, start: bytes) -> None:
        for magic, kind in _COMPRESSED.items():
            if start.startswith(magic) and start[257:262] != b"ustar":
                remedy = "It cannot be read by offset: convert it with `swinvit pack`."
                raise DamagedShard(self.name, self.start, f"the shard is {kind}", remedy)

    def members(self) -> Iterator[tuple[str, int, int]]:
        """(name, offset of the contents, size)"""
        offset, long_name, long_size = self.start, None, None
        while True:
            header = self.read(offset, BLOCK)
            if offset == self.start:
                self._refuse_compressed(header)
            if len(header) < BLOCK:
                raise DamagedShard(self.name, offset, "the tar is cut short", _CUT)
            if not header[148] and not header.strip(b"\0"):
                return self._check_end(offset)
            try:
                kind, size = header[156:157], _number(header[124:136]) if long_size is None else long_size
                if size < 0 or not _checksum_matches(header) or (kind in b"xL" and size > MAX_HEADER_BYTES):
                    raise ValueError
                if offset + BLOCK + size > self.end:
                    raise DamagedShard(self.name, offset, "the tar is cut short inside this member", _CUT)
                if kind == b"x":
                    data = self.read(offset + BLOCK, size)
                    if b" path=" in data or b" size=" in data:
                        records = _pax_records(data)
                        long_name, long_size = (
                            records.get(b"path"),
                            int(records[b"size"]) if b"size" in records else None,
                        )
                elif kind == b"L":
                    long_name = self.read(offset + BLOCK, size).rstrip(b"\0")
            except ValueError:
                raise DamagedShard(self.name, offset, "this is not a valid tar header") from None
            if kind in b"0\x007":
                name = long_name or header[:100].partition(b"\0")[0]
                if header[345] and not long_name and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                yield name.decode(errors="surrogateescape"), offset + BLOCK, size
            elif kind in b"12S":
                remedy = "Write the tar again with --dereference --hard-dereference and without --sparse."
                raise DamagedShard(self.name, offset, "this member is a link or a sparse file", remedy)
            if kind not in b"xLK":
                long_name = long_size = None
            offset += BLOCK + size + -size % BLOCK


_MODE_AND_OWNERS = b"0000444\0" + b"0000000\0" * 2
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - 156, b"\0")
_TAIL_SUM = sum(_TAIL) + 8 * ord(" ")


def header(name: str, size: int) -> bytes:
    """A file's header, with no time or owner, so that packing twice gives the same bytes."""
    if len(name) > 100 or not name.isascii():
        info = tarfile.TarInfo(name)
        info.size, info.mode = size, 0o444
        return info.tobuf(tarfile.PAX_FORMAT)
    head = b"%s%s%011o\x0000000000000\0" % (name.encode().ljust(100, b"\0"), _MODE_AND_OWNERS, size)
    return b"%s%06o\0 %s" % (head, (zlib.adler32(head) & 0xFFFF) - 1 + _TAIL_SUM, _TAIL)
