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
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import write_part
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.source import PACKED_INDEX, is_packed, source_at
from swinvit.data.split_names import TEST, TRAIN
from swinvit.disks import cache_home
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.partials import abandoned_partials, remove, scratch_folder

MARKERS = ("test_batch", "test_batch.bin", "meta", "fine_label_names.txt")
CIFAR_SIDE = 32
CIFAR_BYTES = 3 * CIFAR_SIDE * CIFAR_SIDE
MAX_ARCHIVE_MEMBER = 1 << 28  # CIFAR's largest file has about half as many bytes


def converted_folder(*sources: Path) -> Path:
    stamps = [(str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return cache_home() / "tasks" / digest(stamps)


def write_arrays(folder: Path, images: np.ndarray, labels: Sequence[int], classes: list[str] | None) -> str:
    """Writes the images as one shard of PNG files, which loses nothing."""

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
    """Returns the strings and numbers that follow each of CIFAR's keys in a pickle, which is read but never run."""
    keys = {b"data", b"labels", b"fine_labels", b"coarse_labels", b"filenames", b"batch_label"}
    keys |= {b"label_names", b"fine_label_names", b"coarse_label_names", b"num_cases_per_batch", b"num_vis"}
    found: dict[bytes, list[Any]] = {}
    current: list[Any] = []
    for opcode, value, _ in pickletools.genops(data):
        if not any(kind in opcode.name for kind in ("STRING", "UNICODE", "BYTES", "INT")):
            continue
        if isinstance(value, str):
            value = value.encode("latin-1")
        if isinstance(value, bytes) and value in keys:
            current = found.setdefault(value, [])
        else:
            current.append(value)
    return found


def _is_wanted(name: str) -> bool:
    if name.removesuffix(".bin") in ("train", "test", "test_batch"):
        return True
    return any(word in name for word in ("meta", "data_batch", "label_names"))


def cifar_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if file.is_file() and _is_wanted(file.name)}
    files = {}
    with tarfile.open(path, "r|*") as tar:
        for member in tar:
            name = Path(member.name).name
            if member.isfile() and member.size < MAX_ARCHIVE_MEMBER and _is_wanted(name):
                file = tar.extractfile(member)
                assert file
                files[name] = file.read()
    return files


def _cifar_batch(name: str, data: bytes) -> tuple[np.ndarray, list[int]]:
    """Returns the pixels [images, CIFAR_BYTES] and the labels."""
    if name.endswith(".bin"):
        label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one
        records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + CIFAR_BYTES)
        return records[:, label_bytes:], records[:, label_bytes - 1].tolist()
    literals = pickled_literals(data)
    longest = max((value for value in literals[b"data"] if isinstance(value, bytes)), key=len)
    pixels = np.frombuffer(longest, np.uint8).reshape(-1, CIFAR_BYTES)
    return pixels, literals.get(b"fine_labels") or literals[b"labels"]


def _class_names(files: dict[str, bytes]) -> list[str]:
    if text := files.get("batches.meta.txt") or files.get("fine_label_names.txt"):
        names = text.split()
    else:
        meta = pickled_literals(files.get("batches.meta") or files["meta"])
        names = meta.get(b"fine_label_names") or meta[b"label_names"]
    return [name.decode() for name in names]


def _convert_split(files: dict[str, bytes], prefixes: tuple[str, ...], folder: Path, classes: list[str]) -> None:
    batches = [_cifar_batch(name, files[name]) for name in sorted(files) if name.startswith(prefixes)]
    pixels, labels = zip(*batches)
    planes = np.concatenate(pixels).reshape(-1, 3, CIFAR_SIDE, CIFAR_SIDE)  # [images, 3, H, W]
    images = planes.transpose(0, 2, 3, 1)  # [images, H, W, 3]
    write_arrays(folder, images, np.concatenate(labels).tolist(), classes)


def convert_cifar(path: Path) -> tuple[str, str]:
    """Returns the training and test folders, made from the official archive: Python or binary, packed or unpacked."""
    sources = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    folder = converted_folder(*sources)
    train = folder / "train"
    test = folder / "test"
    if is_packed(train) and is_packed(test):
        return str(train), str(test)
    try:
        files = cifar_files(path)
        classes = _class_names(files)
        _convert_split(files, ("data_batch", "train"), train, classes)
        _convert_split(files, ("test",), test, classes)
    except (KeyError, ValueError, TypeError, EOFError, tarfile.TarError) as error:
        raise UserError(f"{path} is not a whole CIFAR archive ({error!r}). Download it again.") from None
    return str(train), str(test)


def cifar(root: Path) -> Layout | None:
    """CIFAR-10 and CIFAR-100 (Krizhevsky, 2009)."""
    is_archive = re.fullmatch(r"cifar-10+-.*\.(tar\.gz|tgz)", root.name) and root.is_file()
    if not (is_archive or any((root / name).is_file() for name in MARKERS)):
        return None
    train, test = convert_cifar(root)
    return Layout("CIFAR", {TRAIN: source_at(Path(train), Fields()), TEST: source_at(Path(test), Fields())})
