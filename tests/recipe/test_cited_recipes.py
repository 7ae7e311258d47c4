"""Each recipe that cites a source, against that source's own figures."""

import math
from copy import deepcopy
from dataclasses import replace
from operator import attrgetter

import numpy as np
import pytest
import torch
from helpers import packaged_photos
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from timm.optim import Lamb
from torchvision.transforms.functional import adjust_hue

import swinvit
from swinvit.data.images.augment import draw_augmentation
from swinvit.data.images.crops import CROP_DRAWS, random_box
from swinvit.data.images.randaugment import apply_round
from swinvit.data.loading.batches import Labels, largest_batch
from swinvit.data.needs import Needs
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.preparing import Prepared

BIG_VISION = {"optim.name": "adamw", "optim.lr": 1e-3, "optim.warmup": 10_000, "optim.clip": 1, "data.mean": (0.5,) * 3}
BIG_VISION |= {"optim.weight_decay": 1e-4 / 1e-3, "optim.schedule": "cosine", "data.image_size": 224}
VIT_21K = BIG_VISION | {"train.batch_size": 4096, "train.objective": "sigmoid", "model.head_bias": -10}
LIGHT_2 = {"augment.randaugment": 10, "augment.randaugment_ops": 2, "augment.mixup": 0.2}
# Microsoft gives its rates for 512 images.
SWIN = {"optim.name": "adamw", "optim.clip": 5, "optim.weight_decay": 0.05, "train.label_smoothing": 0.1}
SWIN |= {"augment.randaugment": 9, "augment.mixup": 0.8, "augment.cutmix": 1, "augment.erase": 0.25}
SWIN_22K = SWIN | {"train.epochs": 90, "train.batch_size": 4096, "optim.warmup": "5 epochs", "model.drop_path": 0.2}
SWIN_22K |= {"optim.lr": 8 * 1.25e-4, "optim.start_lr": 8 * 1.25e-7, "optim.final_lr": 8 * 1.25e-6}
SWIN_1K = SWIN | {"train.epochs": 300, "train.batch_size": 1024, "optim.warmup": "20 epochs", "model.drop_path": 0.2}
SWIN_1K |= {"optim.lr": 2 * 5e-4, "optim.start_lr": 2 * 5e-7, "optim.final_lr": 2 * 5e-6}
SWIN_V2 = SWIN_22K | {"data.image_size": 192, "optim.weight_decay": 0.1}
DEIT = {"optim.name": "lamb", "optim.lr": 1e-3, "optim.weight_decay": 0.02, "optim.warmup": "5 epochs", "optim.clip": 1}
DEIT |= {"train.epochs": 240, "train.batch_size": 2048, "train.label_smoothing": 0.1, "model.uniform_drop_path": True}
DEIT |= {"augment.three_augment": True, "augment.color_jitter": 0.3, "augment.cutmix": 1, "augment.mixup": 0}
DEIT |= {"augment.erase": 0, "augment.randaugment": 0, "model.layer_scale": 1e-4, "optim.start_lr": 1e-6}
SOURCES = {
    "vit_b16_21k": VIT_21K | LIGHT_2,
    "vit_l16_21k": VIT_21K | {"augment.randaugment": 15, "augment.mixup": 0.5},
    "vit_l16_21k_paper": VIT_21K | {"optim.weight_decay": 0.03, "optim.schedule": "linear", "model.dropout": 0.1},
    "vit_s16_1k": BIG_VISION | LIGHT_2 | {"train.batch_size": 1024, "train.epochs": 90, "model.pool": "mean"},
    "swin_t_1k": SWIN_1K,
    "swin_t_21k": SWIN_22K | {"model.drop_path": 0.1},
    **{f"swin_{size}_21k": SWIN_22K for size in "sbl"},
    **{f"swinv2_{size}_21k": SWIN_V2 for size in "bl"},
    **{f"deit3_{size}16_21k": DEIT | {"model.drop_path": rate} for size, rate in zip("sbl", (0.05, 0.1, 0.3))},
    "deit3_b16_21k_to_1k": DEIT | {"optim.lr": 3e-4, "train.epochs": 50, "model.drop_path": 0.15},
}
# Of a 375x500 image, by TensorFlow's sampler, torchvision's, and DeiT III's resizing of the shorter side.
MEAN_AREAS = {"vit": 0.34, "swin": 0.43, "swinv2": 0.43, "deit3": 0.75}


@pytest.mark.parametrize("name", SOURCES)
def test_the_settings(name):
    recipe = swinvit.load_recipe(name)
    assert {key: attrgetter(key)(recipe) for key in SOURCES[name]} == SOURCES[name]


@pytest.mark.parametrize("name", SOURCES)
def test_the_crops_mean_area(name):
    augment, draws = swinvit.load_recipe(name).augment, np.random.default_rng(0).random((4000, CROP_DRAWS))
    boxes = np.array([random_box(augment, list(each), 375, 500) for each in draws])
    assert (boxes[:, :2] >= 0).all() and (boxes[:, :2] + boxes[:, 2:] <= (375, 500)).all()
    assert boxes[:, 2:].prod(1).mean() / (375 * 500) == pytest.approx(MEAN_AREAS[name.partition("_")[0]], abs=0.012)


def xavier(inputs, outputs):
    return math.sqrt(2 / (inputs + outputs))


