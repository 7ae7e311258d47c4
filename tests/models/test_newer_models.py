"""DINOv2, DINOv3, DeiT III, MAE and Swin V2, and weights on their way to and from timm and transformers."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import call, packaged_photos
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

import swinvit
from swinvit.data.images.normalization import normalize
from swinvit.data.images.preprocessing import Preprocessing, evaluation_crop
from swinvit.errors import UserError
from swinvit.models.adapt import adapt
from swinvit.models.encoder import Drops
from swinvit.models.formats import timm_format

VIT = {"embed_dim": 48, "depth": 4, "num_heads": 2, "img_size": 32, "patch_size": 8}
SWIN = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 4], "window_size": 4, "img_size": 64}
TIMM_MODELS = {
    "DeiT III": ("deit3_small_patch16_224", VIT),
    "DINOv2": ("vit_small_patch14_dinov2", VIT),
    "DINOv2, gated, with registers": ("vit_giant_patch14_reg4_dinov2", VIT | {"mlp_ratio": 16 / 3}),
    "DINOv3": ("vit_small_patch16_dinov3", VIT),
    "DINOv3, gated, with biases": ("vit_small_plus_patch16_dinov3_qkvb", VIT | {"global_pool": "token"}),
    "QK-norm": ("vit_base_patch16_224", VIT | {"qk_norm": True}),
    "QK-norm and RMSNorm": ("vit_base_patch16_224", VIT | {"qk_norm": True, "norm_layer": "rmsnorm"}),
    "placed registers and a norm after pooling": (
        "vit_base_patch16_224",
        VIT | {"reg_tokens": 2, "global_pool": "avg"},
    ),
    "ViT": ("vit_tiny_patch16_224", VIT),
    "Swin": ("swin_tiny_patch4_window7_224", SWIN),
    "Swin V2": ("swinv2_tiny_window8_256", SWIN),
    "Swin V2, padded": ("swinv2_tiny_window8_256", SWIN | {"img_size": 72}),
    "Swin V2 in a larger window": (
        "swinv2_tiny_window8_256",
        SWIN | {"window_size": 8, "pretrained_window_sizes": [4, 4, 2]},
    ),
}


def randomized(model):
    """So that no branch is left at zero."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    return model.eval()


def saved_by_timm(folder, name, arguments):
    model = randomized(timm.create_model(name, **{"num_classes": 7} | arguments))
    save_for_hf(model, folder, safe_serialization=True)
    return model


def in_timm(folder, **arguments):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **arguments).eval()


def in_transformers(folder, has_head):
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


def photos(inputs, size):
    inputs = Preprocessing(size, inputs.mean, inputs.std)
    pixels = torch.stack([torch.tensor(evaluation_crop(path.read_bytes(), inputs)) for path in packaged_photos()[:2]])
    return normalize(pixels, inputs.mean, inputs.std)


