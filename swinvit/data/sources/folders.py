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
LIST_REMEDY = "Paths start at the list's folder. Restore it, or mend its line."
MAX_STORED_SIZE = 2**32 - 1  # a sample's size is a uint32


def short_key(name: str, folders: int = 0) -> str:
    """Returns the last part of a path that has no extension, with that many of its folders. A key cannot hold a dot."""
    return "/".join(name.split("/")[-1 - folders :]).replace(".", "_")


def _is_among(key: str, sorted_hashes: np.ndarray) -> bool:
    wanted = np.uint64(key_hash(key))
    at = sorted_hashes.searchsorted(wanted)
    return bool(at < len(sorted_hashes) and sorted_hashes[at] == wanted)


def longer_keys(names: Iterable[str], name_at: Callable[[int], str]) -> dict[int, str]:
    """Returns keys for the rows whose `short_key` is not unique: with as many folders as it takes, then a number."""
    hashes = np.fromiter((key_hash(short_key(name)) for name in names), np.uint64)
    taken, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    clashing = {row: name_at(row) for row in np.flatnonzero(counts[inverse] > 1).tolist()}

    keys: dict[int, str] = {}
    deepest = max((name.count("/") for name in clashing.values()), default=0)
    for folders in range(1, deepest + 1):
        tried = {row: short_key(name, folders) for row, name in clashing.items() if row not in keys}
        uses = Counter([*tried.values(), *keys.values()])
        keys |= {row: key for row, key in tried.items() if uses[key] == 1}

    used = set(keys.values())
    repeats = Counter[str]()
    for row in sorted(clashing.keys() - keys.keys()):
        stem = short_key(clashing[row])
        key = stem
        while key in used or (key != stem and _is_among(key, taken)):
            repeats[stem] += 1
            key = f"{stem}_{repeats[stem] + 1}"
        keys[row] = key
        used.add(key)
    return keys


def _keys_of(paths: Sequence[str]) -> list[str]:
    # What the first and the last path have in common, all of them have.
    common = os.path.commonpath([os.path.dirname(min(paths)), os.path.dirname(max(paths))])
    start = len(common.rstrip("/")) + 1
    stems = [path[start:].rpartition(".")[0] for path in paths]
    longer = longer_keys(stems, stems.__getitem__)
    return [longer.get(row) or short_key(stem) for row, stem in enumerate(stems)]


def _stamp_of(name: str, path: str, keeps_missing: bool) -> tuple[int, int, int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        if keeps_missing:
            return 0, 0, 0, 0
        remedy = "Restore it, or remove the link." if os.path.islink(path) else LIST_REMEDY
        raise UserError(f"{name} names {path}: {error.strerror}. {remedy}") from None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def from_files(
    name: str,
    paths: Sequence[str],
    labels: Sequence[Sequence[int]],
    classes: list[str] | None,
    keeps_missing: bool = False,
) -> Dataset:
    """`labels` has a list for each image."""
    if not paths:
        raise UserError(f"{name} holds no image or shard. Images end in {', '.join(IMAGE_EXTENSIONS)}; shards in tar.")
    keys = _keys_of(paths)
    with_progress = track(paths, f"Checking the files of {name}", len(paths))
    stamps = np.fromiter((_stamp_of(name, path, keeps_missing) for path in with_progress), FILE_STAMP)
    samples = np.zeros(len(paths), SAMPLE)
    samples["key_hash"] = np.fromiter(map(key_hash, keys), np.uint64)
    samples["label"] = [own[0] if own else UNLABELLED for own in labels]
    samples["size"] = np.minimum(stamps["size"], MAX_STORED_SIZE)
    pairs = [(row, label) for row, own in enumerate(labels) for label in own[1:]]
    extra = np.array(pairs, np.int64).reshape(-1, 2)  # [labels, (row, label)]
    first_labels = samples["label"][samples["label"] >= 0]
    return Dataset(
        name=name,
        fingerprint=digest(samples.tobytes(), classes, extra.tobytes()),
        samples=samples,
        keys=Strings.of(keys),
        class_counts=np.bincount(first_labels, minlength=extra[:, 1].max(initial=-1) + 1),
        classes=classes,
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
    labels_of = {class_name: [label] for label, class_name in enumerate(classes)}
    paths = [str(path) for path, _ in images]
    labels = [labels_of[class_name] for _, class_name in images]
    return from_files(name, paths, labels, classes)


def subfolders(folder: Path) -> list[Path]:
    """Returns the visible subfolders, sorted. A file has none."""
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return sorted(Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(HIDDEN))


def holds_images(folder: Path) -> bool:
    """Says whether images lie in the folder itself. Those in subfolders do not count."""
    if not folder.is_dir():
        return False
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(IMAGE_SUFFIXES) and entry.name[0] != "." for entry in entries)


def first_file_under(folder: Path, suffixes: tuple[str, ...]) -> Path | None:
    """Returns any visible file with one of those endings, at any depth."""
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
    found = []
    entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    with_progress = entries if above else track(entries, f"Listing {folder}", len(entries))
    for entry in with_progress:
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
    """Says why the subfolders may not be classes, though a class may have subfolders of its own.

    `parents` are the folders that hold images, relative to the data set's.
    """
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
    are_all_alike = len(nested) > 1 and len(set(map(frozenset, nested.values()))) == 1
    if shared or are_all_alike:
        example = shared[0] if shared else min(uses)
        return f"several of its subfolders hold the same folders, such as {example}"
    if len(nested) == 1 and len(tops) <= 2:
        return f"{next(iter(nested))} holds folders of images itself"
    return None


def from_folder(folder: Path, keeps_missing: bool = False) -> Dataset:
    """Each subfolder is a class. Images outside any have no label."""
    others = Counter[str]()
    paths = _images_under(str(folder), others)
    start = len(str(folder)) + 1
    parents = [path[start:].rpartition("/")[0] for path in paths]
    tops = {parent: parent.partition("/")[0] for parent in set(parents)}
    classes = sort_classes(set(tops.values()) - {""})
    labels_of = {name: [label] for label, name in enumerate(classes)}
    labels = [labels_of.get(tops[parent], []) for parent in parents]
    dataset = from_files(str(folder), paths, labels, classes or None, keeps_missing)
    tables = []
    if not classes and ("csv" in others or "tsv" in others):
        tables = list(folder.glob("*.[ct]sv"))
    doubt = f"{tables[0]} may hold its labels" if tables else _doubt_about(list(tops))
    return replace(dataset, other_files=dict(others), doubt=doubt)
