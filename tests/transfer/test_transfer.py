"""Tasks, protocols, exports and scheduled evaluations."""

import json
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from helpers import NEWER_PARTS, call, cli, picture, series, small, train, write_images, write_tar
from PIL import Image
from readers import VIT_TI, assert_exports_agree
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.neighbors import KNeighborsClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.data.images.decode import decode
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.errors import UserError
from swinvit.jobs import scheduled
from swinvit.models.card import Card
from swinvit.models.vit import ViT
from swinvit.objectives.neighbours import Neighbours
from swinvit.runs.provenance import Origin
from swinvit.transfer import names, probes
from swinvit.transfer.finetune import Finetuning
from swinvit.transfer.folds import can_choose, folds_of
from swinvit.transfer.guarding import guarded_images
from swinvit.transfer.options import Options
from swinvit.transfer.tasks import open_tasks

pytestmark = pytest.mark.xdist_group("transfer")
QUICK = ["--set", "train.steps=14", "--set", "data.image_size=48", "--set", "train.batch_size=16"]


@pytest.fixture(scope="module")
def weights(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("weights")
    train("tiny_vit", small("tiny_vit", shapes / "packed", run, "data.mean=[0.4,0.3,0.2]", "model.pre_logits=true"))
    return run


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    root = tmp_path_factory.mktemp("task")
    write_images(root / "train", 3, 30, seed=500)
    write_images(root / "test", 2, 10, seed=900)  # one class is absent
    return root


def test_evaluate_counts_what_timm_counts(real, hub):
    repo = VIT_TI
    root, model = real("imagenet-val"), timm.create_model(hub(repo).replace("hf:", "hf-hub:"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    synsets, judged = (root / "synsets-1k.txt").read_text().split(), json.loads((root / "real.json").read_text())
    counts = np.zeros(4, int)
    for path in root.glob("val/*/*"):
        with torch.no_grad():
            top = model(transform(Image.open(path).convert("RGB"))[None])[0].topk(5).indices.tolist()
        label, listed = synsets.index(path.parent.name), judged[int(path.stem[-8:]) - 1]
        counts += [top[0] == label, label in top, top[0] in listed, bool(listed)]
    ours = json.loads(cli("evaluate", hub(repo), root, "--procs", 2, "--json").stdout)
    assert (ours["n"], ours["real_n"]) == (260, counts[3])
    assert [260 * ours["top1"], 260 * ours["top5"], counts[3] * ours["real_top1"]] == pytest.approx(
        counts[:3], abs=1.001
    )


def test_101_images_and_then_3_count_the_same_on_any_number_of_ranks(weights, tmp_path):
    for count in (101, 3):
        write_tar(
            tmp_path / f"s-{count}.tar",
            [m for i in range(count) for m in ((f"{i}.jpg", picture(i, i % 5)), (f"{i}.cls", i % 5))],
        )
    script = "import sys, os; from swinvit.transfer.evaluation import *\nr = [evaluate(Evaluation(sys.argv[1], d)) for d in sys.argv[2:]]\n"
    script += "if os.environ['RANK'] == '0': print(repr(r), flush=True)\nos._exit(0)"
    start = "import sys; from swinvit.processes import run_ranks; sys.exit(run_ranks(sys.argv[1:], 4))"
    shards = [str(tmp_path / f"s-{count}.tar") for count in (101, 3)]
    result = subprocess.run(
        [sys.executable, "-c", start, sys.executable, "-c", script, weights, *shards], capture_output=True, text=True
    )
    alone = [call("evaluate", weights, shard, "--json") for shard in shards]
    assert result.stdout.strip() == repr(alone) and [scores["n"] for scores in alone] == [101, 3]


def test_evaluation_never_scores_partial_data(weights, tmp_path):
    (write_images(tmp_path, 2, 2) / "class1" / "bad.jpg").write_text("<html>")
    with pytest.raises(UserError, match="Cannot decode .*bad.jpg"):
        call("evaluate", weights, tmp_path)


@pytest.mark.parametrize("images", [30, 300])
def test_the_probes_agree_with_scikit_learn(images):
    random = np.random.default_rng(0)
    centres, labels = random.normal(size=(5, 64)), np.arange(images + 400) % 5
    features = 0.3 * centres[labels] + random.normal(size=(len(labels), 64)) + 3
    x, test, y = features[:images], features[images:], labels[:images]
    given = [torch.tensor(x).float(), torch.tensor(y)[:, None], 5, torch.tensor(test).float()]

    def prepared(values):
        return np.pad((values - x.mean(0)) / (x.std(0) + 1e-5), ((0, 0), (0, 1)), constant_values=100)

    expected = Ridge(1024, fit_intercept=False).fit(prepared(x), 2 * np.eye(5)[y] - 1).predict(prepared(test))
    np.testing.assert_allclose(probes.ridge(*given[:3], [1024]).classifier(given[3]), expected, atol=1e-6)
    left_one_out = RidgeCV(probes.RIDGE_L2S, fit_intercept=False).fit(prepared(x), 2 * np.eye(5)[y] - 1)
    chosen = probes.ridge(*given[:3], probes.RIDGE_L2S)
    assert chosen.choice == left_one_out.alpha_ != 1024
    np.testing.assert_allclose(chosen.classifier(given[3]), left_one_out.predict(prepared(test)), atol=1e-5)
    neighbours = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    assert (Neighbours(*given[:3])(given[3]).argmax(1).numpy() == neighbours.fit(x, y).predict(test)).mean() > 0.995
    heads = probes.LinearHeads.fit(*given[:3], seed=0)
    merits = heads.merits(given[3][:200], torch.tensor(labels[images:][:200, None]))
    scores = heads.best_by([merits]).classifier(given[3][200:])
    theirs = LogisticRegression().fit(x, y).score(test[200:], labels[images:][200:])
    assert (scores.argmax(1).numpy() == labels[images:][200:]).mean() >= theirs - 0.03


def test_features_are_extracted_once_with_the_weights_own_preprocessing(weights, task, tmp_path):
    protocols = [word for name in ("fewshot", "knn", "linear") for word in ("--protocol", name)]
    with mock.patch.object(ViT, "features", autospec=True, side_effect=ViT.features) as spy:
        results = call("transfer", weights, "--task", f"<b>={task}", *protocols, "--out", tmp_path, "--json")
        assert call("transfer", weights, "--task", f"<b>={task}", "--out", tmp_path, "--json") == results
    images = torch.cat([each.args[1] for each in spy.call_args_list])
    assert 110 + 75 + 20 <= len(images) <= 2 * 110  # few-shot squashes its images, and so has features of its own
    assert images[:, 1].max() > 1.01  # beyond [-1, 1], since its mean is 0.3
    assert [entry["setting"] for entry in results["results"]] == ["1-shot", "5-shot", "10-shot", "25-shot", "k=20", ""]
    assert all(entry["n"] == 20 and entry["mean"] > 0.6 and entry["clean"] is None for entry in results["results"])
    assert json.loads((tmp_path / "results.json").read_text()) == results


def test_fine_tuning_chooses_its_rate_on_held_out_training_images(weights, task, tmp_path):
    rates = ["--lr", "300", "--lr", "0.03", "--lr", "1e30"]
    command = ["transfer", weights, "--task", f"t={task}", "--protocol", "finetune", "--out", tmp_path, *QUICK, *rates]
    for part in ("0/2", "1/2"):
        call(*command, "--stage", "sweep", "--part", part)
    (entry,) = call(*command, "--json")["results"]
    assert entry["held_out_top1"]["1e+30"] == 0 and entry["held_out_top1"][str(entry["lr"])] == max(
        entry["held_out_top1"].values()
    )
    assert entry["mean"] > 0.8 and entry["setting"] == "vit (modified)"
    (final,) = [path for path in tmp_path.glob("finetune/*/final*") if path.is_dir()]
    card = swinvit.load_model(final).card
    assert (card.preprocessing.mean, card.config.pre_logits, card.origin.samples) == ((0.4, 0.3, 0.2), False, 90)
    assert series(final)[14] < np.log(3)
    assert {
        json.loads(path.read_text().splitlines()[0])["data"]["samples"]
        for path in tmp_path.glob("finetune/*/lr*/events.jsonl")
    } == {45}  # each half of so small a task is held out in turn


@pytest.mark.parametrize(("each", "held_out"), [(12, []), (30, [45, 45]), (100, [99]), (400, [120])])
def test_a_rate_is_never_chosen_on_a_handful(tmp_path, each, held_out):
    for split, count in (("train", each), ("test", 1)):
        for number in range(3 * count):
            (tmp_path / split / str(number % 3)).mkdir(parents=True, exist_ok=True)
            (tmp_path / split / str(number % 3) / f"{number}.jpg").touch()
    (task,) = open_tasks([str(tmp_path)])
    folds = folds_of(task) if can_choose(task) else []
    assert [len(fold.val) for fold in folds] == held_out
    assert all(sorted([*fold.train.rows, *fold.val.rows]) == list(task.pool.rows) for fold in folds)


def test_a_published_convnet_is_a_baseline(hub, task, tmp_path):
    protocols = ["--protocol", "knn", "--protocol", "finetune", "--rule", "bit"]
    results = call(
        "transfer", hub("timm/resnet18.a1_in1k"), "--task", task, *protocols, *QUICK, "--out", tmp_path, "--json"
    )
    assert [entry["mean"] > 0.7 for entry in results["results"]] == [True, True]


def vtab_folder(root, source):
    paths = sorted(source.glob("*/*"))
    lines = [f"{path} {path.parent.name[-1]}\n" for path in paths]
    root.mkdir()
    for name, part in {
        "train800": lines[1::3],
        "val200": lines[2::3],
        "train800val200": lines[1::3] + lines[2::3],
        "test": lines[::3],
    }.items():
        (root / f"{name}.txt").write_text("".join(part))
    return root


def test_the_published_rules(task, tmp_path):
    def rule(name, task_name, model):
        card = Card(
            swinvit.create_model(model).config,
            Preprocessing(224, (0.5,) * 3, (0.5,) * 3),
            None,
            Origin(weights="w", checksum=""),
        )
        job = Finetuning.of(open_tasks([f"{task_name}={folder}"])[0], card, name, Options(), tmp_path, None)
        return job.recipe, job.rates

    folder = vtab_folder(tmp_path / "vtab", task / "train")
    with torch.device("meta"):
        vit, rates = rule("vit", "pets", "vit_tiny_patch16_224")
        assert (vit.train.steps, vit.optim.name, vit.data.image_size, rates) == (
            500,
            "sgd",
            384,
            [0.001, 0.003, 0.01, 0.03],
        )
        bit, rates = rule("bit", "t", "vit_tiny_patch16_224")
        assert (bit.data.image_size, bit.augment.crop_area, bit.augment.mixup, rates) == (
            128,
            pytest.approx(0.64),
            0,
            [0.003],
        )
        swin, rates = rule("swin", "imagenet", "swin_tiny_patch4_window7_224")
        assert (swin.model.window, swin.train.epochs, swin.optim.name, rates) == (12, 30, "adamw", [4e-5])
        assert swin.model.drop_path == 0.1
        swin, _ = rule("swin", "ILSVRC2012", "swinv2_base_window12_192")
        assert (swin.model.window, swin.model.drop_path, swin.data.val_squash) == (24, 0.2, True)
        for model, size in (("vit_large_patch16_224", 512), ("vit_huge_patch14_224", 518)):
            paper, _ = rule("vit512", "imagenet", model)
            assert (paper.data.image_size, paper.train.ema) == (size, 0.9999)
        mae, rates = rule("mae", "imagenet", "vit_base_patch16_224")
        assert (mae.train.epochs, mae.optim.layer_decay, mae.model.init_pool, rates) == (100, 0.65, "mean", [2e-3])
        for wanted, given in (("swin", "vit"), ("vit512", "vit"), ("mae", "layerwise")):
            assert rule(wanted, "pets", "vit_tiny_patch16_224") == rule(given, "pets", "vit_tiny_patch16_224")
        for name, flip, crop in [
            ("dsprites_loc", False, "none"),
            ("smallnorb_azi", False, "shift"),
            ("KITTI-Dist", True, "none"),
            ("dtd", True, "shift"),
        ]:
            recipe, rates = rule("vtab", name, "vit_tiny_patch16_224")
            assert (recipe.augment.flip, recipe.augment.crop, recipe.train.steps, rates) == (flip, crop, 2500, [0.01])
            assert (recipe.augment.crop_area, recipe.data.val_squash, recipe.data.val_crop) == ((6 / 7) ** 2, True, 1)


def test_googles_rules_leave_out_the_validation_split_of_flowers(real, weights, tmp_path):
    (flowers,), card = open_tasks([f"f={real('flowers-102')}"]), swinvit.load_model(weights).card
    tasks = [Finetuning.of(flowers, card, name, Options(), tmp_path, None).task for name in ("vit", "layerwise")]
    assert [(len(task.pool), len(task.train), len(task.val)) for task in tasks] == [(100, 80, 20), (140, 100, 40)]
    assert not set(tasks[0].pool.rows) & set(flowers.val.rows)


def test_a_result_of_an_earlier_rule_never_passes_for_a_new_one(weights, task, tmp_path):
    command = ["transfer", weights, "--task", f"t={task}", "--protocol", "vtab", "--out", tmp_path, *QUICK, "--json"]
    stored = call(*command, "--set", "train.steps=2")
    del stored["results"][0]["rules"]
    (tmp_path / "results.json").write_text(json.dumps(stored))
    assert len(call(*command, "--set", "train.steps=2")["results"]) == 2
    call("report", tmp_path, "--out", tmp_path / "table.html")
    settings = [line.split(",")[2] for line in (tmp_path / "table.csv").read_text().splitlines()[1:]]
    assert settings == [f"{settings[1]} (earlier rule)", settings[1]] and "train.steps=2" in settings[1]


def test_the_averaging_rule_tests_the_average(weights, task, tmp_path):
    command = ["transfer", weights, "--task", f"imagenet={task}", "--protocol", "finetune", "--rule", "vit512", *QUICK]
    with mock.patch("swinvit.transfer.finetune.load_model", side_effect=swinvit.load_model) as spy:
        (entry,) = call(*command, "--lr", 0.03, "--set", "train.ema=0.5", "--out", tmp_path, "--json")["results"]
    assert spy.call_args.args[1] is True and entry["setting"] == "vit512 (modified)" and entry["mean"] > 0.8


def test_the_usual_folder_names_of_vtab_are_known():
    usual = "caltech101 cifar dtd oxford_flowers102 oxford_iiit_pet sun397 svhn patch_camelyon eurosat resisc45 diabetic_retinopathy"
    usual += " clevr_count clevr_dist dmlab kitti dsprites_loc dsprites_ori smallnorb_azi smallnorb_ele"
    assert list(map(names.canonical, usual.split())) == names.VTAB


def sizes(spec):
    opened = open_tasks([spec])[0]
    assert not set(opened.train.rows) & set(opened.val.rows) and set(opened.val.rows) <= set(opened.pool.rows)
    return len(opened.classes), len(opened.train), len(opened.val), len(opened.test)


def test_tasks_in_their_own_layouts(real, task, tmp_path):
    assert sizes(f"flowers={real('flowers-102')}") == (20, 100, 40, 160)
    assert sizes(f"pets={real('oxford-iiit-pet')}") == (3, 21, 3, 24)
    assert sizes(f"eurosat={real('eurosat')}") == (10, 1440, 160, 400)
    assert sizes(f"dtd={vtab_folder(tmp_path / 'dtd', task / 'train')}") == (3, 30, 30, 30)
    assert sizes("digits=download")[0] == 10
    guarded = guarded_images([f"flowers={real('flowers-102')}", str(task / "test")])
    assert {name: len(rows) for name, (_, rows) in guarded.items()} == {
        "flowers": 160,
        "flowers:val": 40,
        f"{task.name}-test": 20,
    }


def test_a_class_called_train_is_not_a_split(tmp_path):
    (write_images(tmp_path, 3, 2) / "class1").rename(tmp_path / "train")
    assert [len(rows) for _, rows in guarded_images([str(tmp_path)]).values()] == [6]


class Booby:
    def __reduce__(self):
        return sys.exit, ()


@pytest.mark.parametrize("kind", ["10-python", "100-python", "10-binary"])
def test_cifar_archives_are_read_without_unpickling(tmp_path, kind):
    pixels, labels = np.random.default_rng(0).integers(256, size=(20, 3072), dtype=np.uint8), [i % 2 for i in range(20)]
    fine = "fine_" * (kind == "100-python")
    batch = pickle.dumps(
        {"batch_label": Booby(), f"{fine}labels": labels, "data": pixels, "filenames": ["a.png"] * 20}, protocol=2
    )
    meta = pickle.dumps({f"{fine}label_names": ["zebra", "ant"], "num_vis": 3072}, protocol=2)
    records = np.column_stack([labels, pixels]).astype(np.uint8).tobytes()
    members = {
        "10-python": {"data_batch_1": batch, "test_batch": batch, "batches.meta": meta},
        "100-python": {"train": batch, "test": batch, "meta": meta},
        "10-binary": {"data_batch_1.bin": records, "test_batch.bin": records, "batches.meta.txt": "zebra\nant\n"},
    }[kind]
    opened = open_tasks(
        [f"c={write_tar(tmp_path / f'cifar-{kind}.tar.gz', [(f'in/{n}', d) for n, d in members.items()])}"]
    )[0]
    assert opened.classes == ["zebra", "ant"] and opened.test.labels[:, 0].tolist() == labels
    assert np.array_equal(
        decode(opened.test.reader.read(np.array([7]))[0]), pixels[7].reshape(3, 32, 32).transpose(1, 2, 0)
    )


def test_exports_load_in_timm_and_transformers_and_back(shapes, weights, tmp_path):
    variants = {
        "sharded": ("tiny_vit", ["parallel.zero=3"], ["timm", "transformers"]),
        "scaled": (
            "tiny_vit",
            ["model.layer_scale=0.5", "model.qk_scale=0.9", "model.positions=learned_2d"],
            ["timm", "transformers"],
        ),
        "mean": ("tiny_vit", ["model.pool=mean", "model.positions=sinusoidal"], ["timm"]),
        "pooled": ("tiny_vit", ["model.pool=attention", "model.positions=none"], ["timm"]),
        "rotary": ("tiny_vit", [*NEWER_PARTS, "model.positions=rotary", "model.qk_scale=0.9"], ["timm"]),
        "registers": ("tiny_vit", ["model.registers=2", "model.positions=sincos2d"], ["timm", "transformers"]),
        "swinv2": ("tiny_swinv2", [], ["timm", "transformers"]),
        "swin": ("tiny_swin", [], ["timm", "transformers"]),
        "padded": ("tiny_swin", ["data.image_size=24"], ["timm"]),
    }
    exports = {tmp_path / "backbone-timm": weights}
    call("export", weights, tmp_path / "backbone-timm", "--backbone")
    for name, (recipe, more, libraries) in variants.items():
        overrides = small(
            recipe, shapes / "packed", tmp_path / name, "optim.lr=0.02", "train.steps=8", "data.val_crop=0.8", *more
        )
        cli("pretrain", recipe, *overrides, "--procs", 2) if name == "sharded" else train(recipe, overrides)
        for library in libraries:
            call("export", tmp_path / name, folder := tmp_path / f"{name}-{library}", "--format", library)
            exports[folder], again = tmp_path / name, swinvit.load_model(folder)
            images = torch.randn(2, 3, again.config.image_size, again.config.image_size)
            torch.testing.assert_close(again(images), swinvit.load_model(tmp_path / name)(images), atol=1e-4, rtol=0)
            assert again.card.classes == [f"class{label}" for label in range(5)] and again.card.origin.step == 8
    assert_exports_agree(exports, tmp_path)
    for source, library, message in (
        (weights, "timm", "--backbone"),
        (tmp_path / "mean", "transformers", "class token"),
        (tmp_path / "padded", "transformers", "do not divide"),
    ):
        with pytest.raises(UserError, match=message):
            call("export", source, tmp_path / "refused", "--format", library)


def test_due_checkpoints_are_kept_until_evaluated_exactly_once(shapes, task, tmp_path):
    schedule = [f"transfer.tasks.t={task}", "transfer.every=10", "transfer.final=[knn]", "transfer.options.shots=[5]"]
    overrides = small(
        "tiny_vit", shapes / "packed", run := tmp_path / "run", *schedule, "run.keep=1", "run.checkpoint_every=4"
    )
    train("tiny_vit", overrides)
    assert sorted(path.name[-2:] for path in run.glob("checkpoints/*")) == ["10", "20"]
    call("report", run, "--out", tmp_path / "early.html")
    assert (tmp_path / "early.csv").read_text().count("missing") == 2

    assert len(call("transfer-due", run, "--json")["started"]) == 2
    assert len(call("transfer-due", run, "--json")["running"]) == 2
    assert not any(call("transfer-due", run, "--wait", "--json").values())
    assert len(list(run.glob("transfer/*/claims/*"))) == 2 and (run / "report.html").exists()
    board = EventAccumulator(str(run / "tensorboard" / "transfer")).Reload()
    assert [event.step for event in board.Scalars("transfer/t/fewshot 5-shot")] == [10, 20]
    assert [line.split(":")[0] for line in call("status", run, "--json")["transfer"]] == [
        "t fewshot 5-shot",
        "t knn k=20",
    ]


def test_a_failing_evaluation_is_tried_twice(shapes, task, tmp_path):
    train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, f"transfer.tasks.t={task}", "train.steps=1"))
    with mock.patch.object(scheduled, "_launch", return_value={}):  # a job that has gone and left nothing
        outcomes = [scheduled.start_due(tmp_path, False, retry) for retry in (False, False, False, True)]
    assert [next(kind for kind in outcome if outcome[kind]) for outcome in outcomes] == [
        "started",
        "started",
        "failed",
        "started",
    ]
