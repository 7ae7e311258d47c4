import subprocess
import sys

import pytest
import torch
import yaml
from helpers import ROOT, cli, pipeline_stages, small, train
from hypothesis import given
from hypothesis import strategies as st

from swinvit import load_recipe
from swinvit.errors import UserError
from swinvit.optim.schedule import learning_rate
from swinvit.recipe.documents import parse_yaml
from swinvit.recipe.timeline import Timeline
from swinvit.train.building import build_objective
from swinvit.train.memory import groups_of

STAND_INS = {"vit_s14_distill": ["distill.teacher=hf:facebook/dinov2-small"]}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_builds(path, hub):
    recipe = load_recipe(path.stem, ["model.init=null", *STAND_INS.get(path.stem, [])])
    if recipe.distill.teacher:
        hub(recipe.distill.teacher.removeprefix("hf:"))
    if recipe.train.objective == "caption":
        hub(recipe.caption.tokenizer.removeprefix("hf:"), ["tokenizer.json"])
    with torch.device("meta"):
        model = build_objective(recipe, [str(label) for label in range(10)]).model
        assert model.eval()(torch.empty(2, 3, recipe.data.image_size, recipe.data.image_size)).shape == (2, 10)
    assert path.read_text().startswith("# ") and (
        recipe.data.exclude == "required" or not path.stem.endswith(("21k", "21k_fast"))
    )


@pytest.mark.parametrize("path", sorted((ROOT / "pipelines").glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_pipeline_has_valid_stages(path):
    needed = [f"{name}=a=b" for name, value in yaml.safe_load(path.read_text())["variables"].items() if value is None]
    stages = pipeline_stages(path.stem, needed)
    recipes = [load_recipe(s.command.words[1], s.command.words[2:]) for s in stages if s.command.words[0] == "pretrain"]
    for recipe in recipes:
        with torch.device("meta"):
            build_objective(recipe, ["a", "b"])
    assert len({recipe.run.dir for recipe in recipes}) == len(recipes) > 0 and stages[-1].command.words[0] == "report"


def test_inheritance_and_overrides(tmp_path):
    (tmp_path / "base é.yaml").write_text("inherit: tiny_vit\noptim: {lr: 1e-2}\n")
    (tmp_path / "mine.yaml").write_bytes(
        "\ufeffinherit: base é\r\n\r\ntrain:  \r\n  steps: 1e3\r\noptim.clip: off\r\nrun:\r\n".encode()
    )
    recipe = load_recipe(
        tmp_path / "mine.yaml", ["data.train=/a b/{0..9}.tar #1", "optim.betas=[0.8, 0.9]", "run.dir=010"]
    )
    assert (recipe.optim.lr, recipe.optim.clip, recipe.optim.betas, recipe.model.dim) == (0.01, 0, (0.8, 0.9), 96)
    assert (recipe.train.steps, recipe.train.epochs, recipe.data.train, recipe.run.dir) == (
        1000,
        None,
        "/a b/{0..9}.tar #1",
        "010",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean optim.lr?"),
        ("lr=1", "optim.lr"),
        ("train.batchsize=1", "Did you mean train.batch_size?"),
        ("parallel.zero=4", "parallel.zero cannot be 4"),
        ("optim.warmup=soon", "optim.warmup cannot be 'soon'"),
        ("optim.lr=.nan", "optim.lr cannot be"),
        ("optim.lr", "Write key=value"),
    ],
)
def test_a_mistaken_override_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tiny_vit", [override])


BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefghi", "bcdefghij")
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  lr: 1\n  lr: 2\n", "line 3 repeats the key lr"),
        ("optim: {lr: 1}\noptim.lr: 2\n", "sets optim.lr twice"),
        ("inherit: r.yaml\n", "in a loop"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("#" * 2_000_000, "larger than the limit"),
        (BOMB, "more than the limit"),
        ("a: &a {b: *a}", "more than the limit"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")


DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("ab :#-[{'\"", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1), inner, max_size=3),
    max_leaves=8,
)


@given(DOCUMENTS, st.booleans())
def test_what_pyyaml_writes_is_read_back(document, on_one_line):
    assert parse_yaml(yaml.safe_dump(document, default_flow_style=on_one_line), "r.yaml") == document


@given(st.text("ab:-[]{}&*!<=?|>#'\" \n", max_size=30))
def test_any_text_is_read_as_pyyaml_reads_it_or_refused_by_its_files_name(text):
    try:
        parsed = parse_yaml(text, "r.yaml")
    except UserError as error:
        assert "r.yaml" in str(error)
    else:
        assert parsed == yaml.safe_load(text)


def rates(*overrides):
    timeline = Timeline(
        load_recipe("tiny_vit", ["train.epochs=10", "optim.lr=1", "optim.warmup=2 epochs", *overrides]), 10
    )
    return [learning_rate(timeline, step) for step in range(timeline.total)]


def test_schedules():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 80), [n / 20 for n in range(1, 21)]
    for _ in range(80):
        expected += cosine.get_last_lr()
        optimizer.step()
        cosine.step()
    assert rates() == pytest.approx(expected)
    assert rates("optim.schedule=linear")[60] == 0.5
    assert rates("optim.schedule=wsd")[19:91:10] == pytest.approx([1] * 7 + [0.55])
    assert rates("optim.schedule=steps", "optim.drops=[50%, 90]")[49::20] == pytest.approx([1, 0.1, 0.1])


