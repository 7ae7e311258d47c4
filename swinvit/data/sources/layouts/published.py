"""Published data sets as they are downloaded. Each reader returns None unless it finds its marker files."""

from functools import partial
from pathlib import Path

from swinvit.data.fields import Fields
from swinvit.data.sources.layouts.layout import Layout, Listing, confirmed, listed
from swinvit.data.sources.source import source_at
from swinvit.data.split_names import TEST, TRAIN, TRAINVAL, VAL
from swinvit.errors import UserError
from swinvit.files import read_lines

MEAN_PER_CLASS = "mean_per_class"
CALTECH_TRAIN_PER_CLASS = 30  # the published protocol draws these, and tests on the rest

FLOWERS = "Flowers-102"


def _lines(path: Path) -> list[str]:
    return [line for _, line in read_lines(path) if not line.startswith("#")]


def table(path: Path) -> dict[str, str]:
    """Returns the second word of each line, by its first."""
    rows = [(number, line.split()) for number, line in read_lines(path)]
    for number, words in rows:
        if len(words) < 2:
            raise UserError(f"{path}, line {number} has only one column. Restore the file from the download.")
    return {words[0]: words[1] for _, words in rows}


def pets(root: Path) -> Layout | None:
    """Oxford-IIIT Pets (Parkhi et al., 2012)."""
    if not (root / "annotations" / "trainval.txt").exists():
        return None

    def images(split: str) -> Listing:
        names = [line.split()[0] for line in _lines(root / "annotations" / f"{split}.txt")]
        return [(root / "images" / f"{name}.jpg", name.rpartition("_")[0]) for name in names]

    splits = {TRAIN: "trainval", TEST: "test"}
    sources = {role: listed(root, role, partial(images, name)) for role, name in splits.items()}
    return Layout("Oxford-IIIT Pets", sources, metric=MEAN_PER_CLASS)


def flowers(root: Path) -> Layout | None:
    """Flowers-102 (Nilsback and Zisserman, 2008)."""
    if not (root / "setid.mat").exists():
        return None

    def images(*keys: str) -> Listing:
        from scipy.io import loadmat

        ids = loadmat(root / "setid.mat")
        labels = loadmat(root / "imagelabels.mat")["labels"].ravel()
        numbers = sorted(int(number) for key in keys for number in ids[key].ravel())
        return [(root / "jpg" / f"image_{number:05d}.jpg", f"flower{labels[number - 1]:03d}") for number in numbers]

    splits = {TRAIN: ["trnid"], VAL: ["valid"], TRAINVAL: ["trnid", "valid"], TEST: ["tstid"]}
    sources = {role: listed(root, role, partial(images, *keys)) for role, keys in splits.items()}
    return Layout(FLOWERS, sources, metric=MEAN_PER_CLASS)


def food(root: Path) -> Layout | None:
    """Food-101 (Bossard et al., 2014). A line of its lists is `<class>/<number>`."""
    if not ((root / "meta" / "train.txt").exists() and (root / "images").is_dir()):
        return None

    def images(split: str) -> Listing:
        names = _lines(root / "meta" / f"{split}.txt")
        return [(root / "images" / f"{name}.jpg", name.partition("/")[0]) for name in names]

    return Layout("Food-101", {role: listed(root, role, partial(images, role)) for role in (TRAIN, TEST)})


def dtd(root: Path) -> Layout | None:
    """Describable Textures (Cimpoi et al., 2014), in the first of its ten partitions, which is the one reported."""
    if not (root / "labels" / "train1.txt").exists():
        return None

    def images(*splits: str) -> Listing:
        names = [name for split in splits for name in _lines(root / "labels" / f"{split}1.txt")]
        return [(root / "images" / name, name.partition("/")[0]) for name in names]

    splits = {TRAIN: [TRAIN], VAL: [VAL], TRAINVAL: [TRAIN, VAL], TEST: [TEST]}
    return Layout("DTD, partition 1", {role: listed(root, role, partial(images, *splits[role])) for role in splits})


def cub(root: Path) -> Layout | None:
    """CUB-200-2011 (Wah et al., 2011). An image's folder has the name of its class."""
    if not ((root / "train_test_split.txt").exists() and (root / "images.txt").exists()):
        return None

    def images(flag: str) -> Listing:
        is_for_training = table(root / "train_test_split.txt")
        names = table(root / "images.txt")
        if names.keys() != is_for_training.keys():
            raise UserError(f"{root}/images.txt and train_test_split.txt list other images. Restore them.")
        chosen = [name for number, name in names.items() if is_for_training[number] == flag]
        return [(root / "images" / name, name.partition("/")[0]) for name in chosen]

    flags = {TRAIN: "1", TEST: "0"}
    return Layout("CUB-200-2011", {role: listed(root, role, partial(images, flags[role])) for role in flags})


def caltech(root: Path) -> Layout | None:
    """Caltech-101 (Fei-Fei et al., 2004) has no fixed split. As in TensorFlow Datasets, its background is a class."""
    images = root if root.name == "101_ObjectCategories" else root / "101_ObjectCategories"
    if not images.is_dir():
        return None
    splits = {TRAIN: confirmed(source_at(images, Fields()))}
    return Layout("Caltech-101", splits, metric=MEAN_PER_CLASS, train_per_class=CALTECH_TRAIN_PER_CLASS)


def vtab(root: Path) -> Layout | None:
    """A task of VTAB-1k (Zhai et al., 2019), as the lists that PyTorch users pass around."""
    if not (root / "train800val200.txt").exists():
        return None
    lists = {TRAIN: "train800.txt", VAL: "val200.txt", TRAINVAL: "train800val200.txt", TEST: "test.txt"}
    if not (root / lists[TRAIN]).exists():
        del lists[TRAIN]
    splits = {role: source_at(root / name, Fields()) for role, name in lists.items()}
    return Layout("a VTAB-1k task", splits, vtab=True)
