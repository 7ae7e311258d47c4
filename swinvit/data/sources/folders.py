"""Data sets whose images are files of their own, such as class folders."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from swinvit.console import track
from swinvit.data.classes import sort_classes
from swinvit.data.dataset import FILE_STAMP, IMAGE_EXTENSIONS, SAMPLE, SKIPPED, UNLABELLED, Dataset, Strings, key_hash
from swinvit.data.split_names import role_within
from swinvit.errors import UserError
from swinvit.files import digest

IMAGE_SUFFIXES = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
HIDDEN = (".", "__MACOSX")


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


def from_files(name: str, paths: Sequence[str], labels: Sequence[Sequence[int]], classes: list[str] | None) -> Dataset:
    """`labels` has a list for each image."""
    if not paths:
        raise UserError(f"{name} holds no image or shard. Images end in {', '.join(IMAGE_EXTENSIONS)}; shards in tar.")
    root = len(os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))]).rstrip("/")) + 1
    stems = [path[root:].rpartition(".")[0] for path in paths]
    longer = longer_keys(stems, stems.__getitem__)
    keys = [longer.get(row) or short_key(stem) for row, stem in enumerate(stems)]
    samples = np.zeros(len(paths), SAMPLE)
    samples["key_hash"] = np.fromiter(map(key_hash, keys), np.uint64)
    samples["label"] = [own[0] if own else UNLABELLED for own in labels]
    extra = np.array([(row, label) for row, own in enumerate(labels) for label in own[1:]], np.int64).reshape(-1, 2)
    try:
        found = map(os.stat, track(paths, f"Checking the files of {name}", len(paths)))
        stamps = np.fromiter(((s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in found), FILE_STAMP)
    except OSError as error:
        raise UserError(
            f"{name} names {error.filename}: {error.strerror}. Paths start at the list's folder. "
            f"Restore it, or mend its line."
        ) from None
    samples["size"] = np.minimum(stamps["size"], 2**32 - 1)
    return Dataset(
        name,
        digest(samples.tobytes(), classes, extra.tobytes()),
        samples,
        Strings.of(keys),
        np.bincount(samples["label"][samples["label"] >= 0], minlength=extra[:, 1].max(initial=-1) + 1),
        classes,
        files=Strings.of(paths),
        extra_labels=extra,
        skipped=int((samples["label"] == SKIPPED).sum()),
        unlabelled=int((samples["label"] == UNLABELLED).sum()),
        image_bytes=int(samples["size"].sum(dtype=np.int64)),
        file_stamps=stamps,
    )


def from_named_files(name: str, images: Sequence[tuple[Path, str]]) -> Dataset:
    """Each image comes with the name of its class."""
    classes = sort_classes(label for _, label in images)
    number = {label: [number] for number, label in enumerate(classes)}
    return from_files(name, [str(path) for path, _ in images], [number[label] for _, label in images], classes)


def subfolders(folder: Path) -> list[Path]:
    """The visible ones, sorted. None, for a file."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(HIDDEN))


def holds_images(folder: Path) -> bool:
    """Itself, and not in a subfolder."""
    if not folder.is_dir():
        return False
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.name[0] != "." for entry in entries)


def first_file_under(folder: Path, suffixes: tuple[str, ...]) -> Path | None:
    """Any visible file with one of those endings, at any depth."""
    for parent, inner, names in os.walk(folder, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith(HIDDEN))
        for name in names:
            if name.lower().endswith(suffixes) and not name.startswith("."):
                return Path(parent, name)
    return None


def _images_under(folder: str, others: Counter[str], above: frozenset[str] = frozenset()) -> list[str]:
    """Counts the suffixes of all other files in `others`."""
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} is a link to a folder above it. Remove the link.")
    found, entries = [], sorted(os.scandir(folder), key=lambda entry: entry.name)
    for entry in entries if above else track(entries, f"Listing {folder}", len(entries)):
        if entry.name.startswith(HIDDEN):
            continue
        _, dot, suffix = entry.name.lower().rpartition(".")
        if entry.is_dir():
            found += _images_under(entry.path, others, above | {real})
        elif suffix in IMAGE_EXTENSIONS:
            found.append(entry.path)
        elif dot:
            others[suffix] += 1
    return found


def _doubt_about(parents: Sequence[str]) -> str | None:
    """Given the folders that hold images, relative to the data set's. A class may have subfolders of its own."""
    inner = defaultdict(set)
    for parent in parents:
        top, _, below = parent.partition("/")
        if below:
            inner[top].add(below.rpartition("/")[2])
    nested = {top: names for top, names in sorted(inner.items()) if len(names) > 1}
    if split := next(filter(role_within, nested), None):
        return f"{split} looks like a split that has class folders of its own"
    tops = {parent.partition("/")[0] for parent in parents} - {""}
    if len(tops) > 1 and all(map(role_within, tops)):
        return f"{' and '.join(sorted(tops))} look like splits, whose images have no class folders"
    if copy := next((top for top, names in nested.items() if len(names & tops) > 1), None):
        return f"{copy} holds the other class folders once more"
    uses = Counter(name for names in nested.values() for name in names)
    shared = sorted(name for name, count in uses.items() if count > 1 and not name.isdecimal())
    if shared or (len(nested) > 1 and len(set(map(frozenset, nested.values()))) == 1):
        return f"several of its subfolders hold the same folders, such as {(shared or sorted(uses))[0]}"
    if len(nested) == 1 and len(tops) <= 2:
        return f"{next(iter(nested))} holds folders of images itself"
    return None


def from_folder(folder: Path) -> Dataset:
    """Each subfolder is a class. Images outside any have no label."""
    others = Counter[str]()
    paths = _images_under(str(folder), others)
    start = len(str(folder)) + 1
    parents = [path[start:].rpartition("/")[0] for path in paths]
    tops = {parent: parent.partition("/")[0] for parent in set(parents)}
    classes = sort_classes(set(tops.values()) - {""})
    number = {name: [label] for label, name in enumerate(classes)}
    dataset = from_files(str(folder), paths, [number.get(tops[parent], []) for parent in parents], classes or None)
    tables = [path for path in folder.glob("*.[ct]sv") if not classes] if {"csv", "tsv"} & others.keys() else []
    doubt = f"{tables[0]} may hold its labels" if tables else _doubt_about(list(tops))
    return replace(dataset, other_files=dict(others), doubt=doubt)
