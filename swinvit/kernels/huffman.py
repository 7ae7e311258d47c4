"""Stepping through a JPEG's Huffman-coded scan, and copying parts of it, without decoding any pixel.

A scan is a row-by-row run of *units*, each of which has a few blocks of 8x8 values. A block is its mean (DC), coded as
the difference from that of its channel's previous block, and then its other coefficients (AC). Places are in bits.
A *mark* is four numbers: the bits since the previous mark, and each channel's last DC.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from swinvit.kernels.compiling import compiled

DC, AC = range(2)
LONGEST_CODE = 16
TABLE_BYTES = LONGEST_CODE + 256  # how many codes there are of each length, and then their symbols
QUICK_BITS = 10  # a code up to this long is found by one look-up
COEFFICIENTS = 64
END_OF_BLOCK = 128  # as a number of coefficients to advance by
NO_SUCH_CODE = 255  # likewise
SIXTEEN_ZEROS = 0xF0
MIN_DC, MAX_DC = -1024, 1023
FIRST_RESTART = 0xD0
END_OF_IMAGE = 0xD9
SLACK = 2048  # bytes after a stream, more than any unit takes, so that only a unit's end needs checking
MAX_BITS_A_MARK = 0xFFFF
FAILED = -1


def _word_at(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    first = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(first, [index]), ir.IntType(64).as_pointer())


@intrinsic
def _load(_: Any, array: Any, index: Any) -> Any:
    """Returns the eight bytes at any index, as a big-endian number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(builder.load(_word_at(context, builder, array, *arguments), align=1))

    return types.uint64(array, types.int64), generate


