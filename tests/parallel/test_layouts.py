"""A run is a function of its recipe: real ranks, real DeepSpeed, and the same numbers on every layout."""

import json
import shutil

import pytest
from helpers import EVERY_PART, EVERYTHING_ON, events, last_checkpoint, on_ranks, series, small, train
from readers import distance
from safetensors.torch import load_file

from swinvit.files import digest

pytestmark = pytest.mark.xdist_group("layouts")
ACCUMULATE, RECOMPUTE = "train.micro_batch_size=4", "parallel.activation_checkpointing=true"
SGD = ["optim.name=sgd", "optim.lr=0.1", "train.steps=6"]
ONE_BIG_STEP = [
    "optim.name=sgd",
    "optim.lr=0.1",
    "optim.clip=0",
    "optim.warmup=0",
    "train.steps=2",
    "train.batch_size=64",
]
ONE_BIG_STEP += ["augment.mixup=0", "augment.cutmix=0", "optim.momentum=1e-9"]
FAST = ["ramp.stages=[{until: 0.4, image_size: 16}]", "optim.lr=8e-3"]  # a higher rate amplifies rounding
WIDE = ["model.dim=384", "model.depth=3", "train.steps=2", "train.batch_size=8", "train.micro_batch_size=2"]

# name: (ranks, recipe, overrides, probe). Each is compared with the same recipe on one process.
RUNS = {}
for model in ("tiny_vit", "tiny_swin"):
    for zero in range(4):
        RUNS[f"{model} zero{zero}"] = (2, model, [f"parallel.zero={zero}"])
        RUNS[f"{model} zero{zero} pieces"] = (
            2,
            model,
            [f"parallel.zero={zero}", ACCUMULATE, RECOMPUTE, "data.workers=2"],
        )
    RUNS[f"{model} uneven"] = (3, model, ["parallel.zero=2", "train.micro_batch_size=2"])
RUNS["uneven ddp"] = (3, "tiny_vit", ["train.micro_batch_size=2"])
RUNS["uneven zero3"] = (3, "tiny_swin", ["parallel.zero=3", "parallel.activation_checkpointing=selective"])
RUNS["offload zero1"] = (2, "tiny_vit", ["parallel.zero=1", "parallel.offload=true", ACCUMULATE])
RUNS["offload zero2"] = (2, "tiny_vit", ["parallel.zero=2", "parallel.offload=true", ACCUMULATE])
RUNS["offload zero3"] = (2, "tiny_vit", ["parallel.zero=3", "parallel.offload=true", ACCUMULATE])
RUNS["compiled zero2"] = (2, "tiny_swin", ["parallel.zero=2", "train.compile=true"], "compiled")
RUNS["compiled zero3"] = (2, "tiny_vit", ["parallel.zero=3", "train.compile=true", RECOMPUTE], "compiled")
RUNS["compiled ddp"] = (2, "tiny_vit", ["train.compile=true"], "compiled")
LAMB = ["optim.name=lamb", "optim.lr=0.02", "augment.three_augment=true", "augment.color_jitter=0.3"]
DROPPING = "ramp.stages=[{until: 0.4, patch_drop: 0.5}]"
RESUMED = {
    "swin v2 zero1": (2, "tiny_swinv2", ["parallel.zero=1", ACCUMULATE, *LAMB]),
    "every part zero3": (2, "tiny_vit", ["parallel.zero=3", RECOMPUTE, *EVERY_PART, DROPPING, *LAMB]),
}
RUNS |= RESUMED
RUNS["swin v2 zero3"] = (3, "tiny_swinv2", ["parallel.zero=3", RECOMPUTE, *LAMB])
RUNS["every part ddp"] = (2, "tiny_vit", [ACCUMULATE, *EVERY_PART, DROPPING, *LAMB])
RUNS["every part offloaded"] = (
    3,
    "tiny_vit",
    ["parallel.zero=2", "parallel.offload=true", *EVERY_PART, DROPPING, *LAMB],
)
SAME_LOSSES = list(RUNS)
for zero in range(4):
    stage = f"parallel.zero={zero}"
    for clip in (0.01, 5, 0):
        RUNS[f"clip{clip} zero{zero}"] = (2, "tiny_vit", [*SGD, f"optim.clip={clip}", stage, ACCUMULATE])
    RUNS[f"bf16 zero{zero}"] = (
        2,
        "tiny_vit",
        [*ONE_BIG_STEP, stage, "train.precision=bf16", "train.micro_batch_size=1"],
    )
    RUNS[f"nan once zero{zero}"] = (
        2,
        "tiny_vit",
        [stage, "train.steps=8", f"optim.name={['muon', 'lamb'][zero % 2]}"],
        "nan once",
    )
    RUNS[f"nan always zero{zero}"] = (2, "tiny_vit", [stage, "run.checkpoint_every=5"], "nan from 6")
    RUNS[f"muon zero{zero}"] = (2 + zero % 2, "tiny_vit_fast", [stage, *FAST])
    RUNS[f"held zero{zero}"] = (2, "tiny_vit", [stage, *WIDE], "held")
    RUNS[f"left zero{zero}"] = (2, "tiny_vit", [stage, "train.steps=2", "train.precision=bf16"], "left behind")
    RUNS[f"step runs out zero{zero}"] = (2, "tiny_vit", [stage, "train.steps=4"], "step runs out")
