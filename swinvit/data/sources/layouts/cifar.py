"""CIFAR, which does not come as image files, and so is converted once into the cache."""

import io
import pickletools
import re
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swinvit.data.fields import Fields
from swinvit.data.shards.index import merge_parts, write_part
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.source import PACKED_INDEX, is_packed, source_at
from swinvit.data.split_names import TEST, TRAIN
from swinvit.disks import cache_home
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.partials import abandoned_partials, remove, scratch_folder

MARKERS = ("test_batch", "test_batch.bin", "meta", "fine_label_names.txt")
CIFAR_BYTES = 3 * 32 * 32
MAX_ARCHIVE_MEMBER = 1 << 28


def converted_folder(*sources: Path) -> Path:
    stamps = [(str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return cache_home() / "tasks" / digest(stamps)


def write_arrays(folder: Path, images: np.ndarray, labels: Sequence[int], classes: list[str] | None) -> str:
    """As one shard of PNG files, which loses nothing."""

    def samples() -> Iterable[Sample]:
        for number, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
            yield Sample(f"{number:05d}", file.getvalue(), [int(label)])

    if not is_packed(folder):
        for partial, _ in abandoned_partials(folder.glob(".*.partial")):
            remove(partial)
        shard, scan = write_shard(folder / "images-0.tar", samples())
        with scratch_folder(folder) as scratch:
            write_part(scratch / "part", shard, scan)
            merge_parts([shard], [scratch / "part"], folder / PACKED_INDEX, classes, Fields())
    return str(folder)


def pickled_literals(data: bytes) -> dict[bytes, list[Any]]:
    """The strings and numbers that follow each of CIFAR's keys in a pickle. It is only disassembled, never run."""
    keys = {b"data", b"labels", b"fine_labels", b"coarse_labels", b"filenames", b"batch_label"}
    keys |= {b"label_names", b"fine_label_names", b"coarse_label_names", b"num_cases_per_batch", b"num_vis"}
    found: dict[bytes, list[Any]] = {}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(data):
        if not any(kind in opcode.name for kind in ("STRING", "UNICODE", "BYTES", "INT")):
            continue
        value = value.encode("latin-1") if isinstance(value, str) else value
        if isinstance(value, bytes) and value in keys:
            current = found.setdefault(value, [])
        else:
            current.append(value)
    return found


def cifar_files(path: Path) -> dict[str, bytes]:
    def wanted(name: str) -> bool:
        return (
            name.removesuffix(".bin") in ("train", "test", "test_batch")
            or "meta" in name
            or "data_batch" in name
            or "label_names" in name
        )

    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file() and wanted(file.name)}
    with tarfile.open(path, "r|*") as tar:
        members = (m for m in tar if m.isfile() and m.size < MAX_ARCHIVE_MEMBER and wanted(Path(m.name).name))
        return {Path(member.name).name: tar.extractfile(member).read() for member in members}  # type: ignore[union-attr]


def _cifar_batch(name: str, data: bytes) -> tuple[np.ndarray, list[int]]:
    if name.endswith(".bin"):  # each image follows its label, or its coarse and fine labels
        records = np.frombuffer(data, np.uint8).reshape(-1, CIFAR_BYTES + (1 if "batch" in name else 2))
        return records[:, -CIFAR_BYTES:], records[:, -CIFAR_BYTES - 1].tolist()
    literals = pickled_literals(data)
    pixels = max((value for value in literals[b"data"] if isinstance(value, bytes)), key=len)
    return np.frombuffer(pixels, np.uint8).reshape(-1, CIFAR_BYTES), literals.get(b"fine_labels") or literals[b"labels"]


def convert_cifar(path: Path) -> tuple[str, str]:
    """From the official archive, Python or binary, packed or unpacked."""
    folder = converted_folder(*(sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]))
    if all(is_packed(folder / split) for split in ("train", "test")):
        return str(folder / "train"), str(folder / "test")
    try:
        files = cifar_files(path)
        if text := files.get("batches.meta.txt") or files.get("fine_label_names.txt"):
            names = text.split()
        else:
            meta = pickled_literals(files.get("batches.meta") or files["meta"])
            names = meta.get(b"fine_label_names") or meta[b"label_names"]
        addresses = []
        for split, prefixes in (("train", ("data_batch", "train")), ("test", ("test",))):
            pixels, labels = zip(
                *(_cifar_batch(name, files[name]) for name in sorted(files) if name.startswith(prefixes))
            )
            images = np.concatenate(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            addresses.append(
                write_arrays(folder / split, images, np.concatenate(labels).tolist(), [n.decode() for n in names])
            )
    except (KeyError, ValueError, TypeError, EOFError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole CIFAR archive ({error!r}). Download it again.") from None
    return addresses[0], addresses[1]


def cifar(root: Path) -> Layout | None:
    """CIFAR-10 and CIFAR-100 (Krizhevsky, 2009)."""
    is_archive = re.fullmatch(r"cifar-10+-.*\.(tar\.gz|tgz)", root.name) and root.is_file()
    if not (is_archive or any((root / name).is_file() for name in MARKERS)):
        return None
    train, test = convert_cifar(root)
    return Layout("CIFAR", {TRAIN: source_at(Path(train), Fields()), TEST: source_at(Path(test), Fields())})