def initial_deviations(name, dim):
    if name.startswith("vit"):
        flax = {"patch_embed.proj.weight": (3 * 16 * 16) ** -0.5, "patch_embed.proj.bias": 0, "head.weight": 0}
        flax |= {"blocks.0.attn.qkv.weight": xavier(dim, dim), "blocks.0.mlp.fc1.weight": xavier(dim, 4 * dim)}
        flax |= {"pre_logits.fc.weight": dim**-0.5} if "paper" in name else {}
        return flax if "1k" in name.split("_") else flax | {"pos_embed": dim**-0.5, "cls_token": 0}
    if name.startswith("deit3"):
        return {"patch_embed.proj.weight": (3 * 768) ** -0.5, "pos_embed": 0.02, "blocks.0.attn.qkv.weight": 0.02}
    block = "layers.0.blocks.0"
    of_both = {"patch_embed.proj.weight": (3 * 48) ** -0.5, f"{block}.attn.qkv.weight": 0.02}
    if name.startswith("swinv2"):
        return of_both | {f"{block}.norm1.weight": 0, f"{block}.attn.cpb_mlp.2.weight": 0.02}
    return of_both | {f"{block}.attn.relative_position_bias_table": 0.02}


@pytest.mark.parametrize("name", SOURCES)
def test_the_initial_deviations(name):
    depth = "[1,1,1,1]" if name.startswith("swin") else 1
    model = build_objective(swinvit.load_recipe(name, [f"model.depth={depth}", "model.init=null"]), ["a", "b"]).model
    expected = initial_deviations(name, model.config.dim)
    found = {key: model.get_parameter(key).square().mean().sqrt().item() for key in expected}
    assert found == pytest.approx(expected, rel=0.08)


def test_big_visions_sinusoids_end_at_a_ten_thousandth():
    model = build_objective(swinvit.load_recipe("vit_s16_1k", ["model.depth=1"]), ["a", "b"]).model
    frequencies = np.geomspace(1, 1e-4, 96)
    row, column = 5 * frequencies, 9 * frequencies
    expected = np.concatenate([np.sin(column), np.cos(column), np.sin(row), np.cos(row)])
    np.testing.assert_allclose(model.position_table(14, 14)[5, 9], expected, atol=1e-5)


def test_three_augment_and_colour_jitter_do_what_pillow_does():
    image, count = Image.open(packaged_photos()[0]).resize((64, 64)), 120
    drawn = draw_augmentation(swinvit.load_recipe("deit3_b16_21k"), 0, range(count), 1.0, 64)
    pillow = {
        "solarize": lambda amount: ImageOps.solarize(image),
        "blur_x": lambda amount: image.filter(ImageFilter.GaussianBlur(amount)),
        "colour": ImageEnhance.Color(image).enhance,
        "brightness": ImageEnhance.Brightness(image).enhance,
        "hue": lambda amount: adjust_hue(image, amount),
        "contrast": ImageEnhance.Contrast(image).enhance,
    }
    three, *jitters = [drawn.rounds[:2], *([each] for each in drawn.rounds[2:])]
    with_hue = draw_augmentation(
        swinvit.load_recipe("tiny_vit_dino", ["augment.jitter_chance=1"]), 0, range(count), 1.0, 64
    )
    for rounds in (three, *jitters, with_hue.rounds[:1]):
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1).repeat(count, 1, 1, 1)
        for round_ in rounds:
            apply_round(pixels, round_, None, "")
        for ours, name, amount in zip(pixels.permute(0, 2, 3, 1).numpy(), rounds[0].names, rounds[0].amounts):
            assert np.abs(ours - np.array(pillow[name](float(amount)), int)).mean() < 2, (name, amount)
    assert "hue" in with_hue.rounds[0].names
    factors = np.array([each[0].amounts for each in jitters])
    assert (factors.min(), factors.max()) == pytest.approx((0.7, 1.3), abs=0.01)
    many = draw_augmentation(swinvit.load_recipe("deit3_b16_21k"), 0, range(9000), 1.0, 64).rounds
    for round_ in (many[0], *many[2:]):
        assert np.unique(round_.names, return_counts=True)[1] == pytest.approx([3000] * 3, rel=0.05)
    assert all(len(set(names)) == 3 for names in zip(*(each[0].names for each in jitters)))


def test_lamb_equals_timms():
    settings = ["optim.name=lamb", "model.dim=24", "model.depth=2", "data.image_size=16", "train.batch_size=8"]
    objective = build_objective(swinvit.load_recipe("tiny_vit", settings), list("abc"))
    twin = deepcopy(objective.model)
    decaying = [weight for name, weight in twin.named_parameters() if weight.ndim > 1 and name.endswith("weight")]
    others = [weight for weight in twin.parameters() if all(weight is not each for each in decaying)]
    theirs = Lamb([{"params": decaying, "weight_decay": 0.05}, {"params": others, "weight_decay": 0}], 0.01, eps=1e-8)
    layout = Layout(0, False, "fp32", False)
    engine = Engine(Prepared(objective, layout, Ranks()), layout, Ranks())
    for _ in range(6):
        images, labels = torch.randn(8, 3, 16, 16), torch.randint(3, (8,))
        batch = largest_batch(Needs(), 8, 16, images.device)
        engine.update(
            [replace(batch, views=[images], labels=Labels(labels[:, None], torch.ones(8, 1)), counts=True)], 0.01
        )
        theirs.zero_grad()
        torch.nn.functional.cross_entropy(twin(images), labels).backward()
        theirs.step()
    engine.close()
    for name, weight in twin.named_parameters():
        if not name.endswith("qkv.bias"):  # the keys' part has only rounding for a gradient
            torch.testing.assert_close(objective.model.get_parameter(name), weight, atol=2e-5, rtol=0)
