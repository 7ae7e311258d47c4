"""ImageNet's downloads, whose validation labels are kept apart from the images, and its other test sets."""

import csv
import io
import re
import tarfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

from swinvit.data.classes import are_synsets, with_labels
from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.sources.folders import short_key, subfolders
from swinvit.data.sources.layouts.layout import Layout, confirmed
from swinvit.data.sources.layouts.published import table
from swinvit.data.sources.source import Source, source_at
from swinvit.data.split_names import TEST, TRAIN, VAL
from swinvit.data.synsets import imagenet_synsets, variant_named
from swinvit.errors import UserError
from swinvit.files import read_lines

DEVKIT = "ILSVRC2012_devkit_t12"
GROUND_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
Solution = dict[str, str]  # the synset of each image, by its name without the extension


def _relabelled(read: Callable[[], Solution], place: Path, dataset: Dataset) -> Dataset:
    solution = read()
    names = [short_key(key) for key in dataset.keys]
    if missing := [name for name in names if name not in solution]:
        raise UserError(
            f"{place} has no label for {len(missing):,} images of {dataset.name}, such as {missing[0]}. "
            "Restore it from the download, or move those images away."
        )
    return with_labels(dataset, [solution[name] for name in names])


def _validation(root: Path, images: Path, labels: Path, read: Callable[[Path], Solution]) -> Source:
    relabel = partial(_relabelled, partial(read, labels), labels)
    return replace(source_at(images, Fields()), address=f"{root}#{VAL}", relabel=relabel, is_confirmed=True)


def _layout(kind: str, train: Path | None, val: Source, test: Path | None) -> Layout:
    splits = {TRAIN: confirmed(source_at(train, Fields()))} if train and train.exists() else {}
    unlabelled = {TEST: confirmed(source_at(test, Fields()))} if test and test.exists() else {}
    return Layout(kind, splits | {VAL: val}, unlabelled)


def _kaggle_solution(path: Path) -> Solution:
    """A row is an image's name, and then a synset and a box for each object. All objects are of one class."""
    rows = csv.reader(line for _, line in read_lines(path))
    return {row[0]: row[1].split()[0] for row in rows if len(row) > 1 and row[1].strip()}


def _annotated_solution(path: Path) -> Solution:
    return {file.stem: ElementTree.parse(file).findtext("object/name", "") for file in path.glob("*.xml")}


def kaggle(root: Path) -> Layout | None:
    images = root / "ILSVRC" / "Data" / "CLS-LOC"
    if not (images / "val").is_dir():
        return None
    labels = root / "LOC_val_solution.csv"
    read = _kaggle_solution
    annotations = root / "ILSVRC" / "Annotations" / "CLS-LOC" / "val"
    if not labels.exists() and annotations.is_dir():
        labels = annotations
        read = _annotated_solution
    elif not labels.exists() and subfolders(images / "val"):
        return _layout("ImageNet from Kaggle", images / "train", source_at(images / "val", Fields()), images / "test")
    val = _validation(root, images / "val", labels, read)
    return _layout("ImageNet from Kaggle", images / "train", val, images / "test")


def _devkit_files(devkit: Path) -> list[bytes]:
    names = ["meta.mat", GROUND_TRUTH]
    if devkit.is_dir():
        return [(devkit / "data" / name).read_bytes() for name in names]
    with tarfile.open(devkit) as tar:
        members = {Path(member.name).name: member for member in tar if member.isfile()}
        return [file.read() for name in names if (file := tar.extractfile(members[name]))]


def _devkit_solution(devkit: Path) -> Solution:
    """The ground truth has a line for each image, with an ID that only meta.mat ties to a synset."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        meta, truth = _devkit_files(devkit)
        records = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        synsets = {int(record["ILSVRC2012_ID"]): str(record["WNID"]) for record in records}
        return {f"ILSVRC2012_val_{number:08d}": synsets[int(word)] for number, word in enumerate(truth.split(), 1)}
    except (OSError, EOFError, LookupError, ValueError, MatReadError, tarfile.TarError) as error:
        raise UserError(
            f"ImageNet's validation labels are in {devkit}, which cannot be read ({error!r}). Download it to there."
        ) from None


def _official_split(root: Path, split: str) -> Path | None:
    """Returns the split's tar, or the folder that it was unpacked to."""
    places = [root / f"ILSVRC2012_img_{split}.tar", root / f"ILSVRC2012_img_{split}", root / split]
    places += sorted(root.glob(f"ILSVRC2012_img_{split}_v*.tar"))
    return next(filter(Path.exists, places), None)


def official(root: Path) -> Layout | None:
    """The tars of ILSVRC 2012, with its devkit."""
    devkit = root / DEVKIT if (root / DEVKIT).is_dir() else root / f"{DEVKIT}.tar.gz"
    if not (devkit.exists() or (root / "ILSVRC2012_img_val.tar").exists()):
        return None
    images = _official_split(root, VAL)
    if (root / VAL).is_dir() and subfolders(root / VAL):
        val = source_at(root / VAL, Fields())  # already sorted into classes, as torchvision leaves it
    elif images:
        val = _validation(root, images, devkit, _devkit_solution)
    else:
        return None
    train = root / TRAIN if (root / TRAIN).is_dir() else _official_split(root, TRAIN)
    return _layout("ImageNet's official download", train, val, _official_split(root, TEST))


def tiny(root: Path) -> Layout | None:
    """Tiny ImageNet, of Stanford's course CS231n."""
    labels = root / "val" / "val_annotations.txt"
    if not labels.exists():
        return None

    def solution(path: Path) -> Solution:
        return {name.rpartition(".")[0]: synset for name, synset in table(path).items()}

    val = _validation(root, root / "val", labels, solution)
    return _layout("Tiny ImageNet", root / "train", val, root / "test")


def _numbers_as_synsets(dataset: Dataset) -> Dataset:
    """ImageNet-V2's folders have the numbers that the classes have in the order of their synsets."""
    synsets = imagenet_synsets(1000)
    if synsets is None or dataset.classes is None:
        return dataset
    numbers = (int(dataset.classes[label]) for label in dataset.samples["label"])
    return with_labels(dataset, [synsets[number] for number in numbers])


def other_test_set(root: Path) -> Layout | None:
    """ImageNet-V2, A, R and Sketch, which have only test images, in class folders."""
    variant = variant_named(root.name)
    if not variant:
        return None
    names = [folder.name for folder in subfolders(root)]
    if not names:
        return None
    source = replace(confirmed(source_at(root, Fields())), address=str(root))
    if are_synsets(names):
        return Layout(variant, {TEST: source})
    if all(re.fullmatch(r"\d{1,3}", name) for name in names) and variant == "ImageNet-V2":
        return Layout(variant, {TEST: replace(source, relabel=_numbers_as_synsets)})
    return None
