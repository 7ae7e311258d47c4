"""Data sets whose images are files of their own: class folders, and lists of paths with labels."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from swinvit.console import track
from swinvit.data.classes import sort_classes
from swinvit.data.dataset import FILE_STAMP, IMAGE_EXTENSIONS, SAMPLE, SKIPPED, UNLABELLED, Dataset, Strings, key_hash
from swinvit.errors import UserError
from swinvit.files import digest, read_lines

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
IMAGE_SUFFIXES = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
SPLITS = {name for names in SPLIT_NAMES.values() for name in names}
_IMAGE = rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})"
_ROW = re.compile(rf"""\s*("?)(.*?{_IMAGE})\s*\1\s*(?:([,;\t|]|\s)\s*(.*))?""", re.IGNORECASE)


def short_key(name: str, folders: int = 0) -> str:
    """The last part of a path without its extension, with that many of its folders. A key cannot hold a dot."""
    return "/".join(name.split("/")[-1 - folders :]).replace(".", "_")


def longer_keys(names: Iterable[str], name_at: Callable[[int], str]) -> dict[int, str]:
    """Keys for the rows whose `short_key` is not unique: with as many folders as it takes, and then a number."""
    hashes = np.fromiter((key_hash(short_key(name)) for name in names), np.uint64)
    taken, first, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    clashing = {row: name_at(row) for row in np.flatnonzero(counts[first] > 1).tolist()}
    keys: dict[int, str] = {}
    for folders in range(1, 1 + max((name.count("/") for name in clashing.values()), default=0)):
        tried = {row: short_key(name, folders) for row, name in clashing.items() if row not in keys}
        uses = Counter([*tried.values(), *keys.values()])
        keys |= {row: key for row, key in tried.items() if uses[key] == 1}
    used, numbers = set(keys.values()), Counter[str]()
    for row in sorted(clashing.keys() - keys.keys()):
        stem = key = short_key(clashing[row])
        while key in used or (
            key != stem and key_hash(key) in taken[taken.searchsorted(np.uint64(key_hash(key))) :][:1]
        ):
            numbers[stem] += 1
            key = f"{stem}_{numbers[stem] + 1}"
        keys[row] = key
        used.add(key)
    return keys


def from_files(name: str, paths: Sequence[str], labels: Sequence[int], classes: list[str] | None) -> Dataset:
    if not paths:
        raise UserError(f"{name} holds no image or shard. Images end in {', '.join(IMAGE_EXTENSIONS)}; shards in tar.")
    root = len(os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))]).rstrip("/")) + 1
    stems = [path[root:].rpartition(".")[0] for path in paths]
    longer = longer_keys(stems, stems.__getitem__)
    keys = [longer.get(row) or short_key(stem) for row, stem in enumerate(stems)]
    samples = np.zeros(len(paths), SAMPLE)
    samples["key_hash"], samples["label"] = np.fromiter(map(key_hash, keys), np.uint64), labels
    try:
        found = map(os.stat, track(paths, f"Checking the files of {name}", len(paths)))
        stamps = np.fromiter(((s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in found), FILE_STAMP)
    except OSError as error:
        raise UserError(f"{name} names {error.filename}: {error.strerror}. Restore it, or remove its line.") from None
    samples["size"] = np.minimum(stamps["size"], 2**32 - 1)
    return Dataset(
        name,
        digest(samples.tobytes(), classes),
        samples,
        Strings.of(keys),
        np.bincount(samples["label"][samples["label"] >= 0]),
        classes,
        files=Strings.of(paths),
        skipped=int((samples["label"] == SKIPPED).sum()),
        unlabelled=int((samples["label"] == UNLABELLED).sum()),
        image_bytes=int(samples["size"].sum(dtype=np.int64)),
        file_stamps=stamps,
    )


def _images_under(folder: str, above: frozenset[str] = frozenset()) -> list[str]:
    if (real := os.path.realpath(folder)) in above:
        raise UserError(f"{folder} is a link to a folder above it. Remove the link.")
    found, entries = [], sorted(os.scandir(folder), key=lambda entry: entry.name)
    for entry in entries if above else track(entries, f"Listing {folder}", len(entries)):
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if entry.is_dir():
            found += _images_under(entry.path, above | {real})
        elif entry.name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS:
            found.append(entry.path)
    return found


def first_file_under(folder: Path, suffixes: tuple[str, ...]) -> Path | None:
    """Any visible file with one of those endings, at any depth."""
    for parent, inner, names in os.walk(folder, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        for name in names:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                return Path(parent, name)
    return None


def from_folder(folder: Path) -> Dataset:
    """Each subfolder is a class. Images outside any have no label, and neither have those under train/ and test/."""
    paths = _images_under(str(folder))
    tops = [path[len(str(folder)) + 1 :].rpartition("/")[0].partition("/")[0] for path in paths]
    classes = sort_classes(set(tops) - {""})
    nested = any(path.count("/") > str(folder).count("/") + 2 for path in paths)
    if classes and {name.lower() for name in classes} <= SPLITS and (nested or len(classes) > 1):
        classes = []
    number = {name: label for label, name in enumerate(classes)}
    return from_files(str(folder), paths, [number.get(top, UNLABELLED) for top in tops], classes or None)


def read_list(path: Path) -> tuple[list[str], list[str]]:
    """The paths and labels of `path,label` lines, with a comma, semicolon, tab or space between the two."""
    paths, labels, headings = list[str](), list[str](), 0
    for number, line in read_lines(path):
        if not line.strip(',;\t| "') or (line.startswith("#") and not _ROW.fullmatch(line)):
            continue
        if not (row := _ROW.fullmatch(line.lstrip(",;\t"))):
            if paths or (headings := headings + 1) > 3:
                raise UserError(f"{path}, line {number}: {line[:80]!r} is not an image's path followed by its label.")
            continue
        separator = row[3] if row[3] and row[3] != " " else "\t"
        cells = [cell.strip() for cell in next(csv.reader([row[4] or ""], delimiter=separator), []) if cell.strip()]
        if len(cells) > 1:
            raise UserError(f"{path}, line {number}: more than a path and a label. Keep those two columns.")
        name = row[2].replace('""', '"') if row[1] else row[2]
        file = os.path.join(path.parent, name)
        paths.append(os.path.normpath(file if "\\" not in name or os.path.exists(file) else file.replace("\\", "/")))
        if not cells and re.search(r"[,;\t]", name) and not os.path.exists(paths[-1]):
            raise UserError(
                f"{path}, line {number}: the image's path must be the first column, and its label the second."
            )
        labels.append(cells[0] if cells else "")
    if not paths:
        raise UserError(f"{path} lists no image. Write one `path,label` a line.")
    return paths, labels


def from_list(path: Path) -> Dataset:
    paths, labels = read_list(path)
    given = set(labels) - {""}
    if all(re.fullmatch(r"-1|\d{1,7}", label) for label in (re.sub(r"[.,]0+$", "", label) for label in given)):
        number, classes = {label: int(re.sub(r"[.,]0+$", "", label)) for label in given}, None
    else:
        classes, spellings = sort_classes(given), dict[str, str]()
        for name in classes:
            if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)) != name:
                raise UserError(f"{path} has both {other!r} and {name!r} as labels. Spell each class one way.")
        number = {name: label for label, name in enumerate(classes)}
    return from_files(str(path), paths, [number.get(label, UNLABELLED) for label in labels], classes)
