"""Four ranks as two nodes: what travels in bf16, weights that no rank holds whole, and checkpoints in parts."""

import json
import shutil

import pytest
import torch
from helpers import call, events, last_checkpoint, on_ranks, series, small, train
from readers import distance
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.runs import checkpoints

pytestmark = pytest.mark.xdist_group("sharding")
LAYOUTS = {f"zero{stage}": [f"parallel.zero={stage}"] for stage in range(4)}
LAYOUTS["within nodes"] = ["parallel.zero=3", "parallel.within_nodes=true"]
BASE = ["model.dim=96", "train.steps=4", "optim.warmup=0", "train.ema=0.9", "run.val_every=2"]
# With next to no momentum, SGD's buffer is the last gradient.
GRADIENT = ["optim.name=sgd", "optim.lr=0.01", "optim.momentum=1e-9", "train.steps=2", "run.val_every=0"]
BF16 = "train.precision=bf16"
WIDE = ["model.dim=384", "model.depth=3", "train.steps=3", "train.batch_size=4", "data.val=none", BF16]


def overrides(shapes, run, *more):
    return small("tiny_vit", shapes / "packed", run, *BASE, *more)


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("sharding")
    train("tiny_vit", overrides(shapes, root / "alone"))
    train("tiny_vit", overrides(shapes, root / "alone gradient", *GRADIENT))
    train("tiny_vit", overrides(shapes, root / "alone bf16", *GRADIENT, BF16))
    call("export", root / "alone", root / "published", "--format", "timm")
    tuning = [f"model.init={root}/published", "model.init_head=mapped", "data.image_size=48"]
    train("tiny_vit", overrides(shapes, root / "alone tuned", *tuning))

    def job(name, probe, *more):
        return "tiny_vit", overrides(shapes, root / name, *more), probe

    jobs = []
    for name, layout in LAYOUTS.items():
        jobs.append(job(name, "two nodes", *layout, "train.micro_batch_size=2"))
        jobs.append(job(f"bf16 {name}", "two nodes", *layout, *GRADIENT, BF16, "train.micro_batch_size=2"))
    for stage in range(4):
        jobs.append(job(f"sent zero{stage}", "sent", f"parallel.zero={stage}", *WIDE))
    for name in ("zero0", "zero1", "zero3"):
        jobs.append(job(f"parts {name}", "small parts", *LAYOUTS[name], "run.stop_at=2"))
    for stop in (["run.stop_at=2"], []):
        jobs.append(job("resumed bf16", "two nodes", *LAYOUTS["within nodes"], BF16, *stop))
        jobs.append(job("resumed zero1", "two nodes", *LAYOUTS["zero1"], BF16, *stop))
    jobs.append(job("unbroken bf16", "two nodes", *LAYOUTS["within nodes"], BF16))
    jobs.append(job("unbroken zero1", "two nodes", *LAYOUTS["zero1"], BF16))
    jobs.append(job("tuned", "uneven validation", "parallel.zero=3", *tuning, "run.inspect_every=4"))
    jobs.append(job("trial", "trial runs out", "parallel.zero=3", "train.batch_size=32"))
    jobs.append(job("whole", "whole weights", "parallel.zero=3", *WIDE, "model.depth=12", "data.val=null"))
    on_ranks(4, jobs, root)
    return root


def tensors(run, kind="model"):
    checkpoint = last_checkpoint(run)
    files = checkpoints.read_manifest(checkpoint).files_of(kind)
    return {name: tensor for file in files for name, tensor in load_file(checkpoint / file).items()}


def notes(run):
    return [json.loads((run / f"notes-{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_summing_within_nodes_and_then_across_them_gives_the_losses_of_one_process(runs, name):
    assert series(runs / name) == pytest.approx(series(runs / "alone"), abs=1e-5)
    assert series(runs / name, "val_ema_top1") == series(runs / "alone", "val_ema_top1")
    assert distance(tensors(runs / name, "moment1"), tensors(runs / "alone", "moment1")) < 1e-4


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_gradient_that_travels_in_bf16_is_nearly_as_exact_as_one_that_does_not(runs, name):
    exact = tensors(runs / "alone gradient", "moment1")
    alone, own = (distance(tensors(runs / run, "moment1"), exact) for run in ("alone bf16", f"bf16 {name}"))
    assert 1e-4 < own < 1.5 * alone


@pytest.mark.parametrize(("stage", "expected"), [(0, 4), (1, 4), (2, 4), (3, 6)])
def test_the_bytes_that_a_parameter_costs(runs, stage, expected):
    """A rank sends the three quarters that are not its own. Stage 3 keeps the last block for the backward pass."""
    per_rank = [sum(of_rank[1:]) / len(of_rank[1:]) for of_rank in notes(runs / f"sent zero{stage}")]
    assert 0.8 * expected < sum(per_rank) / 3 < 1.1 * expected
    assert max(per_rank) < 1.1 * min(per_rank)


@pytest.mark.parametrize("name", ["bf16", "zero1"])
def test_resuming_in_bf16_is_exact(runs, name):
    assert len(events(runs / f"resumed {name}", "started")) == 2
    assert distance(tensors(runs / f"resumed {name}"), tensors(runs / f"unbroken {name}")) == 0


def test_stage_3_starts_from_published_weights_validates_uneven_shares_and_inspects(runs):
    assert series(runs / "tuned") == pytest.approx(series(runs / "alone tuned"), abs=1e-5)
    for figure in ("val_n", "val_top1", "val_ema_top1"):
        assert series(runs / "tuned", figure) == series(runs / "alone tuned", figure)
    assert "inspect/rollout" in EventAccumulator(str(runs / "tuned" / "tensorboard")).Reload().Tags()["images"]


def test_stage_3_tries_its_micro_batch_without_the_weights(runs):
    assert events(runs / "trial", "started")[0]["micro_batch_size"] == 4 and len(series(runs / "trial")) == 4


def test_under_stage_3_no_rank_ever_has_half_of_the_matrices_whole(runs):
    for of_rank in notes(runs / "whole"):
        assert {moment for moment, _ in of_rank} == {"built", "after a forward pass", "validating"}
        assert max(share for _, share in of_rank) < 0.5


@pytest.mark.parametrize("name", ["zero0", "zero1", "zero3"])
def test_a_large_checkpoint_is_written_by_every_rank_and_continues_on_one(runs, shapes, tmp_path, name):
    written = notes(runs / f"parts {name}")
    manifest = checkpoints.read_manifest(last_checkpoint(runs / f"parts {name}"))
    assert all(written) and sorted(file for files in written for file in files) == sorted(manifest.files)
    assert manifest.version == 2 and 4 < len(manifest.files) <= 4 * 8
    shutil.copytree(runs / f"parts {name}", tmp_path / "run")
    train("tiny_vit", overrides(shapes, tmp_path / "run"))
    assert series(tmp_path / "run") == pytest.approx(series(runs / "alone"), abs=1e-5)
    assert distance(tensors(tmp_path / "run", "ema"), tensors(runs / "alone", "ema")) < 1e-4


def test_weights_in_parts_open_and_a_missing_part_is_damage(runs, tmp_path):
    run = shutil.copytree(runs / "parts zero3", tmp_path / "run")
    torch.testing.assert_close(dict(swinvit.load_model(run, ema=True).state_dict()), tensors(run, "ema"))
    (part,) = last_checkpoint(run).glob("model-2-of-*")
    part.unlink()
    with pytest.raises(swinvit.UserError, match=f"{part.name} is missing"):
        swinvit.load_model(last_checkpoint(run))
