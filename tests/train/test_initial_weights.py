"""Training that starts from weights: they decide the architecture, and the run says so."""

import json
from unittest import mock

import pytest
import timm
import torch
import transformers
import yaml
from helpers import NEWER_PARTS, call, last_checkpoint, series, small, train
from timm.models._hub import save_for_hf

import swinvit
from swinvit.errors import UserError
from swinvit.models.formats import timm_format
from swinvit.train import building


@pytest.fixture(scope="module")
def weights(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("weights")
    train("tiny_vit", small("tiny_vit", shapes / "packed", run, "train.steps=2", "model.heads=2", *NEWER_PARTS))
    return run


def settings(shapes, weights, run, *more):
    sizes = ["data.image_size=32", "train.batch_size=16", "train.steps=4", "run.log_every=1"]
    return [f"model.init={weights}", f"data.train={shapes}/packed", f"run.dir={run}", *sizes, *more]


@pytest.mark.parametrize(
    "key",
    [
        "model.heads=3",
        "model.depth=1",
        "model.pool=mean",
        "model.qk_scale=0.1",
        "model.qk_norm=false",
        "model.name=vit_base_patch16_224",
        "model.name=swin_tiny_patch4_window7_224",
        "model.name=timm:resnet18",
    ],
)
def test_a_key_that_contradicts_the_weights_is_refused_by_name(shapes, weights, tmp_path, key):
    with pytest.raises(UserError, match=f"{key} contradicts model.init".replace("false", "False")):
        train("finetune", settings(shapes, weights, tmp_path / "run", key))
    assert not (tmp_path / "run").exists()


def test_the_record_shows_the_real_model_and_continues_the_run(shapes, weights, tmp_path):
    train("finetune", settings(shapes, weights, tmp_path, "model.layer_scale=1e-5", "run.stop_at=2"))
    recorded = swinvit.load_recipe(tmp_path / "recipe.yaml", ["model.init=null"])
    rebuilt = building.build_objective(recorded, list("abcde")).model
    assert rebuilt.state_dict().keys() == swinvit.load_model(tmp_path).state_dict().keys()
    assert (recorded.model.name, recorded.model.dim, recorded.model.heads) == ("vit_tiny_patch8_32", 24, 2)
    assert train(tmp_path / "recipe.yaml", ["run.stop_at=3"]) is False
    assert train("finetune", settings(shapes, weights, tmp_path))


def test_a_new_head_may_read_the_mean_of_the_patches(shapes, weights, tmp_path):
    train("finetune", settings(shapes, weights, tmp_path / "run", "model.init_pool=mean"))
    call("export", tmp_path / "run", tmp_path / "export")
    theirs, images = (
        timm.create_model(f"local-dir:{tmp_path}/export", pretrained=True).eval(),
        torch.randn(2, 3, 32, 32),
    )
    assert theirs.global_pool == "avg" and isinstance(theirs.fc_norm, torch.nn.LayerNorm)
    torch.testing.assert_close(theirs(images), swinvit.load_model(tmp_path / "run")(images), atol=1e-5, rtol=0)


def test_a_run_whose_weights_opened_as_a_baseline_under_another_name_continues(shapes, tmp_path):
    sizes = {"embed_dim": 24, "depth": 1, "num_heads": 2, "img_size": 32, "patch_size": 8}
    save_for_hf(timm.create_model("deit3_small_patch16_224", **sizes), tmp_path / "deit", safe_serialization=True)
    named = "model.name=vit_base_patch16_224"
    with (
        mock.patch.object(timm_format, "as_our_model", return_value=None),
        mock.patch.object(building, "_real_model_keys", return_value={}),
        mock.patch("swinvit.train.records.read_card", return_value=mock.Mock(digest=lambda: None)),
    ):
        train("finetune", settings(shapes, tmp_path / "deit", tmp_path / "whole", named))
        train("finetune", settings(shapes, tmp_path / "deit", tmp_path / "run", named, "run.stop_at=2"))
    assert train(tmp_path / "run" / "recipe.yaml", ["run.stop_at=null"])
    assert series(tmp_path / "run") == series(tmp_path / "whole")


def test_dinov2_learns_flowers_and_its_export_loads_in_both_libraries(real, hub, tmp_path):
    hub("facebook/dinov2-small")
    brief = ["data.image_size=168", "train.epochs=2", "train.batch_size=14", "run.val_every=0"]
    brief += ["model.freeze=[patch_embed,pos_embed,cls_token,blocks.[0-9]]"]
    train("finetune", [f"data.train={real('flowers-102')}#trainval", f"run.dir={tmp_path}/run", *brief])
    assert call("evaluate", tmp_path / "run", real("flowers-102"), "--json")["top1"] >= 0.97
    assert yaml.safe_load((tmp_path / "run" / "recipe.yaml").read_text())["model"]["name"] == "vit_small_patch14_dinov2"
    assert json.loads((last_checkpoint(tmp_path / "run") / "checkpoint.json").read_text())["card"]["family"] == "vit"
    for library in ("timm", "transformers"):
        call("export", tmp_path / "run", tmp_path / library, "--format", library)
    theirs, info = transformers.Dinov2ForImageClassification.from_pretrained(
        tmp_path / "transformers", output_loading_info=True
    )
    assert not any(info.values())
    images = torch.randn(1, 3, 168, 168)
    expected = swinvit.load_model(tmp_path / "run")(images)
    in_timm = timm.create_model(f"local-dir:{tmp_path}/timm", pretrained=True).eval()
    torch.testing.assert_close([theirs.eval()(images).logits, in_timm(images)], [expected] * 2, atol=1e-4, rtol=0)
