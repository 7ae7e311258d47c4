"""What every objective promises, for those that need no labels."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, SMALL, call, events, last_checkpoint, on_ranks, picture, series, small, train
from readers import distance, shell_blocks, tensor_files
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.errors import Diverged, UserError
from swinvit.objectives.neighbours import Neighbours

pytestmark = pytest.mark.xdist_group("without labels")
TEACHER = ["distill.teacher={root}/teacher", "distill.teacher_size=24"]
DINO = ["dino.local_views=2", "dino.prototypes=32", "dino.hidden_dim=16", "dino.blur=[1,0.1,0.5]", "train.group_size=2"]
CASES = {
    "stored": ("tiny_vit_distill", TEACHER),
    "distill": (
        "tiny_swin_distill",
        [*TEACHER, "distill.stored=false", "distill.patch_weight=1", "distill.masked_weight=1"],
    ),
    "logits": ("tiny_vit", [*TEACHER, "data.train={shapes}/packed"]),
    "mae": ("tiny_vit_mae", ["mae.decoder_dim=16"]),
    "simmim": ("tiny_swin_simmim", []),
    "dino": ("tiny_vit_dino", [*DINO, "model.pool=token", "dino.head_warmup=2", "optim.final_weight_decay=0.4"]),
}
PIECES = ["train.micro_batch_size=4", "parallel.activation_checkpointing=true"]
LAYOUTS = {"ddp": PIECES, "zero1": ["parallel.zero=1"], "zero3": ["parallel.zero=3", *PIECES]}
ON_RANKS = [(case, layout) for case in CASES for layout in ("zero1", "zero3")] + [("dino", "ddp"), ("mae", "ddp")]
COMPILED = ["dino", "mae"]
WIDE = ["model.dim=192", "data.image_size=64"]  # enough for oneDNN to be used


class Runs:
    def __init__(self, root, shapes):
        self.root, self.shapes = root, shapes

    def job(self, case, name, *more):
        recipe, own = CASES[case]
        settings = [
            *SMALL["_".join(recipe.split("_")[:2])],
            f"data.train={self.root}/plain",
            f"run.dir={self.root / name}",
        ]
        settings += ["train.batch_size=16", "train.steps=6", "run.log_every=1", "run.val_every=0", "ramp.stages=[]"]
        settings += ["optim.name=adamw", "optim.lr=1e-3", "model.drop_path=0.2", f"data.val={self.shapes}/packed/val"]
        return recipe, [*settings, *(each.format(root=self.root, shapes=self.shapes) for each in own), *more]


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("without-labels"), shapes)
    (runs.root / "plain").mkdir()
    for number in range(40):
        (runs.root / "plain" / f"{number}.jpg").write_bytes(picture(number, number % 5))
    train("tiny_vit", small("tiny_vit", shapes / "packed", runs.root / "teacher", "model.dim=36"))
    for case in CASES:
        train(*runs.job(case, case))
    return runs


@pytest.fixture(scope="module")
def on_two_ranks(runs):
    jobs = [runs.job(case, f"{case} {layout}", *LAYOUTS[layout]) for case, layout in ON_RANKS]
    for stop in (["run.stop_at=3"], []):
        jobs += [runs.job(case, f"{case} resumed", *LAYOUTS["zero3"], *stop) for case in ("dino", "stored")]
    for case in COMPILED:
        jobs.append((*runs.job(case, f"{case} compiled", "parallel.zero=2", "train.compile=true"), "compiled"))
    jobs.append(runs.job("mae", "wide zero3", *WIDE, "parallel.zero=3"))
    on_ranks(2, jobs, runs.root)
    return runs.root


def tensors(run):
    return load_file(last_checkpoint(run) / "model.safetensors")


@pytest.mark.parametrize(("case", "layout"), [*ON_RANKS, *((case, "compiled") for case in COMPILED)])
def test_two_ranks_give_the_losses_and_scores_of_one_process(on_two_ranks, case, layout):
    run, alone = on_two_ranks / f"{case} {layout}", on_two_ranks / case
    assert len(series(run)) == 6 and series(run) == pytest.approx(series(alone), abs=1e-4)
    assert distance(tensors(run), tensors(alone)) < 1e-3
    score = "val_top1" if case == "logits" else "val_knn_top1"
    assert series(run, score)[6] == series(alone, score)[6]


def test_onednn_changes_only_the_rounding(runs, on_two_ranks):
    for name, used in (("wide", True), ("wide without", False)):
        train(*runs.job("mae", name, *WIDE, f"train.onednn={used}"))
    assert tensor_files(runs.root / "wide") != tensor_files(runs.root / "wide without")
    for name in ("wide", "wide zero3"):
        assert series(runs.root / name) == pytest.approx(series(runs.root / "wide without"), abs=1e-4)


def test_the_readme_trains_on_a_plain_folder(runs, tmp_path, monkeypatch):
    shutil.copytree(runs.root / "plain", tmp_path / "images")
    monkeypatch.chdir(tmp_path)
    shorter = ["train.steps=2", "train.batch_size=8", f"distill.teacher={runs.root}/teacher", "distill.teacher_size=24"]
    for line in shell_blocks("README.md", "## On a plain folder")[0].splitlines():
        call(*line.split()[1:], *(shorter if "pretrain" in line else []))
    assert np.load("features/embeddings.npy").shape == (40, 96)


@pytest.mark.parametrize("case", ["dino", "stored"])
def test_resuming_under_stage_3_is_exact(on_two_ranks, case):
    assert len(events(on_two_ranks / f"{case} resumed", "started")) == 2
    assert tensor_files(on_two_ranks / f"{case} resumed") == tensor_files(on_two_ranks / f"{case} zero3")


def test_kills_leave_the_same_bits(runs):
    longer, cases = ["train.steps=40", "run.checkpoint_every=2"], ["distill", "mae", "simmim", "dino"]
    jobs = [runs.job(case, f"{case} killed", *longer) for case in cases]
    command = [sys.executable, ROOT / "tests" / "support" / "killed_runs.py", "3", json.dumps(jobs)]
    kills = json.loads(subprocess.run(command, capture_output=True, timeout=400, check=True).stdout)
    assert [kill["killed"] for kill in kills] == [True] * 3 * len(cases)
    for case, job in zip(cases, jobs):
        assert train(*job) and train(*runs.job(case, f"{case} whole", *longer))
        assert events(runs.root / f"{case} killed", "started")[-1]["step"] > 0
        assert tensor_files(runs.root / f"{case} killed") == tensor_files(runs.root / f"{case} whole")


@pytest.mark.parametrize("case", ["stored", "distill", "mae", "simmim", "dino"])
def test_the_encoder_transfers_and_exports(runs, shapes, tmp_path, case):
    results = call(
        "transfer", runs.root / case, "--task", shapes / "packed", "--protocol", "knn", "--out", tmp_path, "--json"
    )
    assert results["results"][0]["mean"] > 0.5
    call("export", runs.root / case, tmp_path / "export")
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(*(swinvit.load_model(each)(images) for each in (tmp_path / "export", runs.root / case)))


@pytest.mark.parametrize("case", ["mae", "simmim"])
def test_reconstructions_are_in_tensorboard(runs, case):
    (image,) = EventAccumulator(str(runs.root / case / "tensorboard")).Reload().Images("val/reconstructions")
    assert (image.height, image.width) == (3 * 32, 8 * 32)


def test_a_frozen_teacher_is_not_saved_and_counts_in_the_compute(runs):
    assert not any(
        "teacher" in name or tensor.shape == (36, 3, 8, 8) for name, tensor in tensors(runs.root / "distill").items()
    )
    teacher = 2 * swinvit.load_model(runs.root / "teacher").macs(24)
    its_training = swinvit.load_model(runs.root / "teacher").card.origin.flop
    for case, passes, teacher_passes in (("stored", 1, 40), ("distill", 2, 6 * 16)):
        student = swinvit.load_model(runs.root / case)
        expected = 6 * 16 * 6 * passes * student.macs(32) + teacher_passes * teacher + its_training
        assert student.card.origin.total_flop == pytest.approx(expected, rel=1e-4)


def test_a_student_is_clean_only_against_what_its_teacher_was(runs, shapes, tmp_path):
    (tmp_path / "test" / "class0").mkdir(parents=True)
    shutil.copy(runs.root / "plain" / "3.jpg", tmp_path / "test" / "class0")
    call("dedup", runs.root / "plain", "--against", f"t={tmp_path}/test", "--out", tmp_path / "dedup")
    excluding = f"data.exclude={tmp_path}/dedup/exclude.txt"
    train(*runs.job("mae", "clean teacher", excluding))
    train(*runs.job("stored", "of a clean teacher", excluding, f"distill.teacher={runs.root}/clean teacher"))
    train(*runs.job("stored", "of another teacher", excluding))
    origins = [swinvit.load_model(runs.root / f"of {which} teacher").card.origin for which in ("a clean", "another")]
    assert [[test.name for test in origin.clean_against] for origin in origins] == [["t"], []]


def test_a_teacher_may_move_but_not_change(runs, tmp_path):
    train(*runs.job("stored", "moved", "run.stop_at=2"))
    with pytest.raises(UserError, match="teacher: "):
        train(*runs.job("stored", "moved", f"distill.teacher={runs.root}/logits"))
    assert train(
        *runs.job("stored", "moved", f"distill.teacher={shutil.copytree(runs.root / 'teacher', tmp_path / 't')}")
    )


def test_stored_features_outlast_an_image_that_cannot_be_decoded(runs, tmp_path):
    (shutil.copytree(runs.root / "plain", tmp_path / "plain") / "7.jpg").write_text("<html>")
    assert train(*runs.job("stored", "with a bad image", f"data.train={tmp_path}/plain"))
    assert series(runs.root / "with a bad image", "bad_samples")[6] == 1


def test_dino_delivers_its_teacher_and_protects_the_encoder_while_its_head_warms_up(runs):
    train(*runs.job("dino", "warming", "optim.weight_decay=0", "optim.final_weight_decay=null", "run.stop_at=2"))
    warming, later = tensors(runs.root / "warming"), tensors(runs.root / "dino")
    name = "blocks.0.attn.qkv.weight"
    assert torch.equal(warming[name], warming[f"objective.model.{name}"])
    assert not torch.equal(warming["objective.head.mlp.0.weight"], warming["objective.average_head.mlp.0.weight"])
    assert not torch.equal(later[name], later[f"objective.model.{name}"])
    assert torch.equal(swinvit.load_model(runs.root / "dino").get_parameter(name), later[name])
    assert (
        1 < series(runs.root / "dino", "effective_rank")[6] <= 24
        and 1 <= series(runs.root / "dino", "prototypes_used")[6] <= 32
    )


def test_a_collapse_stops_the_run_with_advice(runs):
    too_soft = ["dino.teacher_temperature=[0.04,50]", "dino.temperature_warmup=100%", "train.steps=30"]
    train(*runs.job("dino", "collapsing", *too_soft[2:], "run.stop_at=10"))
    with pytest.raises(Diverged, match="collapsed.*a lower dino.teacher_temperature"):
        train(*runs.job("dino", "collapsed", *too_soft, f"run.branch_from={runs.root}/collapsing"))


def test_a_collapse_onto_one_prototype_gets_the_opposite_advice(runs):
    too_sharp = ["dino.centring=logits", "dino.teacher_temperature=[0.001,0.001]", "dino.koleo_weight=0"]
    with pytest.raises(Diverged, match="same few prototypes.*a higher dino.teacher_temperature"):
        train(*runs.job("dino", "one prototype", *too_sharp, "dino.momentum=0", "optim.lr=0.1", "train.steps=40"))


def test_each_validation_image_is_classified_by_the_others():
    random = np.random.default_rng(0)
    labels = np.arange(90) % 3
    features = random.normal(size=(3, 8))[labels] + 1.5 * random.normal(size=(90, 8))
    theirs = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    ours = Neighbours(torch.tensor(features), torch.tensor(labels)[:, None], 3)
    ours.block = 7
    assert ours.each_by_the_others().tolist() == theirs.fit(features, labels).predict(None).tolist()


@pytest.mark.parametrize(
    ("case", "setting", "message"),
    [
        ("stored", "distill.teacher=null", "Name the weights to learn from"),
        ("stored", "distill.patch_weight=1", "keeps no patches"),
        ("mae", "distill.teacher=anything", "no use for distill.teacher"),
        ("mae", "model.pre_logits=true", "unset model.pre_logits"),
        ("mae", "data.holdout=0.1", "data.holdout"),
        ("simmim", "train.objective=mae", "only a ViT"),
        ("simmim", "simmim.cell=12", "whole cells"),
        ("dino", "train.group_size=1", "Raise train.group_size"),
        ("dino", "train.micro_batch_size=3", "multiples of train.group_size"),
        ("logits", "distill.teacher={root}/mae", "lacks 5 of the data's classes"),
    ],
)
def test_what_cannot_work_is_refused(runs, case, setting, message):
    with pytest.raises(UserError, match=message):
        train(*runs.job(case, "refused", setting.format(root=runs.root)))
