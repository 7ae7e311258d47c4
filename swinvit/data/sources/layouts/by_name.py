"""Folders whose splits are told by their names: subfolders, lists, shards, parquet files, or timm's _info.json."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from swinvit.data.fields import NONE, Fields
from swinvit.data.remote.addresses import SHARD_SUFFIXES, shard_name, shards_in
from swinvit.data.shards.parquet import has_secret_labels
from swinvit.data.sources.folders import HIDDEN, IMAGE_SUFFIXES, first_file_under, holds_images, subfolders
from swinvit.data.sources.layouts.asking import explicit_form
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.lists import LIST_SUFFIXES
from swinvit.data.sources.source import Source, is_packed, shards_source, source_at
from swinvit.data.split_names import FOR_TRAINING, PERHAPS_FOR_TESTING, TEST, TRAIN, VAL, role_of, role_within
from swinvit.errors import UserError
from swinvit.files import read_json

TIMM_INFO = "_info.json"
ARCHIVE_SUFFIXES = (".zip", ".gz", ".tgz", ".h5", ".npz")


def packed(root: Path, fields: Fields) -> Layout | None:
    if not is_packed(root):
        return None
    inner = {role: source_at(root / role, fields) for role in (VAL, TEST) if (root / role).is_dir()}
    return Layout("a packed folder", {TRAIN: source_at(root, fields)} | inner, root=root)


def timm_shards(root: Path, fields: Fields) -> Layout | None:
    info = root / TIMM_INFO
    if not info.exists():
        return None
    splits = {}
    try:
        for name, split in read_json(info)["splits"].items():
            # Not through `expand`: a name from a data file is only ever a path, whatever it holds.
            shards = [str(root / file) for file in split["filenames"]]
            own = replace(fields, label=fields.label or split.get("alt_label") or None)
            source = Source(f"{root}#{name}", f"{root}#{name}", shards=shards, fields=own)
            role = role_of(name)
            if role and role not in splits:
                splits[role] = source
            else:
                splits[name] = source
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{info} does not list `filenames` under `splits`. Name the shards by a pattern.") from None
    return Layout("timm's shards", splits, root=root)


def shards_by_split(root: Path, fields: Fields) -> Layout | None:
    """Recognises train-0000.tar beside val-0000.tar, or Hugging Face's data/train-00000-of-00002.parquet."""
    by_role = defaultdict(list)
    for shard in shards_in(root):
        by_role[role_within(shard_name(shard))].append(shard)
    roles = [role for role in by_role if role]
    is_one_tar_a_class = len(by_role.get(None, [])) > len(roles) and all(len(by_role[role]) == 1 for role in roles)
    if len(roles) < 2 or is_one_tar_a_class:
        return None
    splits = {role: shards_source(by_role[role], f"{root}#{role}", fields) for role in roles}
    if None in by_role:
        splits["other"] = shards_source(by_role[None], f"{root}#other", fields)
    unlabelled = {}
    if TEST in by_role:
        tested = by_role[TEST][0]
        if tested.endswith(".parquet") and has_secret_labels(tested, fields):
            unlabelled[TEST] = splits.pop(TEST)
    return Layout("shards named by split", splits, unlabelled)


def _has_labels(entry: Path) -> bool:
    """ImageNet's test images lie loose in their folder, or all in one subfolder."""
    return entry.is_file() or bool(shards_in(entry)) or len(subfolders(entry)) > 1


def _entries_by_role(root: Path) -> dict[str, list[Path]]:
    found = defaultdict(list)
    with os.scandir(root) as entries:
        for entry in entries:
            stem, suffix = os.path.splitext(entry.name)
            role = role_of(stem if suffix.lower() in LIST_SUFFIXES else entry.name)
            if role and (suffix or entry.is_dir()):
                found[role].append(Path(entry.path))
    return {role: sorted(paths) for role, paths in found.items()}


def _without_unlabelled(entries: list[Path]) -> list[Path]:
    """A train.csv may give the labels of the loose images in train/, and a train.txt may repeat class folders."""
    labelled = list(filter(_has_labels, entries))
    return list(filter(Path.is_dir, labelled)) or labelled or entries


def named_splits(root: Path, fields: Fields) -> Layout | None:
    """Recognises train/ beside val/ or test/, or lists of those names."""
    found = _entries_by_role(root)
    if found and any(holds_images(folder) for folder in subfolders(root) if not role_of(folder.name)):
        # These are class folders, of which one may be called "train", as in CIFAR-100.
        for role, entries in found.items():
            found[role] = [entry for entry in entries if not holds_images(entry)]
    chosen = {role: _without_unlabelled(entries) for role, entries in found.items() if entries}
    if not chosen:
        return None
    splits = {role: source_at(entries[0], fields) for role, entries in chosen.items()}
    unlabelled = {}
    is_scored_on_val = VAL in splits and (root / "real.json").exists()
    if TEST in splits and len(splits) > 1 and (is_scored_on_val or not _has_labels(chosen[TEST][0])):
        unlabelled[TEST] = splits.pop(TEST)
    doubt = None
    tables = sorted(root.glob("*.[ct]sv"))
    if tables and TRAIN in chosen and not _has_labels(chosen[TRAIN][0]) and fields.label != NONE:
        doubt = f"{tables[0]} may hold the labels of {chosen[TRAIN][0]}. Give that file, or --label-field none."
    for role, entries in chosen.items():
        if len(entries) > 1:
            doubt = f"Both {entries[0]} and {entries[1]} could be the {role} split. {explicit_form(root)}"
    return Layout("splits by name", splits, unlabelled, root=root, doubt=doubt)


def _could_hold_test_images(entry: Path, layout: Layout) -> bool:
    """Where the splits are lists, a folder is where their images lie, unless its name says otherwise."""
    by_lists = any(source.files and source.files.is_file() for source in layout.splits.values())
    is_named_so = bool(PERHAPS_FOR_TESTING.search(entry.name))
    if entry.name.startswith(HIDDEN) or FOR_TRAINING.match(entry.name):
        return False
    if entry.is_dir():
        return (is_named_so or not by_lists) and first_file_under(entry, IMAGE_SUFFIXES + SHARD_SUFFIXES) is not None
    suffix = entry.suffix.lower()
    if is_named_so and suffix in ARCHIVE_SUFFIXES and layout.test is None:
        raise UserError(f"{entry} may hold test images, and swinvit cannot read it. Unpack it, or move it away.")
    return is_named_so and (suffix in (".tar", ".parquet") or (by_lists and suffix in LIST_SUFFIXES))


def other_splits(layout: Layout) -> dict[str, Source]:
    """Returns what a data set's folder holds that could be test images, besides the splits that swinvit would use."""
    used = [source for source in (layout.pool, layout.val, layout.test) if source]
    known = layout.splits | layout.unlabelled
    found = {name: source for name, source in known.items() if source not in used and not FOR_TRAINING.match(name)}
    root = layout.root
    if root is None or ((root / TIMM_INFO).exists() and not is_packed(root)):
        return found
    names = {source.name for source in known.values()}
    entries = subfolders(root) if is_packed(root) else sorted(root.iterdir())
    for entry in entries:
        if str(entry) not in names and _could_hold_test_images(entry, layout):
            found[entry.name] = source_at(entry, Fields())
    return found
