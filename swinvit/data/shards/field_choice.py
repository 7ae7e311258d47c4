"""Choosing which of a tar sample's fields are its image, its label and its caption."""

from functools import lru_cache
from typing import NamedTuple

from swinvit.data.dataset import IMAGE_EXTENSIONS
from swinvit.data.fields import NONE, Fields, like_captions, like_labels


class Field(NamedTuple):
    name: str
    in_json: bool  # a key of the sample's .json, and not a member of the tar


class Choice(NamedTuple):
    images: list[str]  # more than one where it is not clear
    label: Field | None
    caption: Field | None
    unused: frozenset[str]


_USUAL_LABELS = [Field("labels", in_json=False), Field("cls", in_json=False), Field("label", in_json=True)]
_USUAL_CAPTIONS = [Field("txt", in_json=False)]


def _images_among(members: tuple[str, ...], wanted: str | None, usual_names_only: bool) -> list[str]:
    if wanted:
        return [name for name in members if name == wanted.lower().removeprefix(".")]
    images = [name for name in members if name.rpartition(".")[2] in IMAGE_EXTENSIONS]
    plain = [name for name in IMAGE_EXTENSIONS if name in members]
    # With a label or caption this is one sample with, say, a mask. Without, two files may have collided.
    if not plain or len(images) == len(members):
        return images
    may_be_the_mask = plain[0] == "png" and any(name.endswith(("jpg", "jpeg")) for name in images)
    return images if may_be_the_mask and not usual_names_only else plain[:1]


def _named(wanted: str, members: tuple[str, ...], keys: tuple[str, ...]) -> Field:
    key = wanted.removeprefix("json.")
    if key in keys or key.partition(".")[0] in keys:
        return Field(key, in_json=True)
    member = wanted.lower().removeprefix(".")
    if member in members:
        return Field(member, in_json=False)
    raise ValueError(f"it has no field {wanted}, only {', '.join([*members, *keys])}")


def _choose_text(
    wanted: str | None, usual: list[Field], others: list[str], members: tuple[str, ...], keys: tuple[str, ...]
) -> Field | None:
    """Returns the field that is named, else one of the usual name, else the only other one that fits."""
    if wanted == NONE:
        return None
    if wanted:
        return _named(wanted, members, keys)
    for each in usual:
        present = keys if each.in_json else members
        if each.name in present:
            return each
    if len(others) == 1:
        return Field(others[0], in_json=others[0] not in members)
    return None


@lru_cache(maxsize=1024)  # most samples of a shard have the same fields
def choose_fields(members: tuple[str, ...], keys: tuple[str, ...], wanted: Fields) -> Choice:
    """`members` are the sample's fields in the tar, and `keys` those in its .json."""
    images = _images_among(members, wanted.image, wanted.usual_names_only)
    if not images:
        return Choice([], None, None, frozenset(members))
    names = [name for name in (*members, *keys) if name != "json" and name not in images]
    candidates = [] if wanted.usual_names_only else names
    label = _choose_text(wanted.label, _USUAL_LABELS, like_labels(candidates), members, keys)
    caption = _choose_text(wanted.caption, _USUAL_CAPTIONS, like_captions(candidates), members, keys)
    used = {each.name for each in (label, caption) if each}
    if "labels" in used:
        used.add("cls")  # `pack` repeats the first label there, for other readers
    return Choice(images, label, caption, frozenset(names) - used)
