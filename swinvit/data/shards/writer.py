"""Writing one webdataset shard, and noting for the index where each sample went."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import xxhash

from swinvit.data.dataset import Shard, digest_of_images, max_map_bytes
from swinvit.data.images.decode import decode, stored_size, values_if_deep
from swinvit.data.shards import tar
from swinvit.data.shards.scan import Scan
from swinvit.partials import atomic

JPEG_QUALITY = 90


class Sample(NamedTuple):
    key: str
    image: bytes
    labels: list[int]
    caption: str = ""


def shrunk(data: bytes, short_side: int) -> bytes:
    """Returns the image as a JPEG with that shorter side, unless it is no larger already or has more than 8 bits."""
    from swinvit.data.images.crops import resize  # torch is slow to import, and only resizing needs it

    height, width = stored_size(data)
    scale = short_side / min(height, width)
    if scale >= 1 or values_if_deep(data) is not None:
        return data
    pixels = resize(decode(data, short_side), round(height * scale), round(width * scale))
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420", fastdct=True)


def _extension(image: bytes) -> str:
    """Returns one of the few that other readers look for. They too tell the real format by content."""
    if image.startswith(b"\x89PNG"):
        return "png"
    if image[8:12] == b"WEBP":
        return "webp"
    return "jpg"


def _map_of(image: bytes) -> bytes:
    if not max_map_bytes(len(image)):
        return b""
    from swinvit.data.images.block_map import make_map  # numba is slow to import, and small images do not need it

    return make_map(image)


def _text_member(name: str, text: str) -> bytes:
    data = text.encode()
    return tar.header(name, len(data)) + data + tar.padding(len(data))


def write_shard(path: Path, samples: Iterable[Sample], block_maps: bool = False) -> tuple[Shard, Scan]:
    scan = Scan()
    hashes = []
    offset = 0
    with atomic(path) as partial, partial.open("wb", buffering=1 << 15) as file:
        for key, image, labels, caption in samples:
            header = tar.header(f"{key}.{_extension(image)}", len(image), _map_of(image) if block_maps else b"")
            scan.add(key, offset + len(header), len(image), labels, caption)
            hashes.append(xxhash.xxh3_64_intdigest(image))
            rest = tar.padding(len(image))
            if labels:
                rest += _text_member(f"{key}.cls", str(labels[0]))
            if len(labels) > 1:
                rest += _text_member(f"{key}.labels", " ".join(map(str, labels)))
            if caption:
                rest += _text_member(f"{key}.txt", caption)
            offset += file.write(header)
            offset += file.write(image)
            offset += file.write(rest)
        file.write(tar.END)
    status = path.stat()
    shard = Shard(str(path), path.name, status.st_size, status.st_mtime_ns, images=digest_of_images(hashes))
    return shard, scan
