"""Walking and writing tar headers. `tarfile` is several times slower, and takes a cut archive for a short one."""

import binascii
import os
import tarfile
import zlib
from collections.abc import Iterator

from swinvit.errors import UserError

BLOCK = 512
END = bytes(2 * BLOCK)
MAX_HEADER_BYTES = 1 << 20  # of a long name, or of pax records

# These are the fields of a header that are read.
_NAME = slice(0, 100)
_SIZE = slice(124, 136)
_CHECKSUM = slice(148, 156)
_KIND = slice(156, 157)
_MAGIC = slice(257, 263)
_PREFIX = slice(345, 500)  # the folders of a name that is too long for its field

# These are the kinds of member.
_FILES = b"0\x007"
_LINKS_AND_SPARSE_FILES = b"12S"
_PAX_RECORDS = b"x"
_LONG_NAME = b"L"
_READ_WHOLE = _PAX_RECORDS + _LONG_NAME
_ABOUT_THE_NEXT = _READ_WHOLE + b"K"  # K is a link's long target

# An image's block map is a comment in its pax header, which POSIX has every reader ignore.
_MAP_LABEL = "swinvit block map "
_MAP_RECORD = b" comment=" + _MAP_LABEL.encode()

_BINARY_NUMBER = 0x80  # the first byte of a number that is too large for octal digits
_BLANK_CHECKSUM = 8 * ord(" ")  # a header's checksum counts its own field as spaces
_ADLER_MODULUS = 65521
_SHORTEST_PAX_RECORD = len(b"4 =\n")

_SHORT_READ = 1 << 13  # after a large member, this fetches just the next few headers
_LONG_READ = 1 << 18  # among small members, it pays to read on in bulk
_END_READ = 1 << 20  # for checking that only zeros follow the last member

_CUT = (
    "Either its download broke off, or its writer was never closed. Fetch it again, or close the writer and rewrite it."
)
_COMPRESSED = {b"\x1f\x8b": "gzipped", b"BZh": "compressed", b"\xfd7zXZ": "compressed", b"PAR1": "a parquet file"}


class DamagedShard(UserError):
    def __init__(self, shard: str, offset: int, fault: str, remedy: str = "Fetch or write the shard again.") -> None:
        super().__init__(shard, offset, fault, remedy)
        self.shard = shard
        self.offset = offset
        self.fault = fault
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.shard}, offset {self.offset}: {self.fault}. {self.remedy}"


def _number(field: bytes) -> int:
    if field[0] == _BINARY_NUMBER:
        return int.from_bytes(field[1:])
    return int(field.strip(b"\0 ") or b"0", 8)


def _checksum_matches(header: bytes) -> bool:
    # The low half of Adler-32 is one plus the sum of the bytes, and is ten times quicker than sum().
    stored = header[_CHECKSUM]
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(stored) + _BLANK_CHECKSUM
    return (total - _number(stored)) % _ADLER_MODULUS == 0


def is_ustar(block: bytes) -> bool:
    """Says whether this block has the mark of a POSIX or GNU tar header."""
    return block[_MAGIC].startswith(b"ustar")


def announces(header: bytes, size: int) -> bool:
    """Says whether this block is the header of a member of that size."""
    try:
        return _number(header[_SIZE]) == size and _checksum_matches(header)
    except (ValueError, IndexError):
        return False


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """A record is `<its own length> <key>=<value>` and a newline."""
    records = {}
    while data:
        length = int(data[: data.index(b" ")])
        if length < _SHORTEST_PAX_RECORD:
            raise ValueError
        _, _, assignment = data[: length - 1].partition(b" ")
        key, _, value = assignment.partition(b"=")
        records[key] = value
        data = data[length:]
    return records


