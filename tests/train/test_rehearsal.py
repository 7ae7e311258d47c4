"""Every full-size recipe trains, validates and gives features on a fake GPU. fake_gpu.py says what that can show."""

import json
import subprocess
import sys

import pytest
import torch
from helpers import EVERY_PART, ROOT, picture, small, train, unavailable, write_tar
from tokenizers import Tokenizer, models

import swinvit

pytestmark = pytest.mark.xdist_group("rehearsal")
RECIPES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml") if not path.stem.startswith("tiny"))
SMALL_VIT, SMALL_SWIN = ("vit_s16_1k", "model.depth=2"), ("swin_t_1k", "model.depth=[2,2]", "model.heads=[3,6]")
# What the shipped recipes leave out, on shallow models.
VARIANTS = {
    "auto": (*SMALL_VIT, "train.micro_batch_size=auto", "train.cuda_graphs=true"),
    "graphs": (*SMALL_SWIN, "train.micro_batch_size=2", "train.cuda_graphs=true", "train.steps=2", "data.workers=2"),
    "fp16 and EMA": (*SMALL_VIT, "train.precision=fp16", "train.ema=0.9", "optim.name=sgd"),
    "plain ViT": (*SMALL_VIT, "train.compile=false", "train.fused_kernels=false", "model.drop_path=0.2"),
    "plain Swin": (*SMALL_SWIN, "train.compile=false", "train.fused_kernels=false"),
    "recomputed": (*SMALL_SWIN, "parallel.activation_checkpointing=true"),
    "every part": (*SMALL_VIT, *EVERY_PART, "train.steps=2", "ramp.stages=[{until: 0.5, patch_drop: 0.5}]"),
    "stored features": ("tiny_swin_distill",),
    "dropped patches": (*SMALL_VIT, "train.steps=2", "ramp.stages=[{until: 0.5, patch_drop: 0.5}]"),
}
FAULTS = {"mixed devices": "DeviceMismatch", "read-back": "makes the host wait for the device"}


@pytest.fixture(scope="module")
def outcomes(shapes, tmp_path_factory):
    if not torch.backends.cuda.is_built():
        unavailable("needs torch's CUDA build, though no GPU")
    folder = tmp_path_factory.mktemp("rehearsal")
    (folder / "classes.txt").write_text("".join(f"{label}\n" for label in range(21_841)))
    fields = {"jpg": picture, "cls": lambda number: number % 2, "txt": lambda number: "a picture"}
    write_tar(folder / "s.tar", [(f"{n}.{kind}", make(n)) for n in range(16) for kind, make in fields.items()])
    Tokenizer(models.WordLevel({"a picture": 0, "?": 1}, "?")).save(str(folder / "tokenizer.json"))

    train("tiny_vit", small("tiny_vit", shapes / "packed", folder / "teacher", "train.steps=1"))

    def case(title, name, *more):
        """Recording graphs runs each block twice, and so does a trial of the micro-batch, so only variants do those."""
        recipe = swinvit.load_recipe(name)
        settings = [f"data.train={folder}/s.tar", "data.exclude=none", "data.workers=0", f"run.dir={folder}/{title}"]
        settings += ["parallel.zero=0", "train.batch_size=4", "train.micro_batch_size=4", "train.cuda_graphs=false"]
        settings += ["train.steps=1", "run.milestone_every=0", "model.init=null"]
        if recipe.ramp.stages:
            settings += ["train.steps=2"]  # the first stage's size, and then another
        if recipe.train.objective == "caption":
            settings += [f"caption.tokenizer={folder}/tokenizer.json", "caption.max_tokens=8"]
        elif recipe.train.objective in ("distill", "mae", "simmim", "dino"):
            settings += [f"data.val={folder}/s.tar", f"train.group_size={min(2, recipe.train.group_size)}"]
            settings += [f"distill.teacher={folder}/teacher"] if recipe.distill.teacher else []
        else:
            settings += [f"data.classes={folder}/classes.txt", "data.holdout=0.25"]
        return [name, [*settings, *more]]

    cases = {name: case(name, name) for name in RECIPES}
    cases |= {title: case(title, *variant) for title, variant in VARIANTS.items()}
    cases |= {fault: [*case(fault, *SMALL_VIT), fault] for fault in FAULTS}
    command = [sys.executable, ROOT / "tests" / "support" / "rehearsal.py", json.dumps(cases)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("title", [*RECIPES, *VARIANTS])
def test_a_step_a_validation_and_a_feature_pass(outcomes, title):
    outcome = outcomes[title]
    assert "error" not in outcome, outcome["error"]
    assert outcome["on the device"] and outcome["has features"] and outcome["assessed"]
    started = outcome["started"]
    assert started["device"] == "fake H100" and not started["fallbacks"]
    assert (
        started["compiled"] == any("fused kernel" in choice for choice in started["choices"]) == ("plain" not in title)
    )
    assert started["cuda_graphs"] == (title in ("auto", "graphs"))


@pytest.mark.parametrize("name", RECIPES)
def test_augmenting_a_micro_batch_takes_few_operations_and_uploads(outcomes, name):
    assert 0 < outcomes[name]["operations a view"] < 100 and 0 < outcomes[name]["uploads a view"] <= 5


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rehearsal_finds_what_it_is_for(outcomes, fault):
    assert FAULTS[fault] in outcomes[fault]["error"]
