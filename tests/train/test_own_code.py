"""The examples and other code of a user's own, frozen weights and layer decay: alone, on ranks, and resumed."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, call, events, last_checkpoint, on_ranks, series, small, write_images
from readers import tensor_files
from safetensors.torch import load_file

import swinvit
from swinvit.train.building import build_objective
from swinvit.user_code import load_code

pytestmark = pytest.mark.xdist_group("own code")
EXAMPLES, OWN = ROOT / "examples", ROOT / "tests" / "support" / "own_code.py"
CLASSES = [f"class{label}" for label in range(5)]
PLAIN = ["model.dim=null", "model.depth=null", "model.heads=null", "model.drop_path=0"]
TIMM_VIT = [*PLAIN, "model.name=timm:deit_tiny_patch16_224", "model.arguments={embed_dim: 24, depth: 2, patch_size: 8}"]
FINE = ["model.freeze=[patch_embed,pos_embed,cls_token,blocks.0.*,*.mlp.fc2.weight]", "optim.layer_decay=0.5"]
FINE += ["train.ema=0.9", "model.depth=3"]
# name: (ZeRO stage, overrides)
CASES = {
    "loss": (2, [f"train.objective={EXAMPLES}/focal_loss.py:FocalLoss", "train.arguments.gamma=1", "augment.mixup=1"]),
    "attention": (3, [f"model.name={EXAMPLES}/gated_attention.py:gated_vit", "model.drop_path=0.2"]),
    "augmentation": (1, [f"augment.custom={EXAMPLES}/grid_mask.py:GridMask", "augment.arguments.chance=0.7"]),
    "two views": (3, [f"train.objective={OWN}:TwoViews", "model.drop_path=0.2"]),
    "encoder": (3, [*PLAIN, f"model.name={OWN}:Mixer", "model.arguments.width=12", "optim.name=muon"]),
    "encoder without labels": (1, [*PLAIN, f"model.name={OWN}:Mixer", f"train.objective={OWN}:TwoViews"]),
    "timm": (3, [*TIMM_VIT, "optim.name=muon", "parallel.activation_checkpointing=true", "optim.layer_decay=0.8"]),
}
TAUGHT = [f"train.objective={OWN}:Taught", "model.dim=72"]  # so that some weights are large
CASES |= {f"teacher zero{stage}": (stage, TAUGHT) for stage in (1, 3)}
for stage in range(4):
    CASES[f"frozen zero{stage}"] = (stage, FINE if stage == 2 else [*FINE, "optim.name=muon"])
CASES["frozen adamw zero3"] = (3, FINE)


def overrides(shapes, run, *more):
    return small("tiny_vit", shapes / "packed", run, "train.steps=8", "optim.warmup=2", "run.val_every=0", *more)


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("own"), []
    for name, (stage, more) in CASES.items():
        swinvit.pretrain("tiny_vit", overrides(shapes, root / "alone" / name, *more))
        on_two = overrides(shapes, root / "two" / name, *more, f"parallel.zero={stage}", "train.micro_batch_size=4")
        jobs += [("tiny_vit", [*on_two, "run.stop_at=4"]), ("tiny_vit", on_two)]
    on_ranks(2, jobs, root)
    return root


def stored(run, kind="model"):
    return load_file(last_checkpoint(run) / f"{kind}.safetensors")


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_that_stop_and_resume_give_the_losses_of_one_process(runs, name):
    alone, two = runs / "alone" / name, runs / "two" / name
    assert [(start["step"], start["ranks"]) for start in events(two, "started")] == [(0, 2), (4, 2)]
    assert len(set(series(alone).values())) == 8
    assert series(two) == pytest.approx(series(alone), abs=1e-3 if "optim.name" in str(CASES[name]) else 1e-5)
    torch.testing.assert_close(stored(two), stored(alone), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["loss", "attention", "augmentation"])
def test_an_example_changes_training_and_its_weights_transfer(runs, shapes, tmp_path, name):
    (choice,) = [setting for setting in CASES[name][1] if ".py:" in setting]
    others = [setting for setting in CASES[name][1] if ".py:" not in setting and "arguments" not in setting]
    swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "plain", *others))
    assert series(tmp_path / "plain")[8] != pytest.approx(series(runs / "alone" / name)[8], abs=1e-4)
    code = ["--model", choice.partition("=")[2]] if name == "attention" else []
    task = write_images(tmp_path / "task", 2, 20, seed=500)
    sweep = ["--protocol", "finetune", "--lr", 0.1, "--set", "train.steps=6", "--set", "data.image_size=32"]
    call("transfer", runs / "two" / name, *code, f"--task=t={task}", "--protocol", "knn", *sweep, "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [entry["mean"] > 0.8 for entry in results] == [True, True]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_documented_names(path):
    source, manual = path.read_text(), (ROOT / "docs" / "python.md").read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert all(ast.unparse(node) == "import swinvit" for node in imports if "swinvit" in ast.unparse(node))
    assert all(name in manual for name in re.findall(r"swinvit\.\w+", source))
    assert len(source.splitlines()) < 60


def test_every_public_name_is_in_the_manual():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert [name for name in swinvit.__all__ if f"swinvit.{name}" not in manual or not getattr(swinvit, name)] == []


def test_a_weight_that_is_clamped_after_each_step_stays_so_and_is_logged(runs):
    for name in ("teacher zero1", "teacher zero3"):
        assert series(runs / "two" / name, "scale")[8] == pytest.approx(0.997)


def test_a_head_of_several_layers_passes_the_gradient_on(runs):
    assert stored(runs / "alone" / "encoder", "moment1")["stem.weight"].any()


def test_a_head_that_would_stay_at_zero_is_refused(shapes, tmp_path):
    with pytest.raises(swinvit.UserError, match="holds the head at zero"):
        swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path, "model.freeze=[head]"))


def test_a_changed_model_starts_from_the_weights_of_the_plain_one(runs, shapes, capsys):
    plain = runs / "alone" / "loss"
    recipe = swinvit.load_recipe("tiny_vit", overrides(shapes, "unused", *CASES["attention"][1], f"model.init={plain}"))
    state = build_objective(recipe, CLASSES).model.state_dict()
    assert torch.equal(state["blocks.1.attn.qkv.weight"], stored(plain)["blocks.1.attn.qkv.weight"])
    assert "4 tensors are not in model.init, and start anew: blocks.0.attn.gate.weight" in capsys.readouterr().err


def test_each_file_gets_the_modules_beside_it_as_they_are_now(tmp_path):
    for folder, value in (("a", 1), ("b", 2), ("b", 3)):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "main.py").write_text("import beside\ndef value():\n    return beside.VALUE\n")
        (tmp_path / folder / "beside.py").write_text(f"VALUE = {value}")
        code = load_code(f"{tmp_path / folder}/main.py:value")
        assert code.value() == value and [file.name for file in code.files] == ["main.py", "beside.py"]


def test_an_objectives_own_state_is_saved(runs):
    tensors = stored(runs / "two" / "two views")
    assert tensors["objective.center"].any() and "objective.predictor.weight" in tensors
    assert "objective.total" not in tensors and "head.weight" not in tensors


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("frozen")])
def test_a_frozen_weight_stays_as_it_was_and_has_no_moments(runs, shapes, name):
    recipe = swinvit.load_recipe("tiny_vit", overrides(shapes, "unused", *CASES[name][1]))
    initial, run = build_objective(recipe, CLASSES).model.state_dict(), runs / "two" / name
    frozen = {key for key in initial if re.match(r"patch_embed|pos_embed|cls_token|blocks\.0|.*fc2\.weight", key)}
    for kind in ("model", "ema"):
        assert {key for key, tensor in stored(run, kind).items() if torch.equal(tensor, initial[key])} == frozen
    assert stored(run, "moment1").keys() == initial.keys() - frozen


@pytest.mark.parametrize("name", ["tiny_vit", "tiny_swin"])
def test_layer_decay_equals_torchs_adamw_with_beits_rates(shapes, tmp_path, name):
    more = ["optim.layer_decay=0.5", "optim.weight_decay=0", "optim.warmup=0", "optim.schedule=steps", "optim.clip=0"]
    recipe = swinvit.load_recipe(name, small(name, shapes / "packed", tmp_path, *more, "train.steps=5"))
    swinvit.pretrain(recipe)
    model = build_objective(recipe, CLASSES).model
    blocks = 2 if name == "tiny_vit" else 4

    def depth(key):
        if numbers := re.match(r"(?:layers\.(\d)\.)?blocks\.(\d)", key):
            return 2 * int(numbers[1] or 0) + int(numbers[2]) + 1
        return 3 if "downsample" in key else blocks + 1 if key.startswith(("norm", "head")) else 0

    rates = {weight: recipe.optim.lr * 0.5 ** (blocks + 1 - depth(key)) for key, weight in model.named_parameters()}
    optimizer = torch.optim.AdamW([{"params": [weight], "lr": lr} for weight, lr in rates.items()], weight_decay=0)
    for images, targets in swinvit.train_batches(recipe):
        optimizer.zero_grad()
        F.cross_entropy(model(images), targets).backward()
        optimizer.step()
    torch.testing.assert_close(swinvit.load_model(tmp_path)(images), model(images), atol=1e-5, rtol=0)


def test_layer_decay_scales_muons_update_of_each_matrix(shapes, tmp_path):
    changes = []
    for decay in (1, 0.5):
        more = [f"optim.layer_decay={decay}", "optim.name=muon", "model.freeze=[patch_embed]", "optim.weight_decay=0"]
        run = tmp_path / str(decay)
        swinvit.pretrain("tiny_vit", overrides(shapes, run, *more, "train.steps=2", "run.checkpoint_every=1"))
        first, second = (load_file(path) for path in sorted(run.glob("checkpoints/*/model.safetensors")))
        changes.append([(second[key] - first[key]).norm() for key in (f"blocks.{n}.mlp.fc1.weight" for n in (0, 1))])
    assert [float(scaled / whole) for whole, scaled in zip(*changes)] == pytest.approx([0.25, 0.5], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "count"),
    [("resnetv2_50x1_bit", 16), ("convnext_atto", 12), ("eva02_tiny_patch14_224", 12), ("swinv2_tiny_window8_256", 12)],
)
def test_the_blocks_of_timms_models_are_found(name, count):
    with torch.device("meta"):
        assert len(swinvit.create_model(f"timm:{name}").all_blocks()) == count


def test_a_changed_file_is_a_changed_setting_and_a_moved_one_is_not(shapes, tmp_path):
    file = shutil.copy(EXAMPLES / "focal_loss.py", tmp_path / "loss.py")
    source, run = file.read_text(), tmp_path / "run"
    stopped = swinvit.pretrain("tiny_vit", overrides(shapes, run, f"train.objective={file}:FocalLoss", "run.stop_at=2"))
    assert (stopped.step, stopped.is_complete) == (2, False)
    file.write_text(source.replace("gamma=2.0", "gamma=3.0"))
    with pytest.raises(swinvit.UserError, match="the code of train.objective"):
        swinvit.pretrain("tiny_vit", overrides(shapes, run, f"train.objective={file}:FocalLoss"))
    copy = run / "code" / "objective" / "loss.py"
    assert copy.read_text() == source
    assert swinvit.pretrain("tiny_vit", overrides(shapes, run, f"train.objective={copy}:FocalLoss")).is_complete


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("class L(swinvit.Objective)\n", r"loss\.py, line 2"),
        ("x = 1 / 0\n", r"loss\.py, line 2.*\nZeroDivisionError"),
        ("class Loss(swinvit.Objective): pass\n", "has no class or function L"),
        ("class L: pass\n", "must be a subclass of swinvit.Objective"),
        ("class L(swinvit.Objective):\n def forward(s, b): return s.model(b.images).mean()\n", "loss of each sample"),
        ("class L(swinvit.Objective):\n def forward(s, b): return s.model.features(b.images)[:, 0]\n", "head.weight"),
        ("class L(swinvit.Objective):\n def forward(s, b): return s.model(b.images)\n", r"the shape \[16, 5\]"),
        ("class L(swinvit.Objective):\n targets = 'nothing'\n", "one of swinvit.Targets"),
    ],
)
def test_a_mistake_in_the_users_file_is_named(shapes, tmp_path, body, message):
    (tmp_path / "loss.py").write_text(f"import swinvit\n{body}")
    with pytest.raises(swinvit.UserError, match=message):
        swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "run", f"train.objective={tmp_path}/loss.py:L"))


def test_an_error_during_a_step_is_recorded_with_the_users_line(shapes, tmp_path):
    (tmp_path / "a.py").write_text("def halve(pixels, random):\n    return pixels // undefined\n")
    with pytest.raises(NameError):
        swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "run", f"augment.custom={tmp_path}/a.py:halve"))
    assert "a.py, line 2, in halve" in events(tmp_path / "run", "failed")[0]["error"]


def test_weights_never_run_the_code_that_they_name(runs, tmp_path, monkeypatch):
    (tmp_path / "gated_attention.py").write_text("raise SystemExit('it ran')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(swinvit.UserError, match="needs the code gated_attention.py:gated_vit"):
        swinvit.load_model(runs / "two" / "attention")


def test_torchrun_with_scheduled_transfer_of_the_users_model(runs, shapes, tmp_path):
    shutil.copy(EXAMPLES / "gated_attention.py", tmp_path)
    task = write_images(tmp_path / "task", 2, 20, seed=500)
    more = ["model.name=gated_attention.py:gated_vit", "model.drop_path=0.2", "parallel.zero=1"]
    more += [f"transfer.tasks.t={task}", "transfer.protocols=[knn]", "transfer.submit=false"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, "-m", "swinvit", "pretrain", "tiny_vit", *overrides(shapes, tmp_path / "run", *more)]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    assert events(tmp_path / "run", "started")[0]["ranks"] == 2
    assert series(tmp_path / "run") == pytest.approx(series(runs / "alone" / "attention"), abs=1e-5)
    (tmp_path / "gated_attention.py").unlink()  # the evaluation uses the run's copy
    call("transfer-due", tmp_path / "run", "--wait")
    assert len(list((tmp_path / "run").glob("transfer/*/*/results.json"))) == 1


def test_one_process_trains_the_same_recipe_twice_and_keeps_its_environment(shapes, tmp_path):
    swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "first", "parallel.zero=2"))
    swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "between", "train.precision=bf16"))
    swinvit.pretrain("tiny_vit", overrides(shapes, tmp_path / "again", "parallel.zero=2"))
    assert tensor_files(tmp_path / "first") == tensor_files(tmp_path / "again")
    assert "RANK" not in os.environ
