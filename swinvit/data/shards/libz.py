"""The system's zlib, for the two things that Python's module leaves out: stopping at a block's end, and starting there.

The names are those of zlib.h, and the method is that of zlib's examples/zran.c.
"""

import ctypes
import zlib
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_ulong, c_void_p
from typing import Self

GZIP = 16 + zlib.MAX_WBITS  # input that begins with a gzip header
RAW = -zlib.MAX_WBITS  # input that begins with a deflate block
WINDOW_BYTES = 1 << zlib.MAX_WBITS  # how far back into the output a block may refer
OUTPUT_BYTES = 1 << 18

_Z_OK = 0
_Z_STREAM_END = 1
_Z_BUF_ERROR = -5

# These are the parts of `data_type`.
_UNUSED_BITS = 7
_IN_LAST_BLOCK = 64
_AT_BLOCK_END = 128


class _Stream(ctypes.Structure):
    _fields_ = (
        ("next_in", c_char_p),
        ("avail_in", c_uint),
        ("total_in", c_ulong),
        ("next_out", c_void_p),
        ("avail_out", c_uint),
        ("total_out", c_ulong),
        ("msg", c_char_p),
        ("state", c_void_p),
        ("zalloc", c_void_p),
        ("zfree", c_void_p),
        ("opaque", c_void_p),
        ("data_type", c_int),
        ("adler", c_ulong),
        ("reserved", c_ulong),
    )


_libz = ctypes.CDLL("libz.so.1")  # NumPy's and torch's wheels need it too
_libz.zlibVersion.restype = c_char_p
_libz.inflateSetDictionary.argtypes = (POINTER(_Stream), c_char_p, c_uint)


class Inflater:
    """One deflate stream. Damaged input raises `zlib.error`."""

    def __init__(self, kind: int) -> None:
        self.stream = _Stream()
        self.output = ctypes.create_string_buffer(OUTPUT_BYTES)
        self.ended = False
        version = c_char_p(_libz.zlibVersion())
        self._check(_libz.inflateInit2_(byref(self.stream), kind, version, ctypes.sizeof(_Stream)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _libz.inflateEnd(byref(self.stream))

    def _check(self, status: int) -> None:
        if status not in (_Z_OK, _Z_STREAM_END, _Z_BUF_ERROR):  # the last only says that it wants more input
            raise zlib.error(self.stream.msg.decode() if self.stream.msg else f"zlib's error {status}")

    def restore(self, window: bytes, last_byte: int, unused_bits: int) -> None:
        """Continues where a block began in the top `unused_bits` of `last_byte`, after the output `window`."""
        self._check(_libz.inflatePrime(byref(self.stream), unused_bits, last_byte >> (8 - unused_bits)))
        self._check(_libz.inflateSetDictionary(byref(self.stream), window, len(window)))

    def feed(self, data: bytes) -> None:
        self.stream.next_in = data  # ctypes keeps it alive
        self.stream.avail_in = len(data)

    def inflate(self) -> bytes:
        """The next output, up to the end of a header or block at most."""
        self.stream.next_out = ctypes.addressof(self.output)
        self.stream.avail_out = OUTPUT_BYTES
        status = _libz.inflate(byref(self.stream), zlib.Z_BLOCK)
        self._check(status)
        self.ended = status == _Z_STREAM_END
        return ctypes.string_at(self.output, OUTPUT_BYTES - self.stream.avail_out)

    @property
    def needs_input(self) -> bool:
        return self.stream.avail_in == 0

    @property
    def bytes_read(self) -> int:
        return self.stream.total_in

    @property
    def before_block(self) -> bool:
        return self.stream.data_type & (_AT_BLOCK_END | _IN_LAST_BLOCK) == _AT_BLOCK_END

    @property
    def unused_bits(self) -> int:
        return self.stream.data_type & _UNUSED_BITS
