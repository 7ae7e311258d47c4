"""`predict`, `embed`, `transform()`, ONNX and the model card."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import call, cli, packaged_photos, picture, small, train, write_tar
from huggingface_hub import ModelCard
from PIL import Image

import swinvit
from swinvit.errors import UserError
from swinvit.models.vit import ViT
from swinvit.parallel import inference

pytestmark = pytest.mark.xdist_group("labelling")
PUBLISHED = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("labelling") / "run"
    train("tiny_vit", small("tiny_vit", shapes / "packed", run))
    return run


@pytest.fixture
def new_images(tmp_path):
    """As people keep them: at any depth, under names that look like splits, and not all sound."""
    names = [f"{folder}{number}.jpg" for folder in ("", "train/", "test/deep/") for number in range(14)]
    for number, name in enumerate([*names, "=a,b\nc.png"]):
        (tmp_path / "new" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "new" / name).write_bytes(picture(number, number % 5))
    (tmp_path / "new" / "train" / "3.jpg").write_text("<html>")
    return tmp_path / "new"


def rows(path):
    return list(csv.DictReader(path.open(newline="")))


def test_they_agree_with_timms_own_model_and_transform(real, hub, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for photo in sorted(path for path in real("photos").rglob("*") if path.is_file())[::25][:8]:
        shutil.copy(photo, folder)
    call("predict", hub(PUBLISHED), folder, "--out", tmp_path / "labels.csv")
    call("embed", hub(PUBLISHED), folder, "--out", tmp_path, "--patches")
    keys = (tmp_path / "keys.txt").read_text().splitlines()
    theirs = timm.create_model(f"hf-hub:{PUBLISHED}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    with torch.no_grad():
        tokens = theirs.forward_features(
            torch.stack([transform(Image.open(folder / key).convert("RGB")) for key in keys])
        )
        probabilities, labels = theirs.forward_head(tokens).softmax(1).max(1)
    for name, wanted in (("embeddings", tokens[:, 0]), ("patches", tokens[:, 1:])):
        assert (torch.tensor(np.load(tmp_path / f"{name}.npy")) - wanted).norm() < 0.02 * wanted.norm()
    predicted, synsets = rows(tmp_path / "labels.csv"), timm.data.ImageNetInfo().label_names()
    assert len(keys) > 5 and [(row["key"], row["class"]) for row in predicted] == [
        (key, synsets[label]) for key, label in zip(keys, labels)
    ]
    assert [float(row["probability"]) for row in predicted] == pytest.approx(probabilities.tolist(), abs=0.02)


def test_every_image_is_embedded_as_transform_prepares_it_or_is_listed(run, new_images, tmp_path):
    for photo in packaged_photos()[::3]:
        shutil.copy(photo, new_images)
    Image.open(new_images / "0.jpg").convert("LA").rotate(30).save(new_images / "clear.png")
    Image.fromarray(np.arange(900, dtype=np.uint16).reshape(30, 30) * 50).save(new_images / "deep.png")
    (exif := Image.Exif())[0x112] = 6
    Image.open(new_images / "1.jpg").save(new_images / "turned.jpg", exif=exif)
    assert call("embed", run, new_images, "--out", tmp_path / "out", "--json")["images"] == 49
    assert rows(tmp_path / "out" / "unreadable.csv") == [{"key": "train/3.jpg", "reason": "not an image"}]
    lines = (tmp_path / "out" / "keys.txt").read_text().splitlines()
    keys = [json.loads(line) if line.startswith('"') else line for line in lines]
    model = swinvit.load_model(run)
    transform = pickle.loads(pickle.dumps(model.card.preprocessing.transform()))
    wanted = model.features(torch.stack([transform(Image.open(new_images / key)) for key in keys]))
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "out" / "embeddings.npy")), wanted)


def test_a_missing_file_is_listed_and_a_name_in_another_encoding_spoils_nothing(run, new_images, tmp_path):
    (new_images / "gone.jpg").symlink_to("nowhere")
    shutil.copy(new_images / "0.jpg", new_images / "caf\udce9.jpg")
    (new_images / "list.csv").write_text("0.jpg\nabsent.jpg\n")
    for data, missing, count in ((new_images, "gone.jpg", 43), (new_images / "list.csv", "absent.jpg", 1)):
        call("predict", run, data, "--out", tmp_path / f"{count}.csv")
        assert len(rows(tmp_path / f"{count}.csv")) == count
        assert rows(tmp_path / f"{count}-unreadable.csv")[0]["key"] == missing
    assert r"caf\xe9.jpg" in [row["key"] for row in rows(tmp_path / "43.csv")]
    call("predict", run, new_images / "0.jpg", "--out", tmp_path / "single.csv")
    assert rows(tmp_path / "single.csv")[0]["class"] == rows(tmp_path / "1.csv")[0]["class"]


def test_labelled_shards_get_the_accuracy_of_evaluate(run, shapes, tmp_path):
    call("predict", run, f"{shapes}/packed#val", "--out", tmp_path / "labels.csv", "--top", 9)
    predicted = rows(tmp_path / "labels.csv")
    assert len(predicted) == 5 * 25 and sum(float(row["probability"]) for row in predicted[:5]) == pytest.approx(
        1, 1e-4
    )
    right = [row["key"][1] == row["class"][-1] for row in predicted[::5]]
    assert np.mean(right) == call("evaluate", run, shapes / "packed", "--json")["top1"] > 0.5


@pytest.mark.parametrize("is_changed", [False, True])
def test_it_continues_after_a_kill_unless_an_image_has_changed(run, new_images, tmp_path, monkeypatch, is_changed):
    monkeypatch.setattr(inference, "MAX_BATCH", 2)
    passes, features = [], ViT.features

    def counted(model, images, *drops):
        passes.append(len(images))
        if len(passes) == 20:
            raise SystemError
        return features(model, images, *drops)

    monkeypatch.setattr(ViT, "features", counted)
    with pytest.raises(SystemError):
        call("predict", run, new_images, "--out", tmp_path / "killed" / "labels.csv")
    if is_changed:
        (new_images / "0.jpg").write_bytes(picture(999, 3))
    call("predict", run, new_images, "--out", tmp_path / "killed" / "labels.csv")
    assert sum(passes[20:]) == (43 if is_changed else 43 - 32)
    call("predict", run, new_images, "--out", tmp_path / "whole" / "labels.csv")
    killed, whole = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("killed", "whole")
    )
    assert killed == whole and len(rows(tmp_path / "whole" / "labels.csv")) == 42


def test_two_ranks_write_the_files_of_one(run, tmp_path):
    images = [picture(number, number % 5) for number in range(40)]
    write_tar(tmp_path / "s.tar", [(f"{n}.jpg", b"" if n in (7, 300) else images[n % 40]) for n in range(600)])
    arguments = ["embed", run, tmp_path / "s.tar", "--size", 128, "--patches", "--out"]
    call(*arguments, tmp_path / "one")
    cli(*arguments, tmp_path / "two", "--procs", 2)
    one, two = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("one", "two"))
    assert one == two and np.load(tmp_path / "one" / "patches.npy").shape == (598, 256, 24)


def test_what_cannot_work_is_refused(run, new_images, tmp_path):
    call("export", run, tmp_path / "backbone", "--backbone")
    with pytest.raises(UserError, match="no classifier.*embed"):
        call("predict", tmp_path / "backbone", new_images, "--out", tmp_path / "labels.csv")
    with pytest.raises(UserError, match="another --size"):
        call("embed", run, new_images, "--out", tmp_path / "out", "--size", 30)
    with pytest.raises(UserError, match="is a folder"):
        call("predict", run, new_images, "--out", tmp_path)


@pytest.mark.parametrize(("recipe", "options"), [("tiny_vit", []), ("tiny_swin", ["--backbone"]), ("tiny_swinv2", [])])
def test_onnx_runtime_gives_the_same_at_any_batch_size(shapes, tmp_path, recipe, options):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    train(recipe, small(recipe, shapes / "packed", tmp_path / "run", "train.steps=8", "optim.lr=0.02"))
    call("export", tmp_path / "run", tmp_path / "out", "--format", "onnx", *options)
    session, model = onnxruntime.InferenceSession(tmp_path / "out" / "model.onnx"), swinvit.load_model(tmp_path / "run")
    for count in (1, 5):
        images = torch.randn(count, 3, 32, 32)
        wanted = model.features(images) if options else model(images)
        (got,) = session.run(["features" if options else "logits"], {"images": images.numpy()})
        assert wanted.std() > 0.01
        torch.testing.assert_close(torch.tensor(got), wanted, atol=1e-4, rtol=0)


def test_the_model_card_has_the_results_of_these_weights_and_replaces_only_itself(run, shapes, tmp_path):
    task = ["--task", f"a|<b>={shapes}/packed", "--protocol", "knn", "--json"]
    (result,) = call("transfer", run, *task, "--out", run / "transfer" / "knn")["results"]
    for _ in range(2):
        call("export", run, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("timm", "image-classification")
    assert (
        rf"| a\|\<b\> | knn k=20 | top-1 | 32 | {100 * result['mean']:.2f} | 1 | 25 | leaks not checked |" in card.text
    )
    assert "| packed, 125 images |" in card.text and str(shapes) not in card.text
    assert (
        f"{swinvit.load_model(run).card.origin.flop:.2e} FLOP" in card.text
        and not (tmp_path / "MODEL_CARD.md").exists()
    )
    (tmp_path / "README.md").write_text(edited := card.content.replace("# ", "# My ", 1))
    call("export", run, tmp_path)
    assert (tmp_path / "README.md").read_text() == edited and (tmp_path / "MODEL_CARD.md").exists()
