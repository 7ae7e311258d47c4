"""Data sets as they are downloaded are read with their own splits. Anything else is asked about."""

import re
import shlex
import shutil

import numpy as np
import published
import pytest
import torch
from helpers import call, picture, write_images
from PIL import Image
from published import NAMES, images, put

from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset
from swinvit.data.synsets import english_names
from swinvit.errors import UserError
from swinvit.transfer.guarding import guarded_images
from swinvit.transfer.tasks import open_tasks

VIT = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
WITH_SECRET_LABELS = ["tiny", "kaggle", "kaggle_without_its_csv", "folders_with_an_unlabelled_test_set"]
WITH_SECRET_LABELS += ["parquet_with_secret_test_labels"]
LAYOUTS = ["food", "dtd", "cub", "official", "official_unpacked", "clip_benchmark", "parquet", "folders"]
LAYOUTS += WITH_SECRET_LABELS


def of_split(split, classes):
    return sorted(zip(split.reader.read(split.rows), [classes[label] for label in split.labels[:, 0]]))


def of_data(address):
    dataset = open_dataset(address if isinstance(address, list) else str(address))
    images = Reader(dataset).read(np.arange(len(dataset)))
    return sorted(zip(images, [dataset.classes[label] for label in dataset.samples["label"]]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_task_has_its_published_splits_and_all_of_its_test_images_are_guarded(tmp_path, layout):
    wanted = getattr(published, layout)(tmp_path)
    (task,) = open_tasks([f"t={tmp_path}"])
    splits = {"train": task.pool, "val": task.val, "test": task.test}
    assert {name: of_split(splits[name], task.classes) for name in wanted} == wanted
    assert not set(of_split(task.train, task.classes)) & set(of_split(task.val, task.classes))
    assert of_data(task.layout.pool.address) == wanted["train"]  # which is what fine-tuning opens

    guarded = {
        data for dataset, rows in guarded_images([f"t={tmp_path}"]).values() for data in Reader(dataset).read(rows)
    }
    assert {data for data, _ in wanted["test"] + of_split(task.val, task.classes)} <= guarded
    assert (picture(99) in guarded) == (layout in WITH_SECRET_LABELS)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pack_keeps_the_splits_apart(tmp_path, layout):
    wanted, out = getattr(published, layout)(tmp_path / "in"), tmp_path / "out"
    said = call("pack", tmp_path / "in", out).stderr
    assert "in 3 classes" in said and ("Left out" in said) == (layout in WITH_SECRET_LABELS)
    (task,) = open_tasks([f"t={out}"])
    assert of_split(task.test, task.classes) == wanted["test"]
    assert of_data(out) == sorted(set(wanted["train"]) - set(wanted.get("val", [])))
    assert len({path.read_text() for path in out.rglob("classes.txt")}) == 1  # other readers go by the numbers
    assert "already packed" in call("pack", tmp_path / "in", out).stderr


@pytest.mark.parametrize(
    ("layout", "below", "split"),
    [
        ("kaggle", "ILSVRC", "train"),
        ("kaggle", "ILSVRC/Data/CLS-LOC#val", "test"),
        ("kaggle", "ILSVRC/Data/CLS-LOC/val", "test"),
        ("official", "ILSVRC2012_img_val.tar", "test"),
        ("tiny", "tiny-imagenet-200/val/images", "test"),
        ("food", "food-101#testing", "test"),
    ],
)
def test_a_part_of_a_download_has_its_labels_too(tmp_path, layout, below, split):
    assert getattr(published, layout)(tmp_path)[split] == of_data(tmp_path / below)


def test_caltech_trains_on_thirty_a_class_and_is_scored_by_class(tmp_path):
    write_images(tmp_path / "caltech-101" / "101_ObjectCategories", 2, 34)
    (task,) = open_tasks([f"anything={tmp_path}"])
    assert (len(task.pool), len(task.test), task.metric) == (60, 8, "mean_per_class")


def test_a_split_after_the_hash_sign_is_that_split_or_a_refusal(shapes):
    assert of_data(f"{shapes}/packed#validation") == of_data(shapes / "packed" / "val") != of_data(shapes / "packed")
    with pytest.raises(UserError, match="no split train-small.*Did you mean train"):
        open_dataset(f"{shapes}/packed#train-small")


@pytest.mark.parametrize(
    "names",
    [
        ["seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"],
        ["data/train_set", "data/val_set", "data/test_set"],
        ["images_train", "images_val", "images_test"],
    ],
)
def test_an_unknown_layout_is_refused_with_a_form_that_works(tmp_path, names):
    wanted = published.folders(tmp_path / "my data", names)
    with pytest.raises(UserError, match="NAME=train:") as refusal:
        open_tasks([f"t={tmp_path}/my data"])
    (form,) = shlex.split(re.search("'NAME=.*", str(refusal.value))[0])
    (task,) = open_tasks([form])
    assert [of_split(split, task.classes) for split in (task.pool, task.val, task.test)] == list(wanted.values())
    with pytest.raises(UserError, match="NAME=train:"):
        call("pack", tmp_path / "my data", tmp_path / "out")


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        (["train/cat.0.jpg", "test1/1.jpg"], "look like splits"),
        (["a/0.jpg", "b/0.jpg", "c/0.jpg", "copy/a/0.jpg", "copy/b/0.jpg"], "copy holds the other class folders"),
        (["train/0.jpg", "train/1.jpg", "labels.csv"], "labels.csv may hold the labels"),
        (["0.jpg", "metadata.csv"], "metadata.csv may hold its labels"),
    ],
)
def test_folders_that_are_no_classes(tmp_path, files, fault):
    for name in files:
        put(tmp_path / "in" / name, picture(0))
    with pytest.raises(UserError, match=fault):
        call("pack", tmp_path / "in", tmp_path / "out")
    call("pack", tmp_path / "in", tmp_path / "out", "--label-field", "none")


