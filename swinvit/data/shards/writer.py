"""Writing one webdataset shard, and noting for the index where each sample went."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import simplejpeg
import xxhash

from swinvit.data.dataset import Shard, digest_of_images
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
    """The image as a JPEG with that shorter side, unless it is no larger already or has more than 8 bits."""
    from swinvit.data.images.crops import resize  # torch is slow to import, and only resizing needs it

    height, width = stored_size(data)
    if (scale := short_side / min(height, width)) >= 1 or values_if_deep(data) is not None:
        return data
    pixels = resize(decode(data, short_side), round(height * scale), round(width * scale))
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY, colorsubsampling="420", fastdct=True)


def _extension(image: bytes) -> str:
    """One of the few that other readers look for. They too tell the real format by content."""
    return "png" if image.startswith(b"\x89PNG") else "webp" if image[8:12] == b"WEBP" else "jpg"


def write_shard(path: Path, samples: Iterable[Sample]) -> tuple[Shard, Scan]:
    scan, offset, hashes = Scan(), 0, []
    with atomic(path) as partial, partial.open("wb", buffering=1 << 15) as file:
        for key, image, labels, caption in samples:
            header = tar.header(f"{key}.{_extension(image)}", len(image))
            scan.add(key, offset + len(header), len(image), labels, caption)
            hashes.append(xxhash.xxh3_64_intdigest(image))
            rest = [bytes(-len(image) % tar.BLOCK)]
            texts = {
                "cls": labels and str(labels[0]),
                "labels": labels[1:] and " ".join(map(str, labels)),
                "txt": caption,
            }
            for field, text in texts.items():
                if text:
                    data = str(text).encode()
                    rest += [tar.header(f"{key}.{field}", len(data)), data, bytes(-len(data) % tar.BLOCK)]
            offset += file.write(header) + file.write(image) + file.write(b"".join(rest))
        file.write(tar.END)
    status = path.stat()
    return Shard(str(path), path.name, status.st_size, status.st_mtime_ns, images=digest_of_images(hashes)), scan