RUNS["trial runs out"] = (2, "tiny_vit", ["parallel.zero=1", "train.steps=4"], "trial runs out")
RUNS["no headers"] = (2, "tiny_vit", ["train.compile=true"], "no headers")
RUNS["timers"] = (2, "tiny_vit", ["parallel.zero=1", "train.steps=5"], "timers")
RUNS["compiled wide ddp"] = (2, "tiny_vit", [*WIDE, "model.dim=768", "model.depth=2", "train.compile=true"], "compiled")
RUNS["compiled wide zero1"] = (2, "tiny_vit", [*RUNS["compiled wide ddp"][2], "parallel.zero=1"], "compiled")
for optimizer in ("adamw", "muon_all"):
    RUNS[f"sent {optimizer}"] = (3, "tiny_vit", [*WIDE, "model.depth=1", f"optim.name={optimizer}"], "sent")
RUNS["muon uneven ddp"] = (3, "tiny_swin_fast", FAST)
for zero in (1, 2):
    RUNS[f"aligned zero{zero}"] = (2, "tiny_swin", [f"parallel.zero={zero}", "train.steps=2"], "misaligned")
RUNS["muon blocks"] = (2, "tiny_vit_fast", ["parallel.zero=1", "optim.name=muon", *FAST])
RUNS["muon swin v2"] = (2, "tiny_swinv2", ["parallel.zero=3", "optim.name=muon_all"])
RUNS["muon every part"] = (2, "tiny_vit", ["parallel.zero=2", "optim.name=muon", *EVERY_PART])
RUNS["muon swin"] = (2, "tiny_swin_fast", ["parallel.zero=2", *FAST])
LAYOUT_KEYS = ("parallel.", "train.micro_batch_size", "data.workers", "train.precision", "train.compile")


class Runs:
    def __init__(self, root, data):
        self.root, self.data = root, data

    def overrides(self, name, recipe, more):
        return small(recipe, self.data, self.root / name, *EVERYTHING_ON, "run.val_every=0", *more)

    def job(self, name, recipe, more, *probe):
        return recipe, self.overrides(name, recipe, more), *probe

    def alone(self, name):
        _, recipe, more, *_ = RUNS[name]
        more = [setting for setting in more if not setting.startswith(LAYOUT_KEYS)]
        train(recipe, self.overrides(reference := f"alone {recipe} {digest(more)}", recipe, more))
        return self.root / reference

    def notes(self, name, rank):
        return json.loads((self.root / name / f"notes-{rank}.json").read_text())


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("layouts"), shapes / "packed")
    (runs.root / "exclude.txt").write_text("".join(f"{key}\n" for key in excluded_keys(shapes)))
    jobs = {n: [runs.job(name, *run[1:]) for name, run in RUNS.items() if run[0] == n] for n in (2, 3)}
    jobs[2].append(
        runs.job("excluding", "tiny_vit", [f"data.exclude={runs.root}/exclude.txt", "train.steps=14"], "rows")
    )
    # An epoch has 7 steps, so what is saved at step 5 continues across two epoch boundaries.
    jobs[2].append(runs.job("saved", "tiny_vit", ["parallel.zero=2", "run.stop_at=5"]))
    jobs[2].append(runs.job("muon resumed", "tiny_vit_fast", ["parallel.zero=2", *FAST, "run.stop_at=5"]))
    jobs[2].append(runs.job("muon resumed", "tiny_vit_fast", ["parallel.zero=2", *FAST]))
    for name, (_, recipe, more) in RESUMED.items():
        jobs[2] += [runs.job(f"{name} resumed", recipe, [*more, *stop]) for stop in (["run.stop_at=5"], [])]
    jobs[2].sort(key=lambda job: "compiled" in job)  # last, since the fake tensors they leave cannot be weighed
    on_ranks(2, jobs[2], runs.root)
    for name in ("on one", "on three", "on zero3"):
        shutil.copytree(runs.root / "saved", runs.root / name)
    jobs[3] += [
        runs.job("on three", "tiny_vit", ["parallel.zero=1"]),
        runs.job("on zero3", "tiny_vit", ["parallel.zero=3"]),
    ]
    jobs[3] += [
        runs.job("ddp resumed", "tiny_vit", ["train.micro_batch_size=2", *stop]) for stop in (["run.stop_at=5"], [])
    ]
    on_ranks(3, jobs[3], runs.root)
    train("tiny_vit", runs.overrides("on one", "tiny_vit", []))
    return runs