@pytest.mark.parametrize("title", TIMM_MODELS)
def test_what_timm_saves_opens_as_our_own_model_with_its_logits_gradients_and_maps(tmp_path, title):
    name, arguments = TIMM_MODELS[title]
    theirs, ours = saved_by_timm(tmp_path, name, arguments), swinvit.load_model(tmp_path)
    assert ours.config.is_built_in
    images = torch.randn(2, 3, arguments["img_size"], arguments["img_size"])
    logits = [model(images) for model in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    for side in logits:
        F.cross_entropy(side, torch.tensor([3, 5])).backward()
    gradients = {name: weight.grad for name, weight in theirs.named_parameters()}
    _, expected = timm_format.read(json.loads((tmp_path / "config.json").read_text()), gradients)
    if "placed registers" in title:
        expected["reg_token"] = gradients["reg_token"]  # the reader adds their positions to them
    for name, weight in ours.named_parameters():
        assert weight.grad.norm() > 0 and (weight.grad - expected[name]).norm() <= 1e-3 * weight.grad.norm() + 1e-5, (
            name
        )
    torch.testing.assert_close(
        ours.feature_maps(images), theirs.forward_intermediates(images, intermediates_only=True), atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
@pytest.mark.parametrize("title", TIMM_MODELS)
def test_an_export_takes_the_arguments_that_timms_users_give(tmp_path, title):
    name, arguments = TIMM_MODELS[title]
    theirs, size = saved_by_timm(tmp_path / "saved", name, arguments), arguments["img_size"]
    call("export", tmp_path / "saved", out := tmp_path / "export")
    images = torch.randn(2, 3, size, size)
    for model in (in_timm(out), swinvit.load_model(out)):
        torch.testing.assert_close(model(images), theirs(images), atol=1e-4, rtol=0)
    features = swinvit.load_model(out).features(images)
    torch.testing.assert_close(in_timm(out, num_classes=0)(images), features, atol=1e-4, rtol=0)
    assert in_timm(out, num_classes=3)(images).shape == (2, 3)
    grey = images[:, :1]
    torch.testing.assert_close(in_timm(out, in_chans=1)(grey), theirs(grey.expand(-1, 3, -1, -1)), atol=1e-4, rtol=0)
    assert in_timm(out, img_size=2 * size)(torch.randn(1, 3, 2 * size, 2 * size)).shape == (1, 7)
    assert len(in_timm(out, features_only=True)(images)) == 3


@pytest.mark.parametrize(
    "name",
    [
        *(f"swinv2_{size}_window8_256" for size in ("tiny", "small", "base")),
        "swinv2_large_window12to24_192to384",
        "deit3_medium_patch16_224",
        "deit3_huge_patch14_224",
        "vit_large_patch14_dinov2",
        "vit_giant_patch14_reg4_dinov2",
        "vit_base_patch16_dinov3_qkvb",
        "vit_huge_plus_patch16_dinov3",
        "vit_7b_patch16_dinov3",
    ],
)
def test_a_name_means_what_it_means_in_timm(name):
    with torch.device("meta"):
        models = swinvit.create_model(name, 10), timm.create_model(name, num_classes=10)
    ours, theirs = (sum(weight.numel() for weight in model.parameters()) for model in models)
    assert ours == theirs


@torch.no_grad()
@pytest.mark.parametrize(("name", "arguments"), [("vit_tiny_patch16_224", VIT), ("resnet10t", {}), TIMM_MODELS["Swin"]])
def test_a_model_of_grey_images_opens(tmp_path, name, arguments):
    theirs = saved_by_timm(tmp_path, name, arguments | {"in_chans": 1})
    ours, size = swinvit.load_model(tmp_path), arguments.get("img_size", 32)
    grey = torch.randn(2, 1, size, size)
    torch.testing.assert_close(ours(grey.expand(-1, 3, -1, -1)), theirs(grey), atol=1e-4, rtol=1e-4)
    assert len(ours.card.preprocessing.mean) == 3


@torch.no_grad()
def test_any_other_model_of_timms_goes_both_ways_as_a_baseline(tmp_path):
    theirs = saved_by_timm(tmp_path / "saved", "vit_tiny_patch16_224", VIT | {"act_layer": "relu"})
    ours, images = swinvit.load_model(tmp_path / "saved"), torch.randn(2, 3, 32, 32)
    assert not ours.config.is_built_in
    call("export", tmp_path / "saved", tmp_path / "export")
    for model in (ours, in_timm(tmp_path / "export")):
        torch.testing.assert_close(model(images), theirs(images))
    assert in_timm(tmp_path / "export", num_classes=2, in_chans=1)(images[:, :1]).shape == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "message"), [({"in_chans": 5}, "for 5 channels"), ({"img_size": (32, 48)}, "32x48 px")]
)
def test_weights_for_images_that_swinvit_cannot_prepare_are_refused(tmp_path, arguments, message):
    saved_by_timm(tmp_path, "vit_tiny_patch16_224", VIT | arguments)
    with pytest.raises(UserError, match=message):
        swinvit.load_model(tmp_path)