@pytest.mark.parametrize(("size", "stages"), [(64, [32, 48, 64]), (40, [32, 40, 40]), (32, [32, 32, 32])])
def test_no_stage_is_larger_than_the_images(size, stages):
    timeline = Timeline(load_recipe("tiny_vit_fast", [f"data.image_size={size}"]), 100)
    assert [phase.image_size for phase in timeline.phases()] == stages


def test_a_ramp_ends_at_full_size_with_every_patch():
    ramp = [
        "ramp.stages=[{until: 0.5, image_size: 32, patch_drop: 0.5}, {until: 0.99, patch_drop: 0.1}]",
        "ramp.augment_from=0",
    ]
    timeline = Timeline(load_recipe("tiny_vit", ["train.steps=11", *ramp]), 5)
    seen = [(timeline.image_size(s), timeline.patch_drop(s), timeline.augment_strength(s)) for s in (0, 5, 10)]
    assert seen == [(32, 0.5, 0), (64, 0.1, 0.5), (64, 0, 1)]


@pytest.mark.parametrize(("name", "outer"), [("muon", "adamw"), ("muon_all", "muon")])
def test_only_dense_weights_decay_or_go_to_muon(name, outer):
    recipe = load_recipe("tiny_swin_fast", [f"optim.name={name}"])
    objective = build_objective(recipe, ["a", "b"])
    rules = {weight: (group.rule, group.weight_decay > 0) for group in groups_of(objective) for weight in group.weights}
    of = {name: rules[weight] for name, weight in objective.model.named_parameters()}
    assert of["layers.0.blocks.0.attn.qkv.weight"] == ("muon", True)
    for layer in ("head.fc", "patch_embed.proj", "layers.1.downsample.reduction"):
        assert of[f"{layer}.weight"] == (outer, True)
    assert of["layers.0.blocks.0.attn.relative_position_bias_table"] == of["norm.weight"] == ("adamw", False)


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("tiny_vit", ["data.train=/nowhere/s-{0..1}.tar"], "s-0.tar does not exist"),
        ("tiny_vit", ["data.exclude=required"], "swinvit dedup.*data.exclude=none"),
        ("tiny_vit", ["train.precision=fp16"], "fp16 needs a GPU"),
        ("tiny_vit", ["train.batch_size=999"], "more than the 125 samples"),
        ("tiny_vit", ["parallel.offload=true"], "needs ZeRO"),
        ("tiny_vit", ["augment.mixup=1", "train.micro_batch_size=3"], "must be even"),
        ("tiny_vit", ["model.window=4"], "model.window is not a setting of a vit"),
        ("tiny_swin", ["ramp.stages=[{until: 0.5, image_size: 24}]"], r"do not tile.*16, 32\]"),
        ("tiny_swin", ["ramp.stages=[{until: 0.5, patch_drop: 0.5}]"], "Only a ViT"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(shapes, tmp_path, recipe, overrides, message):
    if "fp16" in message and torch.cuda.is_available():
        pytest.skip("this machine can do fp16")
    with pytest.raises(UserError, match=message):
        train(recipe, small(recipe, shapes / "packed", tmp_path / "run", *overrides))
    assert not (tmp_path / "run").exists()


def test_a_mistake_gets_status_2_and_no_traceback():
    result = cli("pretrain", "tiny_vti", status=2)
    assert (
        result.stderr.strip()
        == "Error: tiny_vti is neither a file nor one of the shipped configs. Did you mean tiny_vit?"
    )


def test_help_and_status_import_no_torch(shapes, tmp_path):
    train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, "train.steps=2"))
    for arguments in (["--help"], ["status", tmp_path]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "swinvit", *arguments], capture_output=True, text=True
        )
        assert result.returncode == 0 and " torch" not in result.stderr and " numpy" not in result.stderr


def test_the_page_of_recipe_keys_is_current():
    made = subprocess.run(
        [sys.executable, ROOT / "docs" / "recipe_keys.py"], capture_output=True, text=True, check=True
    )
    assert made.stdout == (ROOT / "docs" / "recipe-keys.md").read_text(), "run `make docs`"
