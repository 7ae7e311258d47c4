"""Files that are written past the page cache hold exactly the bytes that they were given."""

import errno
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from swinvit.files import checksum
from swinvit.runs import direct_io

SMALL_BLOCK = 8192


def noise(lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(256, size=length, dtype=np.uint8) for length in lengths]


@given(st.lists(st.integers(0, 3 * SMALL_BLOCK), max_size=6))
@example([SMALL_BLOCK, SMALL_BLOCK])
@example([SMALL_BLOCK + 4096])
def test_pieces_of_any_lengths(tmp_path_factory, lengths):
    path = tmp_path_factory.getbasetemp() / "pieces"
    pieces = noise(lengths)
    with mock.patch.object(direct_io, "BLOCK_BYTES", SMALL_BLOCK):
        stated = direct_io.write_to_disk(path, pieces)
    assert path.read_bytes() == b"".join(piece.tobytes() for piece in pieces)
    assert stated == checksum(path)


def test_a_file_system_without_direct_io(tmp_path):
    def refusing(_file, _command, flags):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    (piece,) = noise([direct_io.BLOCK_BYTES + 5])
    with mock.patch.object(direct_io.fcntl, "fcntl", refusing):
        direct_io.write_to_disk(tmp_path / "file", [piece])
    assert (tmp_path / "file").read_bytes() == piece.tobytes()


def test_a_full_disk_is_reported():
    with pytest.raises(OSError, match="No space left"):
        direct_io.write_to_disk("/dev/full", noise([100]))


def test_a_write_that_is_cut_short_is_not_taken_for_a_whole_one(tmp_path):
    script = """
import resource, sys, numpy
from swinvit.runs.direct_io import write_to_disk
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
write_to_disk(sys.argv[1], [numpy.ones(8192, numpy.uint8)])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "file"], capture_output=True, text=True)
    assert "File too large" in done.stderr
