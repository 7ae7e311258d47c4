"""The explicit form, `train:A,val:B,test:C`, which names the splits of a folder that swinvit does not recognise."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from swinvit.data.remote.addresses import shards_in
from swinvit.data.sources.folders import holds_images, subfolders
from swinvit.data.sources.lists import LIST_SUFFIXES
from swinvit.data.split_names import ROLES, TEST, TRAIN, role_within
from swinvit.errors import UserError

FIELDS = ("image", "label")
WHOLE = ""  # the key of a PATH that is followed only by fields
_KEY = "|".join([*ROLES, *FIELDS])
# These two limit the search for what to suggest.
MAX_DEPTH = 4
MAX_FOLDERS = 12


def explicit_parts(address: str) -> dict[str, str] | None:
    """Returns the addresses by role, and any fields, or None for an address that is not in the explicit form."""
    pieces = re.split(rf"\s*,\s*(?=(?:{_KEY}):)", address, flags=re.IGNORECASE)
    begins_with_a_key = re.match(rf"({_KEY}):(?!:)", address, re.IGNORECASE)
    has_a_key = begins_with_a_key or len(pieces) > 1
    if not has_a_key or os.path.exists(address):
        return None
    parts = {} if begins_with_a_key else {WHOLE: pieces.pop(0)}
    for part in pieces:
        name, _, value = part.partition(":")
        if name.lower() in parts or not value.strip():
            raise UserError(f"A task gives `{name}:` twice, or with nothing after it. Write train:A,val:B,test:C.")
        parts[name.lower()] = value.strip()
    names_splits = any(role in parts for role in ROLES)
    names_the_whole = WHOLE in parts
    if names_splits == names_the_whole:  # it has to do one or the other
        raise UserError("Write a task as PATH,label:FIELD or as train:A,test:B,label:FIELD.")
    return parts


def joined_parts(parts: dict[str, str]) -> str:
    return ",".join(f"{name}:{value}" if name else value for name, value in parts.items())


def _data_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    """Yields sets of class folders, folders of shards, and lists that have a split's name."""
    inner = subfolders(folder)[:MAX_FOLDERS]
    if any(each.name.lower() == "masks" for each in inner):
        return
    if sum(map(holds_images, inner)) > 1 or shards_in(folder):
        yield folder
        return
    for suffix in LIST_SUFFIXES:
        yield from (path for path in sorted(folder.glob(f"*{suffix}")) if role_within(path.stem))
    if depth < MAX_DEPTH:
        for each in inner:
            yield from _data_under(each, depth + 1)


def explicit_form(root: Path) -> str:
    """Returns sentences that show what to type, filled in with what the folder holds."""
    found = list(_data_under(root))[:MAX_FOLDERS]
    parts: dict[str, str] = {}
    for path in found:
        if role := role_within(str(path.relative_to(root))):
            parts.setdefault(role, str(path))
    if TRAIN not in parts:
        unassigned = [str(path) for path in found if str(path) not in parts.values()]
        parts[TRAIN] = unassigned[0] if unassigned else "PATH"
    if not found:
        parts[TEST] = "PATH"
    in_order = {role: parts[role] for role in ROLES if role in parts}
    form = shlex.quote("NAME=" + joined_parts(in_order))
    seen = f"There is data in {', '.join(map(str, found))}. " if found else ""
    return f"{seen}Give the data that you mean, or a `path,label` list. For a task, name its splits: {form}"
