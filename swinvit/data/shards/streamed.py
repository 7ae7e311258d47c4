"""Tars under bzip2 or xz, which webdataset reads from start to end."""

import bz2
import lzma
import tarfile
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path

from swinvit.data.shards import tar
from swinvit.partials import atomic

Opener = Callable[[Path], BufferedIOBase]
_OPENERS: dict[bytes, Opener] = {b"BZh": bz2.BZ2File, b"\xfd7zXZ\0": lzma.LZMAFile}


def _opener_for(path: str | Path) -> Opener | None:
    with open(path, "rb") as file:
        start = file.read(tar.BLOCK)
    if tar.is_ustar(start):  # a plain tar begins with its first file's name, which may be anything
        return None
    for magic, opener in _OPENERS.items():
        if start.startswith(magic):
            return opener
    return None


def is_streamed(path: str | Path) -> bool:
    return _opener_for(path) is not None


class _Watched:
    """Notes how a stream ends, since `tarfile` takes one that was cut between two members for a whole one."""

    def __init__(self, stream: BufferedIOBase) -> None:
        self.stream = stream
        self.length = 0
        self.tail = b""

    def read(self, size: int) -> bytes:
        data = self.stream.read(size)
        self.length += len(data)
        self.tail = (self.tail + data)[-len(tar.END) :]
        return data

    def ends_as_a_tar(self) -> bool:
        while self.read(1 << 20):
            pass
        return self.tail == tar.END


def stream_to_tar(source: Path, plain: Path, shown: str) -> None:
    from webdataset.tariterators import tar_file_iterator  # it imports torch, which takes a second

    opener = _opener_for(source)
    assert opener
    with opener(source) as stream, atomic(plain) as partial, partial.open("wb") as file:
        watched = _Watched(stream)
        try:
            for member in tar_file_iterator(watched, skip_meta=None):
                data = member["data"]
                file.writelines([tar.header(member["fname"], len(data)), data, tar.padding(len(data))])
            is_whole = watched.ends_as_a_tar()
        except (EOFError, tarfile.TarError, lzma.LZMAError, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise  # of the disk, and not of the stream
            is_whole = False
        if not is_whole:
            raise tar.DamagedShard(shown, watched.length, "the compressed tar is cut short or damaged")
        file.write(tar.END)