@pytest.mark.parametrize("name", RESUMED)
def test_newer_models_resume_exactly_under_lamb(runs, name):
    assert len(events(runs.root / f"{name} resumed", "started")) == 2
    assert distance(tensors(runs.root / f"{name} resumed"), tensors(runs.root / name)) == 0


def train_keys(shapes):
    from swinvit.data.sources.opening import open_dataset

    return list(open_dataset(str(shapes / "packed")).keys)


def excluded_keys(shapes):
    return train_keys(shapes)[::10]  # 13 of 125, which leaves seven whole batches


def tensors(run, kind="model"):
    return load_file(last_checkpoint(run) / f"{kind}.safetensors")


@pytest.mark.parametrize("name", SAME_LOSSES)
def test_twenty_steps_give_the_same_losses(runs, name):
    run, alone = runs.root / name, runs.alone(name)
    ranks, _, overrides, *_ = RUNS[name]
    zero = next((setting[-1] for setting in overrides if setting.startswith("parallel.zero")), "0")
    (started,) = events(run, "started")
    assert (started["engine"], started["ranks"]) == ("DDP" if zero == "0" else f"ZeRO-{zero}", ranks)
    assert (started["micro_steps"] > 1) == any("micro_batch" in setting for setting in overrides)
    assert events(alone, "started")[0]["engine"] == "single"
    assert len(series(run)) == 20 and series(run)[20] < series(run)[1]
    assert series(run) == pytest.approx(series(alone), abs=1e-4)
    for count in ("val_n", "val_top1", "val_ema_top1"):
        assert series(run, count) == series(alone, count)
    for kind in ("model", "ema", "moment1", "moment2"):
        assert distance(tensors(run, kind), tensors(alone, kind)) < 1e-3, kind


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("clip", [0.01, 5, 0])
def test_clipping_and_the_rate_are_the_same_on_every_stage(runs, clip, zero):
    name = f"clip{clip} zero{zero}"
    assert distance(tensors(runs.root / name, "moment1"), tensors(runs.alone(name), "moment1")) < 1e-5
    assert series(runs.root / name, "lr") == series(runs.alone(name), "lr")
    assert series(runs.root / name, "grad_norm") == pytest.approx(series(runs.alone(name), "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_bf16_over_32_micro_batches_is_as_close_to_fp32_as_under_ddp(runs, zero):
    # With next to no momentum, SGD's buffer is the last gradient.
    exact = tensors(runs.alone("bf16 zero0"), "moment1")
    ddp, own = (distance(tensors(runs.root / f"bf16 zero{stage}", "moment1"), exact) for stage in (0, zero))
    assert events(runs.root / f"bf16 zero{zero}", "started")[0]["micro_steps"] == 32
    assert 1e-5 < own <= 1.05 * ddp < 0.02


@pytest.mark.parametrize("name", [name for name in RUNS if name.startswith("muon")])
def test_fast_recipes_are_the_same_on_every_layout(runs, name):
    assert series(runs.root / name) == pytest.approx(series(runs.alone(name)), abs=1e-3)
    assert distance(tensors(runs.root / name), tensors(runs.alone(name))) < 1e-2


@pytest.mark.parametrize("name", ["on one", "on three", "on zero3"])
def test_a_zero2_checkpoint_continues_on_another_layout(runs, name):
    assert [start["step"] for start in events(runs.root / name, "started")] == [0, 5]
    assert series(runs.root / name) == pytest.approx(series(runs.root / "tiny_vit zero2"), abs=1e-4)
    assert distance(tensors(runs.root / name, "ema"), tensors(runs.root / "tiny_vit zero2", "ema")) < 1e-3


@pytest.mark.parametrize(("resumed", "unbroken"), [("muon resumed", "muon zero2"), ("ddp resumed", "uneven ddp")])
def test_resuming_on_the_same_layout_is_exact(runs, resumed, unbroken):
    assert len(events(runs.root / resumed, "started")) == 2
    assert distance(tensors(runs.root / resumed), tensors(runs.root / unbroken)) == 0


def test_the_number_of_files_does_not_grow_with_the_ranks(runs):
    names = [sorted(f.name for f in last_checkpoint(runs.root / name).iterdir()) for name in ("on one", "on zero3")]
    assert names[0] == names[1] and len(names[0]) == 5


@pytest.mark.parametrize("zero", range(4))
def test_a_nan_on_one_rank_is_skipped_by_all(runs, zero):
    run = runs.root / f"nan once zero{zero}"
    assert series(run, "skipped") == {step: int(step > 3) for step in range(1, 9)}
    assert series(run)[4] is None
    assert distance(tensors(run), tensors(runs.root / f"nan once zero{zero % 2}")) < 1e-3
    assert all(tensor.isfinite().all() for tensor in tensors(run).values())


@pytest.mark.parametrize("zero", range(4))
def test_lasting_nans_stop_the_run_and_keep_the_last_good_checkpoint(runs, zero):
    name = f"nan always zero{zero}"
    assert all("not finite for 10 steps in a row" in runs.notes(name, rank)[0] for rank in (0, 1))
    assert (runs.root / name / "checkpoints" / "step-000000005").exists()
    assert all(tensor.isfinite().all() for tensor in tensors(runs.root / name).values())


@pytest.mark.parametrize("zero", range(4))
def test_plan_knows_what_ranks_hold(runs, zero):
    predicted, held = runs.notes(f"held zero{zero}", 0)
    assert 0.9 * held < predicted < 1.15 * held  # it also counts buckets that live only during a backward pass


def test_no_excluded_sample_reaches_the_model_and_every_other_does(runs, shapes):
    batches = runs.notes("excluding", 0) + runs.notes("excluding", 1)
    for epoch in range(2):
        seen = [key for step, keys in batches if step // 7 == epoch for key in keys]
        assert sorted(seen) == sorted(set(train_keys(shapes)) - set(excluded_keys(shapes)))


@pytest.mark.parametrize("zero", range(4))
def test_a_finished_run_leaves_no_tensors_behind(runs, zero):
    weights = (last_checkpoint(runs.root / f"left zero{zero}") / "model.safetensors").stat().st_size
    assert runs.notes(f"left zero{zero}", 0)[0] < weights / 10


@pytest.mark.parametrize("zero", [1, 2])
def test_zero_lays_every_weight_where_compiled_kernels_expect_it(runs, zero):
    assert runs.notes(f"aligned zero{zero}", 0) == []


def test_muon_under_ddp_sends_two_bytes_a_parameter_more_than_adamw_at_most(runs):
    adamw, muon = ([runs.notes(f"sent {name}", rank)[-1] for rank in range(3)] for name in ("adamw", "muon_all"))
    assert adamw == pytest.approx([8 * 2 / 3] * 3, rel=0.1)  # a ring's all-reduce, which shows that the count is right
    assert all(1.3 < with_muon - without <= 2.2 for with_muon, without in zip(muon, adamw))


def test_ddp_does_not_cut_a_compiled_block_into_several_graphs(runs):
    assert runs.notes("compiled wide ddp", 0) == runs.notes("compiled wide zero1", 0) != []


def test_deepspeed_does_not_wait_for_the_device_to_time_it(runs):
    assert len(series(runs.root / "timers")) == 5 and runs.notes("timers", 0) == []


def test_a_rank_that_cannot_compile_is_named_by_all(runs):
    for rank in (0, 1):
        assert "on rank 1, main.c:1: fatal error: Python.h" in runs.notes("no headers", rank)[0]


def test_a_trial_that_runs_out_on_one_rank_makes_all_go_smaller(runs):
    (started,) = events(runs.root / "trial runs out", "started")
    assert started["micro_batch_size"] == 4 and "a trial with 8 ran out of memory" in started["choices"][-1]
    for rank in (0, 1):
        assert runs.notes("trial runs out", rank)[:3] == [["trial", 8], ["trial", 4], ["step", 4]]
    assert series(runs.root / "trial runs out") == pytest.approx(series(runs.alone("trial runs out")), abs=1e-4)


@pytest.mark.parametrize("zero", range(4))
def test_a_first_step_that_runs_out_is_taken_again_with_fewer_images(runs, zero):
    name = f"step runs out zero{zero}"
    assert [start["micro_batch_size"] for start in events(runs.root / name, "started")] == [8, 4]
    assert len(series(runs.root / name)) == 4
    assert series(runs.root / name) == pytest.approx(series(runs.alone(name)), abs=1e-4)