class TarWalker:
    """The files of the tar that fills [start, end) of an open file, found without reading their contents."""

    def __init__(self, descriptor: int, name: str, start: int, end: int) -> None:
        self.descriptor = descriptor
        self.name = name
        self.start = start
        self.end = end
        self.buffer = b""
        self.buffer_at = start

    def read(self, offset: int, size: int) -> bytes:
        at = offset - self.buffer_at
        if at < 0 or at + size > len(self.buffer):
            skipped = at - len(self.buffer)
            ahead = _LONG_READ if skipped < _SHORT_READ else _SHORT_READ
            left = max(0, self.end - offset)
            self.buffer = os.pread(self.descriptor, min(max(size, ahead), left), offset)
            self.buffer_at = offset
            at = 0
        return self.buffer[at : at + size]

    def _check_end(self, offset: int) -> None:
        for at in range(offset, self.end, _END_READ):
            if self.read(at, _END_READ).strip(b"\0"):
                raise DamagedShard(self.name, offset, "a blank header stands before more data")

    def _refuse_compressed(self, start: bytes) -> None:
        for magic, kind in _COMPRESSED.items():
            if start.startswith(magic) and not is_ustar(start):
                remedy = "It cannot be read by offset: convert it with `swinvit pack`."
                raise DamagedShard(self.name, self.start, f"the shard is {kind}", remedy)

    def members(self) -> Iterator[tuple[str, int, int]]:
        """Yields each file's name, the offset of its contents, and its size."""
        offset = self.start
        long_name: bytes | None = None  # these two come from a header before the member's own
        long_size: int | None = None
        while True:
            header = self.read(offset, BLOCK)
            if offset == self.start:
                self._refuse_compressed(header)
            if len(header) < BLOCK:
                raise DamagedShard(self.name, offset, "the tar is cut short", _CUT)
            if not header[_CHECKSUM.start] and not header.strip(b"\0"):  # one byte rules out nearly every header
                self._check_end(offset)
                return
            kind = header[_KIND]
            try:
                size = _number(header[_SIZE]) if long_size is None else long_size
                if size < 0 or not _checksum_matches(header) or (kind in _READ_WHOLE and size > MAX_HEADER_BYTES):
                    raise ValueError
                if offset + BLOCK + size > self.end:
                    raise DamagedShard(self.name, offset, "the tar is cut short inside this member", _CUT)
                if kind == _PAX_RECORDS:
                    data = self.read(offset + BLOCK, size)
                    if b" path=" in data or b" size=" in data:
                        records = _pax_records(data)
                        long_name = records.get(b"path")
                        long_size = int(records[b"size"]) if b"size" in records else None
                elif kind == _LONG_NAME:
                    long_name = self.read(offset + BLOCK, size).rstrip(b"\0")
            except ValueError:
                raise DamagedShard(self.name, offset, "this is not a valid tar header") from None
            if kind in _FILES:
                name = long_name or header[_NAME].partition(b"\0")[0]
                # GNU's headers have another magic, and keep other things where POSIX has the prefix.
                if header[_PREFIX.start] and not long_name and header[_MAGIC] == b"ustar\0":
                    name = header[_PREFIX].partition(b"\0")[0] + b"/" + name
                yield name.decode(errors="surrogateescape"), offset + BLOCK, size
            elif kind in _LINKS_AND_SPARSE_FILES:
                remedy = "Write the tar again with --dereference --hard-dereference and without --sparse."
                raise DamagedShard(self.name, offset, "this member is a link or a sparse file", remedy)
            if kind not in _ABOUT_THE_NEXT:
                long_name = None
                long_size = None
            offset += BLOCK + size + -size % BLOCK  # the contents are padded to whole blocks


_MODE_AND_OWNERS = b"0000444\0" + b"0000000\0" * 2
_NO_TIME = b"00000000000\0"
# What follows the checksum is always the same: a plain file, no link, and POSIX's magic.
_TAIL = (b"0" + bytes(100) + b"ustar\x0000").ljust(BLOCK - _CHECKSUM.stop, b"\0")
_TAIL_SUM = sum(_TAIL) + _BLANK_CHECKSUM


def header(name: str, size: int, block_map: bytes = b"") -> bytes:
    """Returns a file's header, with no time or owner, so that packing twice gives the same bytes."""
    if len(name) > _NAME.stop or not name.isascii() or block_map:
        info = tarfile.TarInfo(name)
        info.size = size
        info.mode = 0o444
        if block_map:
            info.pax_headers = {"comment": _MAP_LABEL + binascii.b2a_base64(block_map, newline=False).decode()}
        return info.tobuf(tarfile.PAX_FORMAT)
    padded_name = name.encode().ljust(_NAME.stop, b"\0")
    head = b"%s%s%011o\0%s" % (padded_name, _MODE_AND_OWNERS, size, _NO_TIME)
    checksum = (zlib.adler32(head) & 0xFFFF) - 1 + _TAIL_SUM
    return b"%s%06o\0 %s" % (head, checksum, _TAIL)


def map_room(map_bytes: int) -> int:
    """Returns how far before its image's own header a block map of at most that size may begin."""
    return map_bytes * 4 // 3 + 2 * BLOCK if map_bytes else 0


def map_in(data: bytes, start: int, stop: int) -> bytes:
    """Returns the last block map in that stretch of a tar. The map itself tells which image it belongs to."""
    label_at = data.rfind(_MAP_RECORD, start, stop)
    if label_at < 0:
        return b""
    try:
        return binascii.a2b_base64(data[label_at + len(_MAP_RECORD) : data.index(b"\n", label_at, stop)])
    except ValueError:
        return b""


def padding(size: int) -> bytes:
    """Returns the zeros that fill the last block of a member of that size."""
    return bytes(-size % BLOCK)
