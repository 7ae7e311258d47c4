"""From what the user typed to a layout, and to one split of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import describe, expand, is_remote, shards_in
from swinvit.data.shards.index import is_index
from swinvit.data.sources.folders import IMAGE_SUFFIXES, first_file_under, holds_images, subfolders
from swinvit.data.sources.layouts import by_name, imagenet, published
from swinvit.data.sources.layouts.asking import WHOLE, explicit_form, explicit_parts
from swinvit.data.sources.layouts.cifar import cifar
from swinvit.data.sources.layouts.layout import Layout, confirmed
from swinvit.data.sources.source import AS_IT_IS, PACKING, Source, is_packed, joined_shards, source_at
from swinvit.data.split_names import ROLES, TEST, TRAIN, role_of
from swinvit.errors import UserError
from swinvit.recipe.schema import Address

Recogniser = Callable[[Path], Layout | None]
WITH_LABELS_APART: list[Recogniser] = [imagenet.kaggle, imagenet.official, imagenet.tiny]
PUBLISHED: list[Recogniser] = [
    *WITH_LABELS_APART,
    imagenet.other_test_set,
    cifar,
    published.vtab,
    published.pets,
    published.flowers,
    published.food,
    published.dtd,
    published.cub,
    published.caltech,
]
# What the archives unpack to, and where torchvision puts them.
WRAPPERS = {"cifar-10-batches-py", "cifar-100-python", "oxford-iiit-pet", "flowers-102", "food-101", "dtd"}
WRAPPERS |= {"CUB_200_2011", "caltech-101", "caltech101", "tiny-imagenet-200"}
MAX_WRAPPERS = 2  # torchvision's folder, and the archive's own within it
MAX_LEVELS_UP = 4  # Kaggle's ImageNet has its splits at ILSVRC/Data/CLS-LOC/train


def _first(recognisers: list[Recogniser], root: Path) -> Layout | None:
    for recognise in recognisers:
        if layout := recognise(root):
            return layout
    return None


def _published_in(root: Path, depth: int = 0) -> Layout | None:
    """Also looks inside the folder that a data set's archive unpacks to."""
    found = _first(PUBLISHED, root)
    if found or depth == MAX_WRAPPERS or not root.is_dir() or (root / TRAIN).is_dir():
        return found
    inner = subfolders(root)
    wrappers = inner if len(inner) == 1 else [folder for folder in inner if folder.name in WRAPPERS]
    layouts = {folder: layout for folder in wrappers if (layout := _published_in(folder, depth + 1))}
    if len(layouts) > 1:
        raise UserError(f"{root} holds several data sets: {', '.join(map(str, layouts))}. Give one of them.")
    return next(iter(layouts.values()), None)


def _published_above(path: Path) -> Layout | None:
    """Recognises a folder or tar inside one of ImageNet's downloads."""
    for root in path.parents[:MAX_LEVELS_UP]:
        layout = _first(WITH_LABELS_APART, root)
        if layout is None:
            continue
        places = {role: Path(source.name) for role, source in layout.splits.items()}
        inside = [role for role, place in places.items() if place.is_relative_to(path) or place / "images" == path]
        if len(inside) == len(places):
            return layout
        if inside:
            return Layout(layout.kind, {role: layout.splits[role] for role in inside})
    return None


def _by_name(root: Path, fields: Fields) -> Layout | None:
    is_being_packed = (root / PACKING).exists() and not is_packed(root)
    if is_index(root) or is_being_packed:
        return None
    kinds = (by_name.packed, by_name.timm_shards, by_name.shards_by_split, by_name.named_splits)
    layout = _first([partial(kind, fields=fields) for kind in kinds], root)
    return layout or _hub_repository(root, fields)


def _hub_repository(root: Path, fields: Fields) -> Layout | None:
    """A data set from Hugging Face keeps its parquet files in data/, or in a folder for each configuration."""
    folders = subfolders(root)
    if (folders and holds_images(folders[0])) or shards_in(root):
        return None
    firsts = [first_file_under(folder, (".parquet", *IMAGE_SUFFIXES)) for folder in folders]
    inner = [folder for folder, first in zip(folders, firsts) if first and first.suffix == ".parquet"]
    if len(inner) > 1:
        raise UserError(f"{root} holds several sets of parquet files. {explicit_form(root)}")
    return _layout_at(inner[0], fields) if inner else None


def _real_labels_near(path: Path) -> Path | None:
    near = [path, path.parent] if role_of(path.name) or path.is_file() else [path]
    candidates = (folder / "real.json" for folder in near)
    return next(filter(Path.exists, candidates), None)


def _layout_at(path: Path, fields: Fields) -> Layout:
    layout = _published_in(path) or _published_above(path)
    if layout is None and path.is_dir():
        layout = _by_name(path, fields)
    if layout is None:
        layout = Layout("one set of images", {TRAIN: source_at(path, fields)})
    return replace(layout, real=_real_labels_near(path))


def _explicit(parts: dict[str, str], fields: Fields) -> Layout:
    fields = replace(fields, image=parts.get("image", fields.image), label=parts.get("label", fields.label))
    if WHOLE in parts:
        return find_layout(parts[WHOLE], fields)
    splits = {}
    for role in ROLES:
        if role not in parts:
            continue
        layout = find_layout(parts[role], fields)
        own = layout.test if role == TEST else None
        splits[role] = confirmed(own or layout.best_for(role, describe(parts[role])))
    names = [source.name for source in splits.values()]
    if len(set(names)) < len(names):
        raise UserError(f"A task has {max(names, key=names.count)} as two of its splits. Give each its own images.")
    tested = Path(names[-1])
    real = _real_labels_near(tested) if tested.exists() else None
    return Layout("the splits as given", splits, real=real)


def _training_shards(folder: str, fields: Fields) -> list[str]:
    source = find_source(folder, TRAIN, fields)
    shards = source.shards
    if source.index and not shards:
        shards = shards_in(Path(folder))
    if not shards:
        raise UserError(
            f"{folder} holds no shards, and only shards can be joined into one data set. Pack it first or, to train "
            "on a mixture, write data.train=[a,b]."
        )
    return shards


def _one_split(folder: str, split: str, fields: Fields) -> Layout:
    if split == AS_IT_IS:
        source = source_at(Path(expand(folder)[0]), fields)
        source = replace(source, address=f"{source.name}#{AS_IT_IS}", as_it_is=True)
        return Layout("one set of images", {TRAIN: source})
    whole = find_layout(folder, fields)
    source = confirmed(whole.named(split, folder))
    real = None if split == TRAIN else whole.real
    return Layout(whole.kind, {TRAIN: source}, metric=whole.metric, real=real)


def find_layout(address: Address, fields: Fields = Fields()) -> Layout:
    """`address` is anything that docs/data.md lists. After a `#` it may name one split."""
    if isinstance(address, str):
        if parts := explicit_parts(address):
            return _explicit(parts, fields)
        folder, _, split = address.rpartition("#")
        if folder and Path(folder).expanduser().exists() and not Path(address).expanduser().exists():
            return _one_split(folder, split, fields)
    places = expand(address)
    if len(places) > 1 or is_remote(places[0]):
        source = joined_shards(address, places, fields, partial(_training_shards, fields=fields))
        return Layout("shards", {TRAIN: source})
    path = Path(places[0])
    if path.name == by_name.TIMM_INFO:
        path = path.parent
    return _layout_at(path, fields)


def find_source(address: Address, role: str = TRAIN, fields: Fields = Fields()) -> Source:
    """Returns the split of `address` that serves for training, or for validation."""
    return find_layout(address, fields).best_for(role, describe(address))