@intrinsic
def _store(_: Any, array: Any, index: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(builder.bswap(arguments[2]), _word_at(context, builder, array, *arguments[:2]), align=1)

    return types.void(array, types.int64, types.uint64), generate


@compiled(inline="always")
def _window(stream: np.ndarray, at: int) -> Any:
    """Returns at least 57 bits from that place, at the top of a word."""
    return _load(stream, at >> 3) << uint64(at & 7)


@compiled(inline="always")
def _top(window: Any, bits: int) -> int:
    return int(np.int64(window >> uint64(64 - bits)))


@compiled(inline="always")
def _has_ff(word: Any) -> bool:
    return (~word - uint64(0x0101010101010101)) & word & uint64(0x8080808080808080) != 0


@compiled()
def unstuffed(scan: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Returns the scan without escapes and markers, its length, and its number of restarts or else FAILED."""
    stream = np.empty(len(scan) + SLACK, np.uint8)
    read = written = restarts = 0
    while read + 1 < len(scan):
        if read + 8 <= len(scan) and not _has_ff(_load(scan, read)):
            _store(stream, written, _load(scan, read))
            read += 8
            written += 8
            continue
        while read + 2 < len(scan) and scan[read] != 0xFF:
            stream[written] = scan[read]
            read += 1
            written += 1
        if scan[read] != 0xFF:
            break
        marker = scan[read + 1]
        read += 2
        if marker == 0:
            stream[written] = 0xFF
            written += 1
        elif marker == FIRST_RESTART + restarts % 8:
            restarts += 1
        elif marker == END_OF_IMAGE:
            stream[written : written + SLACK] = 0
            return stream, written, restarts
        else:
            break
    return stream, 0, FAILED


@compiled(inline="always")
def _entry(kind: int, length: int, symbol: int) -> int:
    """The low byte is the bits of the code and its value. The high one is the value's for DC, and an advance for AC."""
    value_bits = symbol & 15
    if kind == DC:
        high = value_bits
    elif value_bits or symbol == SIXTEEN_ZEROS:
        high = 1 + (symbol >> 4)
    else:
        high = END_OF_BLOCK
    return length + value_bits | high << 8


@compiled()
def _quick_entries(tables: np.ndarray) -> np.ndarray:
    """Turns [channels, (DC, AC), TABLE_BYTES] into an entry for each QUICK_BITS bits, or 0 where the code is longer."""
    quick = np.zeros((len(tables), 2, 1 << QUICK_BITS), np.uint16)
    for channel in range(len(tables)):
        for kind in (DC, AC):
            table = tables[channel, kind]
            filled = 0
            symbol_at = LONGEST_CODE
            for length in range(1, QUICK_BITS + 1):
                span = 1 << QUICK_BITS - length
                for _ in range(table[length - 1]):
                    quick[channel, kind, filled : filled + span] = _entry(kind, length, table[symbol_at])
                    filled += span
                    symbol_at += 1
    return quick


@compiled(inline="always")
def _look_up(window: Any, tables: np.ndarray, quick: np.ndarray, channel: int, kind: int) -> int:
    entry = np.int64(quick[channel, kind, window >> uint64(64 - QUICK_BITS)])
    if entry:
        return int(entry)
    first_code = 0
    symbol_at = LONGEST_CODE
    for length in range(1, LONGEST_CODE + 1):
        count = int(np.int64(tables[channel, kind, length - 1]))
        if _top(window, length) < first_code + count:
            return _entry(kind, length, tables[channel, kind, symbol_at + _top(window, length) - first_code])
        first_code = 2 * (first_code + count)
        symbol_at += count
    return NO_SUCH_CODE << 8


@compiled(_nrt=False)  # it allocates nothing, and counting references to its arrays would take half of its time
def _step(stream: np.ndarray, at: int, tables: np.ndarray, quick: np.ndarray, channel: int) -> tuple[int, int, int]:
    """Returns a block's DC difference, where its AC codes start, and where it ends or else FAILED."""
    window = _window(stream, at)
    entry = _look_up(window, tables, quick, channel, DC)
    bits = entry & 255
    value_bits = entry >> 8
    if value_bits == NO_SUCH_CODE:
        return 0, at, FAILED
    difference = _top(window, bits) & (1 << value_bits) - 1
    if 2 * difference < 1 << value_bits:
        difference -= (1 << value_bits) - 1

    at += bits
    ac_start = at
    done = 1
    while done < COEFFICIENTS:  # two codes fit a window
        window = _window(stream, at)
        entry = _look_up(window, tables, quick, channel, AC)
        at += entry & 255
        done += entry >> 8
        if done < COEFFICIENTS:
            entry = _look_up(window << uint64(entry & 255), tables, quick, channel, AC)
            at += entry & 255
            done += entry >> 8
    is_sound = done == COEFFICIENTS or entry >> 8 == END_OF_BLOCK
    return difference, ac_start, at if is_sound else FAILED


@compiled()
def mark(
    scan: np.ndarray,
    tables: np.ndarray,
    channels: np.ndarray,
    across: int,
    stride: int,
    rows_a_restart: int,
    marks: np.ndarray,
) -> bool:
    """Fills `marks` [rows, marks, 4] before every `stride`-th unit and at each row's end. Says if the scan is sound.

    `channels` has the channel of each block of a unit, and a row has `across` units.
    """
    stream, length, restarts = unstuffed(scan)
    if restarts != (len(marks) - 1) // rows_a_restart:
        return False
    quick = _quick_entries(tables)
    last_dc = np.zeros(3, np.int64)
    at = marked_at = 0
    for row in range(len(marks)):
        if row % rows_a_restart == 0:
            at += -at % 8
            last_dc[:] = 0
        for number in range(marks.shape[1]):
            if at - marked_at > MAX_BITS_A_MARK:
                return False
            marks[row, number, 0] = at - marked_at
            for channel in range(3):
                marks[row, number, 1 + channel] = last_dc[channel]
            marked_at = at
            for _ in range(min(stride, across - number * stride)):
                for channel in channels:
                    difference, _, at = _step(stream, at, tables, quick, channel)
                    last_dc[channel] += difference
                    if not (0 <= at <= 8 * length and MIN_DC <= last_dc[channel] <= MAX_DC):
                        return False
    return (at + 7) // 8 == length


@compiled(inline="always")
def _put(out: np.ndarray, at: int, window: Any) -> None:
    """Writes 57 bits or more from the top of `window`, and keeps those before `at`."""
    kept = _load(out, at >> 3) & ~(~uint64(0) >> uint64(at & 7))
    _store(out, at >> 3, kept | window >> uint64(at & 7))


@compiled(_nrt=False)
def _copy(stream: np.ndarray, start: int, stop: int, out: np.ndarray, at: int) -> int:
    """Returns the place in `out` after those bits. It may write some more."""
    _put(out, at, _window(stream, start))
    lead = 8 - (at & 7)
    for done in range(lead, stop - start, 56):
        _store(out, (at + done) >> 3, _window(stream, start + done))
    return at + stop - start


@compiled(_nrt=False)
def _put_dc(difference: int, table: np.ndarray, out: np.ndarray, at: int) -> int:
    """Returns the place after the difference's code, or FAILED if the table has none for it."""
    value_bits = 0
    while abs(difference) >> value_bits:
        value_bits += 1
    value = difference if difference >= 0 else difference + (1 << value_bits) - 1
    code = 0
    symbol_at = LONGEST_CODE
    for length in range(1, LONGEST_CODE + 1):
        for _ in range(table[length - 1]):
            if table[symbol_at] == value_bits:
                _put(out, at, uint64(code << value_bits | value) << uint64(64 - length - value_bits))
                return at + length + value_bits
            code += 1
            symbol_at += 1
        code *= 2
    return FAILED


@compiled()
def cut(
    scan: np.ndarray,
    tables: np.ndarray,
    channels: np.ndarray,
    marks: np.ndarray,
    top: int,
    bottom: int,
    left: int,
    right: int,
) -> np.ndarray:
    """Returns a scan, not yet escaped, of those rows between those marks. It is empty if the marks do not fit.

    Only the first unit of each row is coded anew, since it has another predecessor now.
    """
    stream, length, _ = unstuffed(scan)
    quick = _quick_entries(tables)
    places = (marks[:bottom, :, 0].astype(np.int64) & MAX_BITS_A_MARK).cumsum().reshape(bottom, -1)
    out = np.empty(length + 4 * len(channels) * (bottom - top) + SLACK, np.uint8)
    if places[-1, -1] > 8 * length:
        return out[:0]
    written = 0
    for row in range(top, bottom):
        at = places[row, left]
        for block, channel in enumerate(channels):
            difference, ac_start, at = _step(stream, at, tables, quick, channel)
            if block == 0 or channel != channels[block - 1]:
                difference += marks[row, left, 1 + channel]
                difference -= marks[row - 1, right, 1 + channel] if row > top else 0
            written = _put_dc(difference, tables[channel, DC], out, written)
            if written == FAILED or not 0 <= at <= places[row, right]:
                return out[:0]
            written = _copy(stream, ac_start, at, out, written)
        written = _copy(stream, at, places[row, right], out, written)
    _put(out, written, ~uint64(0))  # the last byte is filled with ones
    return out[: (written + 7) // 8]
