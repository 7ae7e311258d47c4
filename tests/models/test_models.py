"""Our ViT and Swin against timm and transformers."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import packaged_photos
from PIL import Image
from readers import SWIN_T, VIT_TI

import swinvit
from swinvit.data.images.normalization import normalize
from swinvit.data.images.preprocessing import evaluation_crop
from swinvit.data.loading.batches import Labels
from swinvit.errors import UserError
from swinvit.models.adapt import adapt
from swinvit.models.attention import Attention
from swinvit.models.encoder import Drops
from swinvit.models.layers import Head
from swinvit.objectives.classification import sigmoid_loss, softmax_loss

PUBLISHED = {  # parameters, GMAC
    "vit_tiny_patch16_224": (5_717_416, 1.26),
    "vit_small_patch16_224": (22_050_664, 4.61),
    "vit_base_patch16_224": (86_567_656, 17.58),
    "vit_large_patch16_224": (304_326_632, 61.60),
    "vit_huge_patch14_224": (632_045_800, 167.40),
    "vit_giant_patch14_224": (1_012_611_432, 267.18),
    "vit_gigantic_patch14_224": (1_844_440_680, 483.95),
    "swin_tiny_patch4_window7_224": (28_288_354, 4.51),
    "swin_small_patch4_window7_224": (49_606_258, 8.77),
    "swin_base_patch4_window7_224": (87_768_224, 15.47),
    "swin_large_patch4_window7_224": (196_532_476, 34.53),
}


def photos(inputs, count=2, paths=None):
    paths = (paths or packaged_photos())[:count]
    pixels = torch.stack([torch.tensor(evaluation_crop(path.read_bytes(), inputs)) for path in paths])
    return normalize(pixels, inputs.mean, inputs.std), paths


def randomized(model):
    for weight in model.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    return model.eval()


@pytest.mark.parametrize("name", PUBLISHED)
def test_sizes_equal_the_published(name):
    with torch.device("meta"):
        model = swinvit.create_model(name)
    assert sum(weight.numel() for weight in model.parameters()) == PUBLISHED[name][0]
    assert model.macs(224) / 1e9 == pytest.approx(PUBLISHED[name][1], rel=0.01)


@pytest.mark.parametrize("size", ["tiny", "small", "base", "large"])
def test_patch_32_has_timms_tensors(size):
    with torch.device("meta"):
        ours = swinvit.create_model(f"vit_{size}_patch32_224")
        theirs = timm.create_model(f"vit_{size}_patch16_224", patch_size=32)
    assert {k: t.shape for k, t in ours.state_dict().items()} == {k: t.shape for k, t in theirs.state_dict().items()}


@pytest.mark.parametrize("repo", [VIT_TI, SWIN_T])
def test_logits_and_gradients_match_timm(hub, repo):
    ours = swinvit.load_model(hub(repo))
    theirs = timm.create_model(f"hf-hub:{repo}", pretrained=True).eval()
    images, _ = photos(ours.card.preprocessing)
    logits = [model(images) for model in (ours, theirs)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    for side in logits:
        F.cross_entropy(side, torch.tensor([3, 500])).backward()
    for name, weight in theirs.named_parameters():
        assert (ours.get_parameter(name).grad - weight.grad).norm() <= 1e-4 * weight.grad.norm(), name


@torch.no_grad()
@pytest.mark.parametrize("repo", ["google/vit-base-patch16-224", "microsoft/swin-tiny-patch4-window7-224"])
def test_logits_and_preprocessing_match_transformers(hub, repo):
    ours = swinvit.load_model(hub(repo))
    theirs = transformers.AutoModelForImageClassification.from_pretrained(repo).eval()
    images, paths = photos(ours.card.preprocessing)
    torch.testing.assert_close(ours(images), theirs(images).logits, atol=1e-4, rtol=0)
    prepared = transformers.AutoImageProcessor.from_pretrained(repo)(Image.open(paths[0]), return_tensors="pt")
    assert (prepared.pixel_values[0] - images[0]).abs().mean() < 0.002


@torch.no_grad()
def test_googles_21k_pooler_is_the_pre_logits_layer(hub):
    ours = swinvit.load_model(hub(repo := "google/vit-base-patch16-224-in21k"))
    images, _ = photos(ours.card.preprocessing, 1)
    theirs = transformers.AutoModel.from_pretrained(repo).eval()
    torch.testing.assert_close(ours.features(images), theirs(images).pooler_output, atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("size", [(64, 64), (72, 72), (100, 68), (132, 76)])
def test_swin_pads_as_timm_does(size):
    ours = randomized(swinvit.create_model("swin_tiny_patch4_window4_64", 7, dim=8, depth=[2, 2, 2], heads=[1, 2, 4]))
    options = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [1, 2, 4], "window_size": 4, "strict_img_size": False}
    theirs = timm.create_model("swin_tiny_patch4_window7_224", num_classes=7, img_size=size, **options).eval()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, *size)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-5, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("size", [(32, 32), (48, 80), (45, 19)])
def test_vit_runs_at_any_size_as_timms_dynamic_one_does(size):
    ours = randomized(swinvit.create_model("vit_tiny_patch8_64", 7, dim=24, depth=2, layer_scale=0.5))
    options = {"embed_dim": 24, "depth": 2, "init_values": 0.5, "dynamic_img_size": True, "dynamic_img_pad": True}
    theirs = timm.create_model("vit_tiny_patch16_224", num_classes=7, img_size=64, patch_size=8, **options).eval()
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(2, 3, *size)
    torch.testing.assert_close(ours(images), theirs(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize("positions", ["learned", "learned_2d", "sinusoidal", "none"])
@pytest.mark.parametrize("pool", ["token", "mean", "attention"])
def test_only_a_vit_without_positions_is_blind_to_the_order_of_patches(pool, positions):
    model = randomized(
        swinvit.create_model("vit_tiny_patch8_32", 7, dim=24, depth=2, pool=pool, positions=positions, pre_logits=True)
    )
    images = torch.randn(2, 3, 32, 32)
    logits = model(images)
    assert torch.allclose(logits, model(images.roll(8, 3)), atol=1e-5) == (positions == "none")
    logits.sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


@pytest.mark.parametrize("cross", [False, True])
def test_attention_matches_torchs(cross):
    ours, theirs = Attention(16, 4, cross=cross), torch.nn.MultiheadAttention(16, 4, batch_first=True)
    projections = [ours.q, ours.kv] if cross else [ours.qkv]
    theirs.in_proj_weight.data = torch.cat([layer.weight.data for layer in projections])
    theirs.in_proj_bias.data = torch.cat([layer.bias.data for layer in projections])
    theirs.out_proj.load_state_dict(ours.proj.state_dict())
    x = torch.randn(2, 5, 16)
    context = torch.randn(2, 7, 16) if cross else x
    allowed = torch.ones(5, context.shape[1], dtype=torch.bool).tril()
    expected = theirs(x, context, context, attn_mask=~allowed)[0]
    torch.testing.assert_close(ours(x, context if cross else None, allowed), expected)


def test_drop_path_follows_the_draws_and_keeps_the_mean():
    model = swinvit.create_model("vit_tiny_patch8_32", 7, dim=24, depth=3, drop_path=0.5)
    model.skips_dropped = False
    factors = torch.stack([attention.factors for attention, _ in model.drop_paths(torch.empty(20_000, 0), Drops())])
    torch.testing.assert_close((factors == 0).float().mean(1), torch.tensor([0, 0.25, 0.5]), atol=0.02, rtol=0)
    torch.testing.assert_close(factors.mean(1), torch.ones(3), atol=0.03, rtol=0)
    assert model.eval().drop_paths(torch.empty(2, 0), Drops()) == [(None, None)] * 3


@pytest.mark.parametrize("name", ["vit_tiny_patch8_32", "swin_tiny_patch4_window4_32"])
def test_skipping_dropped_samples_saves_work_and_changes_nothing(name):
    from torch.utils.flop_counter import FlopCounterMode

    model, results = randomized(swinvit.create_model(name, 7, dim=24, drop_path=0.9)).train(), []
    images, draws = torch.randn(4, 3, 32, 32), torch.rand(4, model.branches).numpy()
    for model.skips_dropped in (False, True):
        with FlopCounterMode(display=False) as counter:
            logits = model(images, Drops(draws))
        results.append((counter.get_total_flops(), logits, torch.autograd.grad(logits.sum(), list(model.parameters()))))
    assert results[1][0] < 0.8 * results[0][0]
    torch.testing.assert_close(results[0][1:], results[1][1:], atol=1e-3, rtol=1e-3)


def test_a_padded_head_gives_the_same_logits():
    head, x = Head(16, 21), torch.randn(3, 16)
    torch.testing.assert_close(head.padded(x), head(x))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_sparse_losses_equal_torchs_on_dense_targets(smoothing):
    logits, labels, weights = 5 * torch.randn(6, 9), torch.randint(9, (6, 3)), torch.rand(6, 3).softmax(1)
    dense = torch.zeros(6, 9).scatter_add_(1, labels, weights)
    expected = F.cross_entropy(logits, dense, label_smoothing=smoothing, reduction="none")
    torch.testing.assert_close(softmax_loss(logits, Labels(labels, weights), smoothing), expected)
    expected = F.binary_cross_entropy_with_logits(logits, dense * (1 - smoothing) + smoothing / 9, reduction="none")
    torch.testing.assert_close(sigmoid_loss(logits, Labels(labels, weights), smoothing), expected.sum(1))


@torch.no_grad()
@pytest.mark.parametrize(("size", "window"), [(384, 12), (512, 7), (112, 7)])
def test_swin_moves_to_another_size_and_window(real, hub, size, window):
    from dataclasses import replace

    source = swinvit.load_model(hub(SWIN_T))
    names = [str(label) for label in range(1000)]
    model = adapt(source, names, names, image_size=size, window=window).eval()
    assert model.state_dict().keys() == source.state_dict().keys()
    assert model.layers[0].blocks[0].attn.relative_position_bias_table.shape == ((2 * window - 1) ** 2, 3)
    images, _ = photos(replace(source.card.preprocessing, size=size), 1, sorted(real("photos").glob("*/*")))
    assert model(images).argmax() == 0  # the first photo is a tench


@torch.no_grad()
@pytest.mark.parametrize("pool", ["token", "mean"])
@pytest.mark.parametrize("positions", ["learned", "learned_2d", "sinusoidal"])
def test_a_resized_vit_computes_what_the_original_does_at_that_size(pool, positions):
    from swinvit.models.card import Card

    source = randomized(
        swinvit.create_model("vit_tiny_patch16_224", 3, dim=24, depth=1, pool=pool, positions=positions)
    )
    source.card = Card(source.config, None)
    model, images = adapt(source, list("abc"), list("abc"), image_size=384).eval(), torch.randn(1, 3, 384, 384)
    torch.testing.assert_close(model(images), source(images), atol=1e-5, rtol=0)


def test_a_1k_head_is_mapped_from_a_21k_list_that_lacks_a_class(real, capsys):
    wide, narrow = ((real("imagenet-val") / f"synsets-{n}.txt").read_text().split() for n in ("21841", "1k"))
    source = randomized(swinvit.create_model("vit_tiny_patch8_32", len(wide), dim=24, depth=1))
    head = adapt(source, narrow, wide).head
    assert "no row for 1 classes" in (message := capsys.readouterr().err) and "n04399382" in message
    assert not head.weight[narrow.index("n04399382")].any()
    assert torch.equal(head.weight[7], source.head.weight[wide.index(narrow[7])])


def test_no_weight_is_dropped_silently():
    source = swinvit.create_model("vit_tiny_patch8_32", 3, dim=24, depth=2)
    with pytest.raises(UserError, match="blocks.1.* would be lost"):
        adapt(source, list("ab"), depth=1)
    with pytest.raises(UserError, match="Did you mean vit_base_patch16_224"):
        swinvit.create_model("vit_bsae_patch16_224")