def test_weights_cannot_make_timm_open_a_file(tmp_path):
    config = {"architecture": "resnet18", "num_classes": 2, "model_args": {"checkpoint_path": "other.pth"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="checkpoint_path"):
        swinvit.load_model(tmp_path)


@torch.no_grad()
@pytest.mark.parametrize(
    ("repo", "sizes"),
    [
        ("facebook/dinov2-small", (518, 224)),
        ("facebook/dinov2-with-registers-small", (518, 224)),
        ("facebook/vit-mae-base", (224, 160)),
    ],
)
def test_published_encoders_match_transformers_at_their_own_size_and_another(hub, tmp_path, repo, sizes):
    ours, theirs = swinvit.load_model(hub(repo)), transformers.AutoModel.from_pretrained(repo).eval()
    for size in sizes:
        images, options = photos(ours.card.preprocessing, size)[:1], {}
        if "mae" in repo:
            theirs.config.mask_ratio = 0.0
            options = {"noise": torch.arange((size // 16) ** 2)[None].float(), "interpolate_pos_encoding": True}
        # In fp32 the two libraries round single values of up to 30 apart by more than this.
        exact = theirs.double()(images.double(), **options).last_hidden_state
        torch.testing.assert_close(ours.double().tokens(images.double()), exact, atol=1e-4, rtol=0)
    expected = theirs.float()(images, **options).last_hidden_state
    assert (ours.float().tokens(images) - expected).norm() < 1e-4 * expected.norm()
    if "dinov2" in repo:
        call("export", hub(repo), tmp_path / "transformers", "--format", "transformers")
        again = in_transformers(tmp_path / "transformers", has_head=False)
        assert type(again) is type(theirs)
        torch.testing.assert_close(again(images).last_hidden_state, expected, atol=1e-4, rtol=0)
        call("export", hub(repo), tmp_path / "timm")
        torch.testing.assert_close(in_timm(tmp_path / "timm")(images), expected[:, 0], atol=1e-4, rtol=1e-4)


SMALL = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SMALL_SWIN = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 4], "window_size": 8, "image_size": 64}
TRANSFORMERS_MODELS = {
    "DINOv2 with a head": ("Dinov2ForImageClassification", SMALL),
    "DINOv2, gated": ("Dinov2WithRegistersForImageClassification", SMALL | {"use_swiglu_ffn": True}),
    "DINOv3": ("DINOv3ViTModel", SMALL | {"intermediate_size": 70}),
    "DINOv3, gated": (
        "DINOv3ViTModel",
        SMALL | {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 4},
    ),
    "Swin V2": ("Swinv2ForImageClassification", SMALL_SWIN | {"pretrained_window_sizes": [4, 4, 2]}),
}


@torch.no_grad()
@pytest.mark.parametrize("title", TRANSFORMERS_MODELS)
def test_what_transformers_saves_opens_and_is_exported_back(tmp_path, title):
    name, settings = TRANSFORMERS_MODELS[title]
    kind, size, has_head = getattr(transformers, name), settings["image_size"], "Classification" in name
    theirs = randomized(kind(kind.config_class(**settings)))
    theirs.save_pretrained(tmp_path / "saved")
    transformers.ViTImageProcessor(size={"height": size, "width": size}).save_pretrained(tmp_path / "saved")
    call("export", tmp_path / "saved", tmp_path / "export", "--format", "transformers")
    ours, images = swinvit.load_model(tmp_path / "saved"), torch.randn(2, 3, size, size)
    for model in (theirs, in_transformers(tmp_path / "export", has_head)):
        torch.testing.assert_close(
            ours(images) if has_head else ours.tokens(images), model(images)[0], atol=1e-4, rtol=0
        )


@torch.no_grad()
def test_rotary_positions_hold_at_any_size_and_with_dropped_patches(tmp_path):
    theirs = saved_by_timm(tmp_path, *TIMM_MODELS["DINOv3"])
    ours, images = swinvit.load_model(tmp_path), torch.randn(2, 3, 24, 40)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)
    shuffled = Drops(patches=torch.rand(2, 15).argsort())
    torch.testing.assert_close(ours(images, shuffled), ours(images), atol=1e-4, rtol=0)


@torch.no_grad()
def test_swin_v2_moves_to_a_larger_window_as_its_authors_move_it(tmp_path):
    small = saved_by_timm(tmp_path, *TIMM_MODELS["Swin V2"])
    larger = SWIN | {"img_size": 128, "window_size": 8, "pretrained_window_sizes": [4, 4, 4], "num_classes": 7}
    theirs = timm.create_model("swinv2_tiny_window8_256", **larger).eval()
    theirs.load_state_dict(small.state_dict())
    source, classes, images = swinvit.load_model(tmp_path), list("abcdefg"), torch.randn(2, 3, 128, 128)
    ours = adapt(source, classes, classes, image_size=128, **source.config.settings_for_size(128)).eval()
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-4, rtol=0)
