"""Small data sets in published layouts, written from each one's own description of its files."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import picture, write_tar
from scipy.io import savemat

NAMES = ["apple_pie", "baklava", "ceviche"]
SYNSETS = ["n01440764", "n01443537", "n01484850"]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def images(names, first, count):
    """(class, number, bytes). Each split takes other numbers, so no image is in two."""
    numbers = range(first, first + count)
    return [(name, n, picture(1000 * label + n, label)) for n in numbers for label, name in enumerate(names)]


def expected(**splits):
    return {split: sorted((data, name) for name, _, data in rows) for split, rows in splits.items()}


def food(root):
    splits = {"train": images(NAMES, 0, 4), "test": images(NAMES, 4, 2)}
    for split, rows in splits.items():
        put(root / "food-101" / "meta" / f"{split}.txt", lines(f"{name}/{n}" for name, n, _ in rows))
        for name, n, data in rows:
            put(root / "food-101" / "images" / name / f"{n}.jpg", data)
    return expected(**splits)


def dtd(root):
    splits = {"train": images(NAMES, 0, 2), "val": images(NAMES, 2, 2), "test": images(NAMES, 4, 2)}
    for split, rows in splits.items():
        put(root / "dtd/dtd/labels" / f"{split}1.txt", lines(f"{name}/{name}_{n}.jpg" for name, n, _ in rows))
        put(root / "dtd/dtd/labels" / f"{split}2.txt", "another/partition.jpg\n")
        for name, n, data in rows:
            put(root / "dtd/dtd/images" / name / f"{name}_{n}.jpg", data)
    return expected(train=splits["train"] + splits["val"], val=splits["val"], test=splits["test"])


def cub(root):
    names, root = ["001.Albatross", "002.Auklet", "003.Blackbird"], root / "CUB_200_2011"
    train, test = images(names, 0, 3), images(names, 3, 2)
    rows = list(enumerate(sorted(train + test), 1))
    put(root / "images.txt", lines(f"{id} {name}/b_{n}.jpg" for id, (name, n, _) in rows))
    put(root / "train_test_split.txt", lines(f"{id} {int(row in train)}" for id, row in rows))
    put(root / "image_class_labels.txt", lines(f"{id} {int(row[0][:3])}" for id, row in rows))
    for _, (name, n, data) in rows:
        put(root / "images" / name / f"b_{n}.jpg", data)
    return expected(train=train, test=test)


def tiny(root):
    root, train, val = root / "tiny-imagenet-200", images(SYNSETS, 0, 4), images(SYNSETS, 4, 2)
    for name, n, data in train:
        put(root / "train" / name / "images" / f"{name}_{n}.JPEG", data)
        put(root / "train" / name / f"{name}_boxes.txt", "")
    for number, (_, _, data) in enumerate(val):
        put(root / "val" / "images" / f"val_{number}.JPEG", data)
    put(root / "val/val_annotations.txt", lines(f"val_{i}.JPEG\t{row[0]}\t0\t0\t63\t63" for i, row in enumerate(val)))
    put(root / "test" / "images" / "test_0.JPEG", picture(99))
    return expected(train=train, test=val)


def numbered(val):
    return [(name, number, data) for number, (name, _, data) in enumerate(val, 1)]


def kaggle(root, val=None, with_csv=True):
    base, train, val = root / "ILSVRC/Data/CLS-LOC", images(SYNSETS, 0, 4), val or numbered(images(SYNSETS, 4, 2))
    for name, n, data in train:
        put(base / "train" / name / f"{name}_{n}.JPEG", data)
    for name, n, data in val:
        put(base / "val" / f"ILSVRC2012_val_{n:08d}.JPEG", data)
        annotation = f"<annotation><object><name>{name}</name></object></annotation>"
        put(root / "ILSVRC/Annotations/CLS-LOC/val" / f"ILSVRC2012_val_{n:08d}.xml", annotation)
    put(base / "test" / "ILSVRC2012_test_00000001.JPEG", picture(99))
    if with_csv:
        rows = [f"ILSVRC2012_val_{n:08d},{name} 1 2 3 4 {name} 5 6 7 8 " for name, n, _ in reversed(val)]
        put(root / "LOC_val_solution.csv", lines(["ImageId,PredictionString", *rows]))
    return expected(train=train, test=val)


def kaggle_without_its_csv(root):
    return kaggle(root, with_csv=False)


def official(root, val=None):
    train, val = images(SYNSETS, 0, 4), val or numbered(images(SYNSETS, 4, 2))
    inner = [
        write_tar(root / f"{own}.tar", [(f"{name}_{n}.JPEG", data) for name, n, data in train if name == own])
        for own in SYNSETS
    ]
    write_tar(root / "ILSVRC2012_img_train.tar", [(path.name, path.read_bytes()) for path in inner])
    for path in inner:
        path.unlink()
    write_tar(root / "ILSVRC2012_img_val.tar", [(f"ILSVRC2012_val_{n:08d}.JPEG", data) for _, n, data in val[::-1]])
    # The devkit's IDs count from 1, and are not in the order of the synsets.
    ids = {name: id for id, name in enumerate(sorted({row[0] for row in val}, reverse=True), 1)}
    kinds = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O"), ("gloss", "O"), ("num_children", "O")]
    meta, truth = io.BytesIO(), {n: ids[name] for name, n, _ in val}
    savemat(meta, {"synsets": np.array([[(id, name, "w", "g", 0)] for name, id in ids.items()], kinds)})
    files = {
        "meta.mat": meta.getvalue(),
        "ILSVRC2012_validation_ground_truth.txt": lines(truth.get(n, 1) for n in range(1, max(truth) + 1)),
    }
    write_tar(root / "ILSVRC2012_devkit_t12.tar.gz", [(f"ILSVRC2012_devkit_t12/data/{n}", files[n]) for n in files])
    return expected(train=train, test=val)


def official_unpacked(root):
    splits = official(root)
    for name, folder in {"ILSVRC2012_img_val.tar": root / "val", "ILSVRC2012_devkit_t12.tar.gz": root}.items():
        with tarfile.open(root / name) as tar:
            tar.extractall(folder, filter="data")
        (root / name).unlink()
    return splits


def clip_benchmark(root):
    names = ["zebra finch", "apple", "Mango"]
    splits = {"train": images(names, 0, 4), "test": images(names, 4, 2)}
    put(root / "classnames.txt", lines(names))
    put(root / "zeroshot_classification_templates.txt", "a photo of a {c}.\n")
    for split, rows in splits.items():
        put(root / split / "nshards.txt", "2\n")
        for shard in range(2):
            own = list(enumerate(rows))[shard::2]
            pairs = [((f"s{i:07d}.cls", names.index(name)), (f"s{i:07d}.webp", data)) for i, (name, _, data) in own]
            write_tar(root / split / f"{shard}.tar", [member for pair in pairs for member in pair])
    return expected(**splits)


def write_parquet(path, rows, names, **more):
    """As the `datasets` library writes an Image and a ClassLabel."""
    table = pa.table(
        {
            "image": [{"bytes": data, "path": f"ILSVRC2012_val_{n:08d}.JPEG"} for _, n, data in rows],
            "label": [names.index(name) if name else -1 for name, _, _ in rows],
            **more,
        }
    )
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=100)
    return path


def parquet(root):
    names = ["zebra", "apple", "mango"]
    train, val, test = images(names, 0, 4), images(names, 4, 2), images(names, 6, 2)
    put(root / "README.md", "# A data set\n")
    write_parquet(root / "data" / "train-00000-of-00002.parquet", train[:5], names)
    write_parquet(root / "data" / "train-00001-of-00002.parquet", train[5:], names)
    write_parquet(root / "data" / "validation-00000-of-00001.parquet", val, names)
    write_parquet(root / "data" / "test-00000-of-00001.parquet", test, names)
    return expected(train=train, val=val, test=test)


def parquet_with_secret_test_labels(root):
    splits = parquet(root)
    write_parquet(root / "data" / "test-00000-of-00001.parquet", [(None, 0, picture(99))], ["zebra", "apple", "mango"])
    return {"train": splits["train"], "test": splits["val"]}


def folders(root, names=("Training", "valid", "testing")):
    splits = {"train": images(NAMES, 0, 4), "val": images(NAMES, 4, 2), "test": images(NAMES, 6, 2)}
    for folder, rows in zip(names, splits.values()):
        for name, n, data in rows:
            put(root / folder / name / f"{name}_{n}.jpg", data)
    return expected(**splits)


def folders_with_an_unlabelled_test_set(root):
    splits = folders(root, ["train", "val", "test"])
    shutil.rmtree(root / "test")
    put(root / "test" / "unknown" / "0.jpg", picture(99))
    return {"train": splits["train"], "test": splits["val"]}