def test_domains_that_share_their_class_folders_are_classes_only_if_the_user_says_so(tmp_path):
    published.folders(tmp_path, ["photo", "cartoon", "art"])
    with pytest.raises(UserError, match="hold the same folders, such as apple_pie(.|\n)*#all"):
        open_tasks([f"t={tmp_path}"])
    assert open_tasks([f"t={tmp_path}#all"])[0].classes == ["art", "cartoon", "photo"]


def test_a_recipe_may_give_the_splits_as_a_mapping(tmp_path):
    import swinvit

    recipe = swinvit.load_recipe("tiny_vit", ["transfer.tasks={t: {train: a, test: b}}", "transfer.tasks.v1.5=c"])
    assert recipe.transfer.tasks == {"t": "train:a,test:b", "v1.5": "c"}


def test_one_class_or_a_class_for_each_image_is_refused(tmp_path):
    for name, n, data in images(NAMES, 0, 10):
        put(tmp_path / "one" / "all" / f"{name}{n}.jpg", data)
        put(tmp_path / "many" / f"{name}{n}" / "0.jpg", data)
    for folder, fault in {"one": "only one class, 'all'", "many": "30 classes .* for 30 images"}.items():
        with pytest.raises(UserError, match=fault):
            open_tasks([f"t={tmp_path / folder}"])
        with pytest.raises(UserError, match=fault):
            call("pack", tmp_path / folder, tmp_path / f"{folder}-packed")
        said = call("pack", tmp_path / folder, tmp_path / f"{folder}-packed", "--label-field", "none").stderr
        assert "30 images without labels" in said


def test_files_that_are_not_read_are_counted(tmp_path):
    write_images(tmp_path / "in", 2, 2)
    for name in ("a.HEIC", "b.heic", "c0_0.txt"):
        put(tmp_path / "in" / "class0" / name, "")
    said = call("pack", tmp_path / "in", tmp_path / "out").stderr
    assert "(2 .heic, 1 .txt)" in said and "WARNING" in said


@pytest.fixture(scope="module")
def validation(real):
    root = real("imagenet-val")
    rows = [(path.parent.name, int(path.stem[-8:]), path.read_bytes()) for path in sorted(root.glob("val/*/*"))]
    return rows, (root / "synsets-1k.txt").read_text().split()


def test_published_weights_score_alike_however_imagenet_is_laid_out(validation, hub, tmp_path):
    rows, synsets = validation
    english = [
        english_names()[synset] + f" {number}" * (synset == "n03126707") for number, synset in enumerate(synsets)
    ]
    for name, n, data in rows:
        put(tmp_path / "folders" / name / f"{n}.JPEG", data)
        put(tmp_path / "imagenetv2-matched-frequency-format-val" / str(synsets.index(name)) / f"{n}.jpeg", data)
    shutil.copytree(tmp_path / "imagenetv2-matched-frequency-format-val", tmp_path / "numbers")
    published.kaggle(tmp_path / "kaggle", rows)
    published.official(tmp_path / "official", rows)
    in_english = [(english[synsets.index(name)], n, data) for name, n, data in rows]
    published.write_parquet(tmp_path / "parquet" / "data" / "validation-00000-of-00001.parquet", in_english, english)
    scores = [call("evaluate", hub(VIT), folder, "--json") for folder in sorted(tmp_path.iterdir())]
    assert len(scores) == 6 and len({(each["n"], each["top1"], each["top5"]) for each in scores}) == 1
    assert scores[0]["n"] == 260 and scores[0]["top1"] > 0.65


def test_imagenet_r_is_scored_among_its_own_classes_as_timm_does(validation, hub, tmp_path):
    import timm
    from timm.data import create_transform, resolve_model_data_config

    rows, synsets = validation
    subset = open(timm.data.__path__[0] + "/_info/imagenet_r_synsets.txt").read().split()
    for name, n, data in rows:
        if name in subset:
            put(tmp_path / "imagenet-r" / name / f"{n}.JPEG", data)
    model = timm.create_model(f"hf-hub:{VIT}", pretrained=True).eval()
    transform, files = create_transform(**resolve_model_data_config(model)), sorted(tmp_path.glob("*/*/*"))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
    masked = logits[:, np.isin(synsets, subset)].argmax(1)
    right = np.mean([subset[best] == file.parent.name for best, file in zip(masked, files)])

    result = call("evaluate", hub(VIT), tmp_path / "imagenet-r", "--json")
    assert result["top1"] == right and "ImageNet-R: only the logits of its 200 classes" in result["protocol"]
    with pytest.raises(UserError, match="no training split"):
        open_tasks([str(tmp_path / "imagenet-r")])
    assert [len(rows) for _, rows in guarded_images([str(tmp_path / "imagenet-r")]).values()] == [len(files)]
    other = call("evaluate", hub(VIT), (tmp_path / "imagenet-r").rename(tmp_path / "some"), "--json")
    assert other["top1"] < right and "all 1,000 classes" in other["protocol"]
